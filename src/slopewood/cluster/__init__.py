"""Fitting and predicting on a Dask cluster. Each worker runs the one loop on its own shard."""
