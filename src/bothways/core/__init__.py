"""The types and utilities that all other packages import."""

__version__ = "0.2.0"
