"""A model as one C file."""
