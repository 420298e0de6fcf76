"""The boosting loop, and what may watch it."""
