import numpy as np
import pandas as pd
import pytest
from samples import relative_error, saved_bytes, with_gaps
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

import slopewood as sw
from slopewood.model.model import check_model


def planted(n_rows=3000, seed=0):
    """Three main effects, a pair without any, and a column of noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, 6))
    y = np.sin(3 * X[:, 0]) + X[:, 1] ** 2 + (X[:, 2] > 0.3) + np.sign(X[:, 3] * X[:, 4]) / 2
    return X, y + 0.2 * rng.normal(size=n_rows)


def mixed(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    numbers = with_gaps(rng.normal(size=n_rows), seed=seed + 1)
    kinds = rng.choice(np.array(["a", "b", "c", None]), n_rows)
    many = rng.integers(90, size=n_rows)
    days = rng.integers(1000, size=n_rows)
    frame = pd.DataFrame(
        {
            "number": numbers,
            "kind": kinds,
            "many": many.astype(str),
            "day": np.datetime64("2020-01-01") + days,
        }
    )
    y = np.nan_to_num(numbers, nan=3) * np.where(kinds == "b", 2, 1) + many % 3 + (days > 500)
    return frame, y + 2 * pd.isna(kinds) + 0.1 * rng.normal(size=n_rows)


def cells(axis, column):
    if axis.edges is None:
        places = {label: place for place, label in enumerate(axis.categories)}
        found = np.array([places.get(label, len(places)) for label in column])
    else:
        values = column.to_numpy()
        values = values.astype("M8[s]").astype(float) if values.dtype.kind == "M" else values
        found = np.searchsorted(axis.edges, values, "right")
    return np.where(column.isna(), -1, found)


def looked_up(model, frame):
    total = model.intercept_
    for shape in model.shapes():
        places = [cells(axis, frame[n]) for axis, n in zip(shape.axes, shape.columns, strict=True)]
        assert shape.values.shape[: len(places)] == tuple(len(axis.labels) for axis in shape.axes)
        total = total + shape.values[tuple(places)]
    return total


@pytest.fixture(scope="module")
def model():
    return sw.AdditiveRegressor(pairs=1).fit(*planted())


def test_the_planted_shapes_and_pair_are_found(model):
    shapes = {shape.name: shape for shape in model.shapes()}
    assert set(list(shapes)[:4]) == {"x0", "x1", "x2", "x3 × x4"}
    edges = shapes["x0"].axes[0].edges
    assert relative_error(shapes["x0"].values[1:-1], np.sin(3 * edges)) < 0.12
    assert shapes["x3 × x4"].importance == pytest.approx(0.5, abs=0.05)
    assert shapes["x5"].importance < 0.03
    X, y = planted(seed=1)
    assert np.sqrt(np.mean((model.predict(X) - y) ** 2)) < 0.26


def test_a_step_is_the_best_cut_of_the_gradients():
    X = np.array([[0.0], [1], [2], [3], [np.nan]])
    settings = {"n_bags": 1, "learning_rate": 1e-9, "reg_lambda": 0, "n_estimators": 1}
    model = sw.AdditiveRegressor(**settings).fit(X, [0, 2, 10, 12, 16])
    np.testing.assert_allclose((model.predict(X) - 8) / 12e-9, [-7, -7, 3, 3, 8], rtol=1e-5)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_shapes_add_up_to_the_margin_that_training_saw(n_classes, tmp_path):
    (frame, y), (new, new_y) = mixed(2000), mixed(500, seed=5)
    kind = sw.AdditiveClassifier if n_classes else sw.AdditiveRegressor
    if n_classes:
        y, new_y = (np.digitize(target, [2, 4][: n_classes - 1]) for target in (y, new_y))
    model = kind(n_estimators=15, n_bags=11).fit(frame, y, eval_set=(new, new_y))
    check_model(model.model_)
    for name, score in model.evaluate(new, new_y).items():
        assert model.evals_result_[0][name][-1] == pytest.approx(score, rel=1e-9)
    model.save(tmp_path / "m.slope")
    loaded = sw.load(tmp_path / "m.slope")
    assert type(loaded) is kind
    new.loc[:9, "many"] = "unseen"
    new.loc[10:19, "day"] = pd.NaT
    with pytest.warns(UserWarning, match="unseen"):
        margin = loaded.predict_margin(new)
    np.testing.assert_allclose(looked_up(loaded, new), margin, atol=1e-12)
    np.testing.assert_allclose(model.predict_margin(frame).mean(axis=0), model.intercept_)


def test_mixed_columns_are_learned():
    frame, y = mixed(1000, seed=5)
    assert relative_error(sw.AdditiveRegressor().fit(*mixed(3000)).predict(frame), y) < 0.12


def test_without_pairs_shap_values_are_the_shapes():
    X, y = planted(500)
    model = sw.AdditiveRegressor(pairs=0, n_estimators=10).fit(X, y)
    values = model.explain(X).values
    for shape in model.shapes():
        column = int(shape.name[1:])
        places = np.searchsorted(shape.axes[0].edges, X[:, column], "right")
        np.testing.assert_allclose(values[:, column], shape.values[places], atol=1e-6)


def test_an_average_has_the_mean_shapes():
    frame, y = mixed(600)
    models = [sw.AdditiveRegressor(n_estimators=3).fit(frame[i::2], y[i::2]) for i in (0, 1)]
    both = sw.average(models)
    np.testing.assert_allclose(looked_up(both, frame), both.predict(frame))


def test_an_export_gives_the_same_margins(tmp_path):
    frame, y = mixed(300)
    model = sw.AdditiveRegressor(n_estimators=3, max_bins=8, pairs=2).fit(frame, y)
    assert model.export(tmp_path / "m.sql", format="sqlite", verify=frame) < 1e-9


def test_noise_gives_a_flat_model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    assert sw.AdditiveRegressor().fit(X, rng.normal(size=1000)).predict(X).std() < 0.1


def test_groups_are_left_out_of_a_bag_whole():
    X, y = planted(200)
    group = np.arange(200).repeat(10)
    y = np.random.default_rng(1).permutation(y)
    model = sw.AdditiveRegressor(pairs=0).fit(X[group], y[group], group=group)
    assert model.predict(X).std() < 0.35  # it is 1 if the groups are parted


def test_constraints_hold():
    X, y = planted()
    settings = {"monotone_constraints": {0: -1}, "interaction_constraints": [[0, 1, 3], [4, 5]]}
    shapes = {
        s.name: s for s in sw.AdditiveRegressor(**settings, n_estimators=9).fit(X, -y).shapes()
    }
    assert {name for name in shapes if "×" in name} == {"x1 × x3", "x4 × x5"}
    assert (np.diff(shapes["x0"].values[:-1]) <= 1e-12).all()
    assert shapes["x0"].importance > 0.3


def test_named_pairs_are_the_only_ones():
    model = sw.AdditiveRegressor(pairs=[(5, 0), (0, 5)], n_estimators=2).fit(*planted(300))
    assert [shape.columns for shape in model.shapes() if len(shape.axes) == 2] == [("x0", "x5")]


def test_exposure_and_a_start_margin_give_the_same_rates():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(3, size=4000), rng.uniform(1, 9, 4000)])
    y = rng.poisson((1 + X[:, 0]) * X[:, 1])
    model = sw.AdditiveRegressor(loss="poisson", exposure=1).fit(X, y)
    np.testing.assert_allclose(model.predict([[0, 1], [2, 10]]), [1, 30], rtol=0.04)
    model = sw.AdditiveRegressor(loss="poisson").fit(X[:, :1], y, start_margin=np.log(X[:, 1]))
    np.testing.assert_allclose(model.predict([[0], [2]], start_margin=0), [1, 3], rtol=0.04)
    np.testing.assert_allclose(np.exp(model.intercept_ + model.shapes()[0].values[2]), 3, 0.04)


@pytest.mark.parametrize("level", [0.1, 0.9])
def test_a_quantile_has_its_share_below(level):
    model = sw.AdditiveRegressor(loss="quantile", quantile=level, pairs=1).fit(*planted())
    X, y = planted(seed=1)
    assert np.mean(y < model.predict(X)) == pytest.approx(level, abs=0.04)


def test_units_layout_and_rows_of_no_weight_change_nothing():
    X, y = planted(400)
    model = sw.AdditiveRegressor(n_estimators=5, n_bags=1, pairs=2)
    expected = model.fit(X, y).predict(X)
    np.testing.assert_allclose(model.fit(X, y * 2.0**-60).predict(X) * 2.0**60, expected)
    np.testing.assert_allclose(model.fit(sparse.csr_array(X), y).predict(X), expected)
    model.fit(np.r_[X, X / 3], np.r_[y, 1e6 * y], np.repeat([1, 0], 400))
    np.testing.assert_allclose(model.predict(X), expected)


def test_threads_do_not_change_the_model(tmp_path):
    models = [sw.AdditiveRegressor(n_estimators=3, n_bags=16, n_jobs=n) for n in (1, 2)]
    first, second = (saved_bytes(model.fit(*planted(5000)), tmp_path) for model in models)
    assert first == second


def test_intervals_cover():
    model = sw.AdditiveRegressor(n_estimators=20, pairs=1, intervals=True).fit(*planted())
    X, y = planted(seed=1)
    lower, upper = model.predict_interval(X)
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_depth": 3}, "max_depth"),
        ({"warm_start": True}, "warm_start"),
        ({"n_bags": 1}, "n_bags=1 leaves no rows"),
        ({"pairs": [(0, 1, 2)]}, "pairs of two columns"),
        ({"pairs": [(0, 9)]}, "pairs"),
        ({"pairs": [(0, 1)], "monotone_constraints": {0: 1}}, "keeps apart"),
        ({"loss": abs}, "loss must be"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, message):
    with pytest.raises(sw.ParameterError, match=message):
        sw.AdditiveRegressor(**settings).fit(*planted(50))


def test_bad_questions_get_clear_errors(model):
    with pytest.raises(NotFittedError):
        sw.AdditiveClassifier().shapes()
    with pytest.raises(sw.ParameterError, match="refresh"):
        model.refresh(*planted(50))


def expected_failures(estimator):
    reason = "weights are scaled to average 1, so penalties and bags differ from repeated rows"
    return {f"check_sample_weight_equivalence_on_{k}_data": reason for k in ("dense", "sparse")}


@parametrize_with_checks(
    [
        sw.AdditiveRegressor(n_estimators=5, pairs=1),
        sw.AdditiveClassifier(n_estimators=5, pairs=1),
        sw.BoostDistribution(n_estimators=20),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("unit", [2.0**665, 2.0**-665], ids=["1e200", "1e-200"])
@pytest.mark.parametrize("loss", ["squared", "huber", "expectile"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_target_in_an_extreme_unit_gives_the_same_shapes(loss, unit):
    X, y = planted(400)
    model = sw.AdditiveRegressor(loss=loss, pairs=1)
    expected = model.fit(X, y).predict(X)
    np.testing.assert_allclose(model.fit(X, unit * y).predict(X) / unit, expected, atol=1e-9)
