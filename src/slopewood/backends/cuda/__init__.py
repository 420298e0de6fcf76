"""Rows on an NVIDIA GPU. Importing any module here imports numba-cuda."""
