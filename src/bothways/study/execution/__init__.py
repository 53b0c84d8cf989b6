"""Running tasks on workers, and verifying stored results by recomputation."""
