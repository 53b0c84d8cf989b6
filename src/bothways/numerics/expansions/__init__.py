"""Refits, averages and posteriors on many rows, at a cost for each draw that does not grow with n.

A sum over the rows is split into its Taylor polynomial at the estimate, whose coefficients are sums
that are computed once, and a remainder, which is estimated from a sample of the rows. Every
expansion is checked against exact values before it is used.
"""
