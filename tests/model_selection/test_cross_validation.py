"""Cross-validation, folds in time, and holdouts by time or group."""

import numpy as np
import pandas as pd
import pytest
from samples import mixed, smooth
from sklearn.base import clone
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import slopewood as sw

TABLE, Y = mixed()
MODEL = sw.BoostRegressor(n_estimators=8, target_statistics=True)


def test_folds_equal_a_manual_loop():
    folds = KFold(3, shuffle=True, random_state=1)
    found = sw.cross_validate(MODEL, TABLE, Y, folds, metric="mae", refit=True)
    expected = cross_val_predict(MODEL, TABLE, Y, cv=folds)
    np.testing.assert_array_equal(found.predictions, expected)
    errors = [np.abs(expected - Y)[test].mean() for _, test in folds.split(Y)]
    np.testing.assert_allclose(found.scores["mae"], errors)
    np.testing.assert_array_equal(
        found.model.predict(TABLE), clone(MODEL).fit(TABLE, Y).predict(TABLE)
    )


def test_classes_stay_in_proportion_and_queries_whole():
    labels = np.where(np.arange(len(Y)) < 10, "rare", "usual")
    found = sw.cross_validate(sw.BoostClassifier(n_estimators=2), TABLE, labels)
    assert [(rows < 10).sum() for rows in found.test_rows] == [2] * 5
    np.testing.assert_allclose(found.predictions.sum(axis=1), 1)
    query = np.arange(len(Y)) % 30
    found = sw.cross_validate(sw.BoostRanker(n_estimators=2), TABLE, Y > 1, group=query)
    assert sum(len(set(query[rows])) for rows in found.test_rows) == 30


def test_stopping_on_the_mean_keeps_the_best_round_over_all_folds():
    X, y = smooth(300, noise=1)
    model, folds = sw.BoostRegressor(n_estimators=60, learning_rate=0.3), list(KFold(3).split(X))
    curves = [
        model.fit(X[a], y[a], eval_set=(X[b], y[b])).evals_result_[0]["rmse"] for a, b in folds
    ]
    model.set_params(early_stopping_rounds=5)
    found = sw.cross_validate(model, X, y, folds, stop_on_mean=True, refit=True)
    assert found.model.n_estimators_ == np.mean(curves, axis=0).argmin() + 1
    assert found.mean["rmse"] == pytest.approx(np.mean(curves, axis=0).min())


@pytest.mark.parametrize(
    "model",
    [
        sw.BoostRegressor(booster="dart", drop_rate=0.3, learning_rate=0.9),
        sw.BoostRegressor(booster="linear", learning_rate=0.05),
        sw.BoostRegressor(intervals="split", learning_rate=0.3),
        sw.BoostDistribution(),
    ],
    ids=["dart", "linear", "intervals", "distribution"],
)
@pytest.mark.parametrize("patience", [None, 5])
def test_folds_that_stop_on_the_mean_are_fits_of_that_many_rounds(model, patience):
    X, y = smooth(300, noise=1)
    folds = list(KFold(2).split(X))
    model = clone(model).set_params(n_estimators=120, early_stopping_rounds=patience)
    found = sw.cross_validate(model, X, y, folds, stop_on_mean=True)
    for fold_model, (train, test) in zip(found.models, folds, strict=True):
        expected = clone(fold_model).fit(X[train], y[train])
        np.testing.assert_allclose(found.margins[test], expected.predict_margin(X[test]))
        if model.intervals:
            np.testing.assert_array_equal(
                fold_model.predict_interval(X), expected.predict_interval(X)
            )


def test_stopping_on_the_mean_keeps_only_rounds_that_every_fold_has():
    stops = iter([7, 3])
    stop = next(stops)

    def callback(round_):
        nonlocal stop
        if is_last := round_.index + 1 == stop:
            stop = next(stops, None)
        return is_last

    model = sw.BoostRegressor(n_estimators=20, callbacks=callback)
    found = sw.cross_validate(model, TABLE, Y, 2, stop_on_mean=True)
    assert [fold_model.n_estimators_ for fold_model in found.models] == [3, 3]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (MODEL, {"cv": []}, "cv gives no folds"),
        (MODEL, {"cv": sw.PurgedFolds("date", "date", starts=[])}, "starts must list"),
        (MODEL, {"group": [1, 2]}, "group has 2 rows"),
        (sw.AdditiveRegressor(n_estimators=5), {"stop_on_mean": True}, "additive model"),
        (
            clone(MODEL).set_params(early_stopping_rounds=2, validation_time="date"),
            {"stop_on_mean": True},
            "validation_time chooses a holdout, which stop_on_mean replaces",
        ),
    ],
)
def test_what_cannot_be_cross_validated_is_named(model, settings, message):
    with pytest.raises(ValueError, match=message):
        sw.cross_validate(model, TABLE, Y, **settings)


