"""Methods for a contrast of two proportions, always group 1 against group 2."""
