"""Cross-validation, and folds for rows that have an order in time."""
