"""Least squares and Poisson fits with factors whose dummy columns are never stored densely."""
