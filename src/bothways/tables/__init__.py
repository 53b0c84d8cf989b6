"""File readers and formulas: they convert input data to the arrays of a model."""
