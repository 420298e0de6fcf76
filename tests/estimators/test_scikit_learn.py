import copy
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import sklearn
from samples import smooth
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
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
    cloned = clone(sw.BoostRegressor(n_estimators=2).fit(*smooth()))
    assert repr(cloned) == "BoostRegressor(n_estimators=2)"
    with pytest.raises(ValueError, match="not fitted"):
        cloned.predict(np.zeros((1, 4)))


class Stumps(sw.BoostRegressor):
    def __init__(self, rounds=3):
        super().__init__(n_estimators=rounds, max_depth=1)
        self.rounds = rounds


def test_a_subclass_may_have_other_parameters(tmp_path):
    model = clone(Stumps(4)).fit(*smooth())
    assert model.get_params() == {"rounds": 4}
    model.save(tmp_path / "model.slope")
    assert repr(sw.load(tmp_path / "model.slope")) == "BoostRegressor(max_depth=1, n_estimators=4)"


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_decision_function_gives_the_log_odds(n_classes):
    X, y = smooth(200)
    model = sw.BoostClassifier(n_estimators=7).fit(X, np.floor(y) % n_classes)
    scores, expected = model.decision_function(X), model.predict_proba(X)
    if n_classes == 2:
        np.testing.assert_allclose(expit(scores), expected[:, 1])
    else:
        np.testing.assert_allclose(softmax(scores, axis=1), expected)
    assert model.n_iter_ == 7


def test_the_tags_say_that_categories_and_strings_are_accepted():
    tags = get_tags(sw.BoostRegressor()).input_tags
    assert (tags.categorical, tags.allow_nan, tags.sparse) == (True, True, True)
    assert tags.string


def test_a_pipeline_transforms_the_validation_set():
    (X, y), (X_val, y_val) = smooth(300), smooth(100, seed=1)
    X, X_val, weight = 9 * X + 50, 9 * X_val + 50, np.linspace(1, 5, 100)
    model, scaler = sw.BoostRegressor(n_estimators=5), StandardScaler().fit(X)
    by_hand = clone(model).fit(
        scaler.transform(X), y, eval_set=(scaler.transform(X_val), y_val, weight)
    )
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(X_val=True, y_val=True, sample_weight_val=True)
        pipeline = make_pipeline(StandardScaler(), model, transform_input=["X_val"])
        pipeline.fit(X, y, X_val=X_val, y_val=y_val, sample_weight_val=weight)
    assert model.evals_result_ == by_hand.evals_result_ != []


@pytest.mark.parametrize(
    ("names", "text"),
    [("X_val", "needs both"), ("sample_weight_val", "needs both"), ("X_val eval_set", "only one")],
)
def test_an_incomplete_or_second_validation_set_is_refused(names, text):
    with pytest.raises(sw.ParameterError, match=text):
        sw.BoostRegressor().fit(*smooth(50), **dict.fromkeys(names.split(), smooth(50)[0]))


def test_a_ranker_is_searched_by_its_queries_or_says_how():
    X, query = smooth(600)[0], np.arange(600) % 30
    y = (X[:, 0] * X[:, 1] > 0).astype(int)
    ranker, cv = sw.BoostRanker(n_estimators=20), GroupKFold(2)
    search = GridSearchCV(ranker, {"max_depth": [1, 4]}, cv=cv, error_score="raise")
    with pytest.raises(sw.DataError, match="enable_metadata_routing=True"):
        search.fit(X, y, group=query, groups=query)
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(X, y, group=query, groups=query)
    assert search.best_params_ == {"max_depth": 4}
    train, test = next(cv.split(X, y, query))
    ranker.set_params(max_depth=4).fit(X[train], y[train], group=query[train])
    assert search.cv_results_["split0_test_score"][1] == ranker.score(X[test], y[test], query[test])


def test_group_sizes_are_answered_with_how_to_make_labels():
    with pytest.raises(sw.DataError, match=r"np\.repeat"):
        sw.BoostRanker().fit(smooth(50)[0], np.arange(50) % 2, group=np.array([20, 30]))


def test_labels_that_a_model_file_cannot_hold_are_still_pickled():
    X, y = smooth(100)
    model = sw.BoostClassifier(n_estimators=2).fit(X, [Decimal(int(value > 1)) for value in y])
    assert pickle.loads(pickle.dumps(model)).predict(X).tolist() == model.predict(X).tolist()
    assert copy.copy(model).model_ is model.model_


class Forgetful(sw.BoostRegressor):
    def __getstate__(self):
        return super().__getstate__() | {"secret": None}


def test_a_subclass_may_leave_things_out_of_its_pickle():
    X, y = smooth(100)
    model = Forgetful(n_estimators=2).fit(X, y)
    model.secret = 1
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.secret is None
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
