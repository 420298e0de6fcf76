"""XGBoost's and LightGBM's model files."""
