"""Simulation and exact studies of methods."""
