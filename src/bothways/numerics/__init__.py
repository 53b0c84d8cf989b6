"""Numerical kernels that take and return arrays.

Regression arrays have the row axis last: the orthonormal basis `q` is (B, p, n), or (1, p, n)
if all data sets share it. Callers suppress NumPy's floating-point warnings, because NaN and
infinity are valid results.
"""
