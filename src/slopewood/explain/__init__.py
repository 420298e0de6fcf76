"""Why a model predicts what it does, and where its training data ends."""
