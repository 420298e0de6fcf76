"""Scores for held-out rows."""
