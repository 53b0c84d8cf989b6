"""Methods for one proportion."""
