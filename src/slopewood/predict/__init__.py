"""The CPU kernels that compute raw scores (margins) from an ensemble."""
