"""Refreshing, slicing, reweighting, averaging and joining."""

import numpy as np
import pytest
from samples import mixed, nodes_of, trees_of

import slopewood as sw

TABLE, Y = mixed()
OTHER, OTHER_Y = mixed(seed=1)
KINDS = [{}, {"linear_leaves": True}, {"extrapolate": "date"}, {"target_statistics": "shop"}]


@pytest.mark.parametrize("settings", KINDS, ids=str)
def test_refreshing_on_the_training_rows_changes_nothing(settings):
    model = sw.BoostRegressor(n_estimators=5, **settings).fit(TABLE, Y)
    np.testing.assert_allclose(model.refresh(TABLE, Y).predict(OTHER), model.predict(OTHER))


@pytest.mark.parametrize("n_codes", [70, 1500])  # a bit set holds the fewer codes
def test_refreshing_sends_categories_the_way_that_prediction_does(n_codes):
    rng = np.random.default_rng(0)
    codes = np.arange(20 * n_codes) % n_codes
    X = np.where(rng.random(len(codes)) < 0.02, np.nan, codes)[:, None]
    y = rng.normal(size=n_codes)[codes]
    settings = {"categorical_features": [0], "target_statistics": False, "max_depth": 3}
    model = sw.BoostRegressor(n_estimators=1, **settings).fit(X, y)
    model.model_.ensemble.categories[:] *= n_codes // model.model_.ensemble.categories.max()
    counts = model.refresh(X, y).model_.ensemble.nodes["n_rows"]
    leaves, expected = np.unique(model.apply(X), return_counts=True)
    np.testing.assert_array_equal(counts[leaves], expected)


def test_refreshing_keeps_the_splits_and_follows_the_new_target():
    def splits(model):
        return [(n.column, n.threshold, n.categories) for t in trees_of(model) for n in nodes_of(t)]

    model = sw.BoostRegressor(n_estimators=5).fit(TABLE, Y)
    refreshed = model.refresh(TABLE, 7 - 2 * Y)
    assert splits(refreshed) == splits(model)
    np.testing.assert_allclose(refreshed.predict(OTHER), 7 - 2 * model.predict(OTHER))


@pytest.mark.parametrize("settings", [{}, {"n_parallel_trees": 2, "subsample": 0.5}, KINDS[2]])
def test_slices_add_up(settings):
    model = sw.BoostClassifier(n_estimators=6, **settings).fit(TABLE, np.digitize(Y, [0, 2]))
    head, tail, base = (
        model.slice(*rounds).predict_margin(OTHER) for rounds in [(0, 2), (2,), (0, 0)]
    )
    np.testing.assert_allclose(head + tail - base, model.predict_margin(OTHER), atol=1e-12)
    np.testing.assert_allclose(head, list(model.staged_predict_margin(OTHER))[1])


def test_reweighting_scales_one_tree_in_a_copy():
    model = sw.BoostRegressor(n_estimators=4, linear_leaves=True).fit(TABLE, Y)
    stages = list(model.staged_predict(OTHER))
    expected = stages[3] + 2 * (stages[2] - stages[1])
    np.testing.assert_allclose(model.reweight(2, 3).predict(OTHER), expected)
    np.testing.assert_array_equal(model.predict(OTHER), stages[3])


def test_a_tree_is_named_by_an_integer():
    model = sw.BoostRegressor(n_estimators=4).fit(TABLE, Y)
    with pytest.raises(sw.ParameterError, match=r"index must be an integer; got 1\.5"):
        model.reweight(1.5, 0)


def test_models_of_different_rows_average_and_join(tmp_path):
    models = [
        sw.BoostRegressor(n_estimators=4, **settings).fit(*mixed(150, seed))
        for seed, settings in enumerate(KINDS, 2)
    ]
    margins = [model.predict(OTHER) for model in models]
    sw.average(models, [1, 2, 3, 4]).save(tmp_path / "mean.slope")
    found = sw.load(tmp_path / "mean.slope").predict(OTHER)
    np.testing.assert_allclose(found, np.average(margins, 0, [1, 2, 3, 4]))
    np.testing.assert_allclose(sw.join(models).predict(OTHER), np.sum(margins, 0))


def test_unlike_models_are_not_combined():
    model = sw.BoostClassifier(n_estimators=1).fit(TABLE, Y > 0)
    with pytest.raises(ValueError, match="differ in their classes"):
        sw.average([model, sw.BoostClassifier(n_estimators=1).fit(TABLE, np.sign(Y))])
    with pytest.raises(ValueError, match="same kind"):
        sw.join([model, sw.BoostRegressor(n_estimators=1).fit(TABLE, Y)])
    for models in model, [], [model, None]:
        with pytest.raises(sw.ParameterError, match="must be a list of one or more estimators"):
            sw.average(models)
