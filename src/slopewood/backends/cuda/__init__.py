"""The back end for NVIDIA GPUs. Importing any module here imports numba-cuda."""