def test_a_fold_may_be_a_pair_of_masks():
    is_small = (TABLE["size"] < 0).to_numpy()
    found = sw.cross_validate(MODEL, TABLE, Y, [(is_small, ~is_small)])
    expected = clone(MODEL).fit(TABLE[is_small], Y[is_small]).predict(TABLE)
    np.testing.assert_array_equal(found.predictions, np.where(is_small, np.nan, expected))


def test_overlapping_test_rows_have_no_one_prediction():
    found = sw.cross_validate(MODEL, TABLE, Y, ShuffleSplit(3, test_size=0.5, random_state=0))
    with pytest.raises(ValueError, match="several test sets"):
        found.predictions  # noqa: B018


def test_forward_folds_are_scikit_learns_in_the_order_of_a_column():
    order = np.random.default_rng(0).permutation(103)
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=103)[order]})
    ours, theirs = sw.ForwardFolds(4, gap=3, time="day"), TimeSeriesSplit(4, gap=3)
    for found, expected in zip(ours.split(table), theirs.split(table), strict=True):
        assert [sorted(order[rows]) for rows in found] == [list(rows) for rows in expected]


def test_purged_folds_train_on_exactly_the_targets_that_were_known():
    rng = np.random.default_rng(0)
    time = rng.integers(100, size=400)
    end = time + rng.integers(15, size=400)
    folds = list(sw.PurgedFolds(time, end, n_splits=4).split(np.zeros((400, 1))))
    assert sum(len(test) for _, test in folds) == (time >= np.unique(time)[-20]).sum()
    for train, test in folds:
        start = time[test].min()
        np.testing.assert_array_equal(train, np.flatnonzero((time < start) & (end <= start)))


def test_future_targets_do_not_move_earlier_predictions():
    model = sw.BoostRegressor(n_estimators=50, early_stopping_rounds=5, validation_time="date")
    folds = sw.ForwardFolds(2, time="date")
    before = sw.cross_validate(model, TABLE, Y, folds)
    early, late = before.test_rows
    after = sw.cross_validate(model, TABLE, np.where(np.isnan(before.predictions), Y, -Y), folds)
    np.testing.assert_array_equal(after.predictions[early], before.predictions[early])
    assert not np.allclose(after.predictions[late], before.predictions[late])


def test_a_pipeline_holds_out_the_latest_rows():
    X, y = smooth(noise=1)
    table, late = pd.DataFrame(X, columns=[*"abc", "time"]), X[:, 3] >= np.sort(X[:, 3])[800]
    model = sw.BoostRegressor(n_estimators=99, early_stopping_rounds=5, validation_time="time")
    seen = []
    model.set_params(metric=lambda held, _: seen.append(held) or 1 / len(seen))
    make_pipeline(StandardScaler().set_output(transform="pandas"), model).fit(table, y)
    np.testing.assert_array_equal(seen[0], y[late])


@pytest.mark.parametrize("n_estimators", [300, "auto"])
def test_a_pipeline_holds_out_whole_groups(n_estimators):
    X, _ = smooth(100)
    table = pd.DataFrame(X.repeat(10, axis=0), columns=[*"abc", "patient"])
    noise = np.random.default_rng(1).normal(size=100).repeat(10)

    def rows_held_of_each(**settings):
        seen = []
        model = sw.BoostRegressor(n_estimators=n_estimators, early_stopping_rounds=1, **settings)
        model.set_params(metric=lambda held, _: seen.append(held) or 1.0)
        make_pipeline(StandardScaler().set_output(transform="pandas"), model).fit(table, noise)
        return {count for held in seen for count in np.unique(held, return_counts=True)[1]}

    table["b"] = np.random.default_rng(2).random(1000)  # or the rows would be copies
    assert rows_held_of_each(validation_group="patient") == {10} != rows_held_of_each()


def test_a_class_of_one_row_is_trained_on_and_never_tested():
    X, y = smooth(100)
    labels = np.where(np.arange(100) == 7, "rare", np.where(y > 1, "high", "low"))
    model = sw.BoostClassifier(n_estimators=5, class_weight={"rare": 3})
    predictions = sw.cross_validate(model, X, labels).predictions
    assert np.flatnonzero(np.isnan(predictions).any(axis=1)).tolist() == [7]
