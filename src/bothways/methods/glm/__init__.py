"""Likelihood methods for generalized linear models."""
