"""What a study is: its specification, grid, generated data and identity."""
