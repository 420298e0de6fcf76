"""The default fit: a search over candidate models, and its safeguards."""
