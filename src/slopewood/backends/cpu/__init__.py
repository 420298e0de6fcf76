"""The CPU back end: integer histograms over byte bins, on a team of threads."""
