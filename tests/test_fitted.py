"""The fitted model keeps its caches to itself."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
from samples import mixed

import slopewood as sw

TABLE, Y = mixed(400)


def fitted():
    return sw.BoostRegressor(n_estimators=5, intervals=True).fit(TABLE, Y)


def results(model):
    """What fills every cache."""
    return [
        model.predict(TABLE),
        model.predict_one(TABLE.iloc[0].to_dict()),
        model.predict_interval(TABLE),
        model.explain(TABLE[:3]).values,
        model.feature_importances_,
    ]


def test_a_pickle_holds_no_cache_and_gives_the_same_results():
    model = fitted()
    expected = results(model)
    caches = {"predictor", "explainer", "drift_monitor"}
    assert caches <= vars(model.model_).keys()
    for other in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert not caches & vars(other.model_).keys()
        np.testing.assert_equal(results(other), expected)


def test_a_model_with_other_trees_does_not_use_the_old_caches():
    model = fitted()
    before = model.predict(TABLE) - model.model_.ensemble.baseline
    model.model_ = replace(model.model_, ensemble=model.model_.ensemble.scaled(2.0))
    np.testing.assert_allclose(model.predict(TABLE) - model.model_.ensemble.baseline, 2 * before)


def test_the_caches_go_with_their_model():
    model = fitted()
    results(model)
    kept = [*map(weakref.ref, (model.model_, model.model_.predictor, model.model_.explainer))]
    del model
    gc.collect()
    assert [reference() for reference in kept] == [None] * 3


def test_each_model_warns_of_a_new_category_for_itself():
    first = fitted()
    for model in first, copy.deepcopy(first):
        with pytest.warns(UserWarning, match="column 'colour' has 'pink'"):
            model.predict(TABLE.assign(colour="pink"))
