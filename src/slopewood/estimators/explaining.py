"""Why a model predicts what it does."""

from slopewood.estimators.predicting import Predicting


class Explaining(Predicting):
    """Methods of every estimator."""
