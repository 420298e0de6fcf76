"""A whole fit: from a configuration and the arguments of `fit` to a fitted model."""
