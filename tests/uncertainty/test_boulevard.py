from dataclasses import replace

import numpy as np
import pytest
from samples import mixed, saved_bytes
from scipy import sparse

import slopewood as sw
from slopewood.data.table import open_source
from slopewood.model.model import check_model


def boulevard(**settings):
    return sw.BoostRegressor(booster="boulevard", **settings)


def friedman(X):
    waves = 10 * np.sin(np.pi * X[:, 0] * X[:, 1])
    return waves + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]


def widths(model, X, level=0.95):
    lower, upper = model.confidence_interval(X, level)
    return (upper - lower) / 2


RNG = np.random.default_rng(0)
X = RNG.random((400, 2))
Y = 3 * X[:, 0] + RNG.normal(size=400)


def test_the_model_is_the_mean_of_two_honest_recursions():
    """Only one tree is possible, and the halves are alike, as all groups have the same rows."""
    x, y = np.tile([0.0, 0, 0, 1], 20), np.tile([1.0, 2, 3, 10], 20)
    rate, n_rounds, penalty = 2.0, 6, 5.0
    settings = {"learning_rate": rate, "n_estimators": n_rounds, "reg_lambda": penalty}
    model = boulevard(**settings, linear_leaves=False, min_child_weight=1)
    model.fit(x[:, None], y, group=np.arange(80) // 4)
    counts, targets, total = np.array([30, 10]), np.array([2, 10]) - 4, np.zeros(2)
    for b in range(n_rounds):
        total += counts / (counts + penalty) * (targets - rate / (b + rate) * total)
    expected = 4 + (1 + rate) / (n_rounds + rate) * total
    np.testing.assert_allclose(model.predict([[0], [1]]), expected)


def test_leaves_are_not_fitted_to_the_rows_that_chose_the_splits():
    """Splits that isolate the extremes of pure noise find none in the other half."""
    rng = np.random.default_rng(0)
    wide, noise = rng.random((1000, 100)), rng.normal(size=1000)
    settings = {"max_depth": 1, "n_estimators": 1, "extra_trees": False, "linear_leaves": False}
    honest = boulevard(**settings).fit(wide, noise)
    greedy = sw.BoostRegressor(**settings, learning_rate=1, min_child_weight=40).fit(wide, noise)
    assert honest.predict(wide).std() < 0.5 * greedy.predict(wide).std()


@pytest.mark.parametrize(
    ("n_features", "mean", "noise"),
    [(1, lambda X: np.sin(6 * X[:, 0]), 0.5), (5, friedman, 1.0), (5, friedman, 0.0)],
)
def test_intervals_cover_a_smooth_mean_and_are_not_much_wider_than_that_needs(
    n_features, mean, noise
):
    scaled = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        train, new = rng.random((2, 1000, n_features))
        model = boulevard().fit(train, rng.normal(mean(train), noise))
        scaled.append(np.abs(model.predict(new) - mean(new)) / widths(model, new))
    assert np.mean(np.array(scaled) < 1) > 0.92
    assert np.mean(np.array(scaled) < 0.4) < 0.85


def test_the_interval_of_a_category_is_near_that_of_its_mean():
    ratios = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        kinds, scales = rng.integers(3, size=(1500, 1)), np.array([0.1, 1, 5])
        y = rng.normal(kinds[:, 0], scales[kinds[:, 0]])
        model = boulevard(n_estimators=20, categorical_features=[0]).fit(kinds, y)
        ratios.append(widths(model, [[0], [1], [2]]) / (1.96 * scales / np.sqrt(500)))
    np.testing.assert_allclose(np.mean(ratios, axis=0), 1, atol=0.35)


def test_groups_count_as_single_rows():
    rng = np.random.default_rng(0)
    group = np.arange(400).repeat(9)
    table = X[group] + rng.normal(0, 1e-3, (3600, 2))
    y = Y[group] + rng.normal(0, 0.01, 3600)
    model = boulevard(min_child_weight=225).fit(table, y, group=group)
    expected = widths(boulevard(min_child_weight=25).fit(X, Y), X).mean()
    assert widths(model, X).mean() == pytest.approx(expected, rel=0.35)


def test_a_raw_table_in_date_order_saves_and_loads(tmp_path):
    table, y = mixed(600)
    order = np.argsort(table["date"].to_numpy())
    table, y = table.iloc[order], y[order]
    model = boulevard().fit(table, y)
    check_model(model.model_)
    assert model.score(table, y) > 0.7
    model.save(tmp_path / "m.slope")
    found = sw.load(tmp_path / "m.slope").confidence_interval(table)
    np.testing.assert_array_equal(found, model.confidence_interval(table))
    np.testing.assert_allclose(np.mean(found, axis=0), model.predict(table))
    np.testing.assert_allclose(widths(model, table, 0.6827) * 1.96, widths(model, table), 1e-3)


def test_units_offsets_layout_and_other_targets_change_nothing():
    model = boulevard(n_estimators=10)
    expected = np.array(model.fit(X, Y).confidence_interval(X))
    for unit in 2.0**-600, 2.0**600:
        found = model.fit(X, unit * Y).confidence_interval(X)
        np.testing.assert_allclose(np.divide(found, unit), expected, atol=1e-6)
    np.testing.assert_allclose(model.fit(sparse.csr_array(X), Y).confidence_interval(X), expected)
    same, other = (widths(model.fit(X, np.column_stack([Y, k * Y])), X) for k in (1, 4))
    np.testing.assert_allclose(other, same * [1, 4])
    table = np.column_stack([X, 100 * X[:, 1]])
    shifted = model.set_params(offset=2).fit(table, Y + table[:, 2]).confidence_interval(table)
    np.testing.assert_allclose(shifted - table[:, 2], expected, atol=0.5)


def test_rows_of_no_weight_have_no_effect():
    model, weight = boulevard(n_estimators=10), np.arange(400) % 3
    expected = model.fit(X, Y, weight).confidence_interval(X)
    found = model.fit(X, np.where(weight, Y, 1e9), weight).confidence_interval(X)
    np.testing.assert_allclose(found, expected)


def test_a_constant_has_no_width():
    model = boulevard(n_estimators=3).fit(X, np.full(400, 7.0))
    np.testing.assert_allclose(model.confidence_interval(X), 7)


def test_threads_do_not_change_the_model(tmp_path):
    table, y = np.random.default_rng(0).random((6000, 5)), np.arange(6000) % 7
    models = (boulevard(n_estimators=3, n_jobs=n).fit(table, y) for n in (1, 2))
    assert len({saved_bytes(model, tmp_path) for model in models}) == 1


def test_prediction_intervals_can_be_had_too():
    model = boulevard(n_estimators=5, intervals="split").fit(X, Y)
    assert (np.ptp(model.predict_interval(X, 0.95), axis=0) > 2 * widths(model, X)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "huber"},
        {"target_statistics": True},
        {"monotone_constraints": {0: 1}},
        {"early_stopping_rounds": 3},
        {"learning_rate": lambda _: 1.0},
        {"warm_start": True},
        {"effort": "best"},
        {"device": "cuda"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_it_cannot_do_is_refused_by_name(settings):
    with pytest.raises(sw.ParameterError, match=next(iter(settings))):
        boulevard(**settings).fit(X, Y)


def test_bad_arguments_get_clear_errors():
    model = boulevard(n_estimators=3).fit(X, Y)
    on_disk = replace(open_source(X), disk_type=np.float64)
    for call, message in [
        (lambda: model.fit(X, Y, eval_set=(X, Y)), "eval_set needs a booster other than"),
        (lambda: model.fit(X, Y, start_margin=1), "no start_margin"),
        (lambda: model.fit(X[:19], Y[:19]), "needs 20 distinct rows or groups; got 19"),
        (lambda: model.fit(on_disk, Y), "table in memory"),
        (lambda: model.refresh(X, Y), "refresh has no meaning"),
        (lambda: model.confidence_interval(X, 95), "level must be"),
        (lambda: model.slice(0, 2).confidence_interval(X), "have not been edited"),
        (lambda: sw.BoostRegressor(n_estimators=1).fit(X, Y).confidence_interval(X), "boulevard"),
        (lambda: sw.BoostClassifier(booster="boulevard").fit(X, Y > 1), "booster must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
