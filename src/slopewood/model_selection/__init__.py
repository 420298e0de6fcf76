"""Cross-validation, and splitters for time."""
