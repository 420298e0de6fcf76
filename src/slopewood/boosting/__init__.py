"""The boosting loop, and what runs one fit with it."""
