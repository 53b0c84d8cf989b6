"""`Results` and its measures, from simulation, enumeration, a store or another program."""
