"""Analyses of the user's own data."""
