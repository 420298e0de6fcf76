"""Conformal intervals and predicted distributions."""
