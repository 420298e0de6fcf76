"""The estimators that a model file may name."""

from slopewood.estimators.additive import AdditiveClassifier, AdditiveRegressor
from slopewood.estimators.classifier import BoostClassifier
from slopewood.estimators.distribution import BoostDistribution
from slopewood.estimators.ranker import BoostRanker
from slopewood.estimators.regressor import BoostRegressor
from slopewood.estimators.survival import BoostSurvival

KINDS = {
    kind.__name__: kind
    for kind in (
        BoostRegressor,
        BoostClassifier,
        BoostRanker,
        BoostSurvival,
        BoostDistribution,
        AdditiveRegressor,
        AdditiveClassifier,
    )
}
