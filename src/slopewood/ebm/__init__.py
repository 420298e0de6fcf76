"""Explainable boosting machines: models that are a sum of terms of one or two features."""
