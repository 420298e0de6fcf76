"""Explaining a model: SHAP values, feature importance, slopes and checks for drift."""
