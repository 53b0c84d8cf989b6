"""Regressions with absorbed fixed effects, whose results equal those with dummies."""
