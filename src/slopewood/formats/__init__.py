"""The model file, the exports, and reading XGBoost's and LightGBM's files."""
