"""Margins from an ensemble."""
