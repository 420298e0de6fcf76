"""Implementations of `growth.seams.Rows`."""
