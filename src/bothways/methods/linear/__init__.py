"""Methods for the linear model."""
