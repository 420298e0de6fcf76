"""Losses. Each gives a baseline, derivatives by the raw score, a link and a default metric."""
