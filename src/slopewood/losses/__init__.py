"""Losses: each gives a baseline, derivatives by the margin, a link and a default metric."""
