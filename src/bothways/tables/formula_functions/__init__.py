"""The implementations of the functions that `tables.functions` lists. They follow R."""
