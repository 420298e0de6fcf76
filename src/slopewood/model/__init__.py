"""A fitted model as plain values: flat NumPy arrays and column descriptions."""
