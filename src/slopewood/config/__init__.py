"""The estimators' parameters, and the configuration that they resolve to."""
