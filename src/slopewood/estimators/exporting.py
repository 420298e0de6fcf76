"""A model in production: one record at a time, or in another format."""

from slopewood.estimators.predicting import Predicting


class Exporting(Predicting):
    """Methods of every estimator."""
