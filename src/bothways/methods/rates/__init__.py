"""Methods for one rate, and for a contrast of two: always group 1 against group 2."""
