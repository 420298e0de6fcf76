"""The CPU back end: integer histograms of binned features, built on a pool of threads."""
