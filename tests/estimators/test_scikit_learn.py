import numpy as np
import pandas as pd
import pytest
from samples import smooth
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import slopewood as sw

REASON = "weights are scaled to average 1, so penalties and row counts differ from repeated rows"


def expected_failures(_):
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": REASON for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [sw.BoostRegressor(), sw.BoostClassifier()], expected_failed_checks=expected_failures
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline_finds_the_better_depth():
    X, _ = smooth()
    pipeline = make_pipeline(sw.BoostClassifier(n_estimators=30))
    search = GridSearchCV(pipeline, {"boostclassifier__max_depth": [1, 4]}, cv=3)
    search.fit(pd.DataFrame(X), X[:, 0] * X[:, 1] > 0)
    assert search.best_params_ == {"boostclassifier__max_depth": 4}


def test_a_clone_has_the_settings_and_no_model():
    copy = clone(sw.BoostRegressor(n_estimators=2).fit(*smooth()))
    assert repr(copy) == "BoostRegressor(n_estimators=2)"
    with pytest.raises(ValueError, match="not fitted"):
        copy.predict(np.zeros((1, 4)))


class Stumps(sw.BoostRegressor):
    def __init__(self, rounds=3):
        super().__init__(n_estimators=rounds, max_depth=1)
        self.rounds = rounds


def test_a_subclass_may_have_other_parameters(tmp_path):
    model = clone(Stumps(4)).fit(*smooth())
    assert model.get_params() == {"rounds": 4}
    model.save(tmp_path / "model.slope")
    assert repr(sw.load(tmp_path / "model.slope")) == "BoostRegressor(max_depth=1, n_estimators=4)"
