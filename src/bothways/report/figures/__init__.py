"""Figures, one module per plot kind. Each module imports matplotlib."""
