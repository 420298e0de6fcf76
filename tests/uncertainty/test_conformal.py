import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from samples import opened, sealed
from scipy import sparse
from sklearn.exceptions import NotFittedError

import slopewood as sw
from slopewood.model.model import ConformalScores

QUICK = {"n_estimators": 30, "max_depth": 3}


def noisy(n_rows, seed=0):
    """The noise grows with the second column."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 3))
    return X, 3 * X[:, 0] + rng.normal(0, 0.1 + X[:, 1])


def covered(model, X, y, level=0.9):
    lower, upper = model.predict_interval(X, level)
    return (lower <= y) & (y <= upper)


@pytest.fixture(scope="module")
def model():
    return sw.BoostRegressor(**QUICK, intervals=True).fit(*noisy(4000))


@pytest.mark.parametrize(("n_rows", "level", "rank"), [(19, 0.9, 18), (9, 0.9, 9), (99, 0.07, 7)])
def test_the_cutoff_is_the_conformal_rank(n_rows, level, rank):
    assert ConformalScores.of(np.arange(n_rows, 0.0, -1), None).cutoff(level) == rank


def test_split_intervals_are_the_prediction_and_a_ranked_error(model):
    X, y = noisy(39, seed=1)
    calibrated = copy.copy(model).set_params(intervals="split").calibrate(X, y)
    reach = np.sort(np.abs(y - model.predict(X)))[35]
    expected = model.predict(X) - reach, model.predict(X) + reach
    np.testing.assert_allclose(calibrated.predict_interval(X), expected)


def test_several_quantiles_are_moved_by_one_ranked_score():
    model = sw.BoostRegressor(**QUICK, loss="quantile", quantile=[0.05, 0.5, 0.95])
    X, y = noisy(99, seed=1)
    low, _, high = model.fit(*noisy(2000)).predict(X).T
    calibrated = model.calibrate(X, y)
    reach = np.sort(np.maximum(low - y, y - high))[89]
    np.testing.assert_allclose(calibrated.predict_interval(X), (low - reach, high + reach))
    assert np.less_equal(*calibrated.predict_interval(X, 0.01)).all()


@pytest.mark.parametrize("level", [0.2, 0.5, 0.9, 0.99])
def test_any_level_is_covered(model, level):
    error = 3.5 * np.sqrt(level * (1 - level) / 2000)
    assert covered(model, *noisy(20_000, seed=1), level).mean() == pytest.approx(level, abs=error)


def test_width_follows_the_noise(model):
    X, y = noisy(20_000, seed=1)
    hits = covered(model, X, y)
    assert 0.85 < hits[X[:, 1] > 0.75].mean() < 0.95
    assert 0.85 < hits[X[:, 1] < 0.25].mean() < 0.96


def test_levels_nest_around_predictions_that_lose_nothing(model):
    X, _ = noisy(1000, seed=1)
    predicted = sw.BoostRegressor(**QUICK).fit(*noisy(4000)).predict(X)
    np.testing.assert_array_equal(model.predict(X), predicted)
    inner, outer = model.predict_interval(X, 0.3), model.predict_interval(X, 0.99)
    assert (np.diff([outer[0], inner[0], predicted, inner[1], outer[1]], axis=0) >= 0).all()


def test_a_model_that_memorises_its_rows_is_still_covered():
    model = sw.BoostRegressor(n_estimators=8, learning_rate=1, max_depth=12, intervals=True)
    assert 0.87 < covered(model.fit(*noisy(2000)), *noisy(5000, seed=1)).mean() < 0.94


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("settings", [{}, {"loss": "quantile", "quantile": [0.1, 0.9]}])
def test_bounds_respect_monotone_constraints(sign, settings):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(9000, 2))
    y = sign * X[:, 0] + rng.normal(0, 0.1 + 2 * X[:, 0] * X[:, 1])  # true quantiles turn round
    model = sw.BoostRegressor(**QUICK, **settings, monotone_constraints=[sign, 0], intervals=True)
    model.fit(X[:3000], y[:3000])
    grid = np.stack(np.meshgrid(np.linspace(0, 1, 80), np.linspace(0, 1, 9)), -1).reshape(-1, 2)
    for level in 0.5, 0.99:
        bounds = np.reshape(model.predict_interval(grid, level), (2, 9, 80))
        assert (sign * np.diff(bounds) >= -1e-12).all()
    assert covered(model, X[3000:], y[3000:]).mean() == pytest.approx(0.9, abs=0.025)


def test_counts_with_exposure_stay_above_zero():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(size=8000), rng.uniform(0, 30, 8000)])
    y = rng.poisson(X[:, 0] * X[:, 1])
    model = sw.BoostRegressor(**QUICK, loss="poisson", exposure=1, intervals=True)
    assert 0.875 < covered(model.fit(X[:4000], y[:4000]), X[4000:], y[4000:]).mean() < 0.93
    assert model.predict_interval(X, 0.99)[0].min() == 0


def test_each_target_has_its_own_band():
    X, y = noisy(3000)
    model = sw.BoostRegressor(**QUICK, intervals=True).fit(X, np.c_[y, -100 * y])
    X, y = noisy(5000, seed=1)
    np.testing.assert_allclose(covered(model, X, np.c_[y, -100 * y]).mean(axis=0), 0.9, 0.03)


def test_coverage_is_weighted_and_rows_of_no_weight_do_not_count():
    X, y = noisy(6000)
    weight = np.tile([0, 1, 9], 2000)
    y[weight == 1] += 50 * np.sign(X[weight == 1, 2] - 0.5)
    y[weight == 0] = 1e6
    model = sw.BoostRegressor(**QUICK, intervals="split").fit(X[:, :2], y, weight)
    hits = covered(model, X[:, :2], y, 0.8)
    assert np.average(hits, weights=weight) == pytest.approx(0.8, abs=0.05)


def test_groups_are_held_out_whole():
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(2400, 3)), rng.normal(size=2400)
    group = np.arange(400).repeat(5)
    model = sw.BoostRegressor(n_estimators=8, learning_rate=1, max_depth=12, intervals=True)
    model.fit(X[group], y[group], group=group)
    assert covered(model, X[400:], y[400:]).mean() > 0.84


def test_the_latest_rows_calibrate_when_there_is_a_time():
    X, y = noisy(3000)  # so the noise is greatest in the latest rows
    model = sw.BoostRegressor(**QUICK, intervals="split", validation_time=1).fit(X, y)
    X, y = noisy(10_000, seed=1)
    assert covered(model, X, y)[X[:, 1] > 0.8].mean() == pytest.approx(0.9, abs=0.03)


def test_the_default_recipe_is_covered_and_unchanged():
    model = sw.BoostRegressor(effort="fast", intervals=True).fit(*noisy(2000))
    X, y = noisy(5000, seed=1)
    assert covered(model, X, y).mean() == pytest.approx(0.9, abs=0.03)
    expected = sw.BoostRegressor(effort="fast").fit(*noisy(2000))
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.recipe_ == expected.recipe_


def test_a_damaged_calibration_is_refused_or_safe(model, tmp_path):
    model.save(tmp_path / "m.slope")
    contents = (tmp_path / "m.slope").read_bytes()
    header, body = opened(contents)
    band = json.loads(header)["optional"]["calibration"]["bands"][0]
    places = [(header.index(b'"bands"'), header.index(b'"profile"')), (band["knots"][0], len(body))]
    rng = np.random.default_rng(0)
    n_refused = 0
    for turn in range(300):
        parts = [*map(bytearray, (header, body))]
        damaged = parts[turn % 2]
        damaged[rng.integers(*places[turn % 2])] = rng.choice(list(b"0179-\x7f\xff"))
        (tmp_path / "m.slope").write_bytes(sealed(contents, *parts))
        try:
            loaded = sw.load(tmp_path / "m.slope")
        except sw.ModelFileError as error:
            n_refused += "checksum" not in str(error)
        else:
            with np.errstate(all="ignore"):
                assert not np.greater(*loaded.predict_interval(noisy(5)[0])).any()
    assert 30 < n_refused < 300


def test_text_dates_derived_columns_and_sparse_tables(tmp_path):
    rng = np.random.default_rng(0)
    kinds = rng.integers(4, size=3000)
    frame = pd.DataFrame(
        {"kind": np.array([*"abcd"])[kinds], "day": pd.date_range("2020", periods=3000)}
    )
    y = rng.normal(kinds, 1 + 4 * (kinds == 3))
    for X, statistics in (frame, "kind"), (sparse.csr_array(np.eye(4)[kinds]), "auto"):
        model = sw.BoostRegressor(**QUICK, intervals=True, target_statistics=statistics).fit(X, y)
        model.save(tmp_path / "m.slope")
        lower, upper = sw.load(tmp_path / "m.slope").predict_interval(X)
        np.testing.assert_array_equal((lower, upper), model.predict_interval(X))
        assert (upper - lower)[kinds == 3].mean() > 3 * (upper - lower)[kinds < 3].mean()


def test_copies_keep_the_calibration(model):
    X, _ = noisy(10)
    for other in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        np.testing.assert_array_equal(other.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.slice(0, 3),
        lambda model: model.reweight(0, 2.0),
        lambda model: model.refresh(*noisy(100)),
        lambda model: sw.average([model, model]),
        lambda model: sw.join([model, model]),
        lambda model: model.set_params(intervals=False).fit(*noisy(100)),
        lambda model: model.set_params(intervals=False, warm_start=True, n_estimators=31).fit(
            *noisy(100)
        ),
    ],
)
def test_other_trees_never_keep_the_old_calibration(model, edit):
    edited = edit(copy.copy(model))
    X, y = noisy(5000, seed=1)
    with pytest.raises(sw.ParameterError, match="not calibrated"):
        edited.predict_interval(X)
    recalibrated = edited.calibrate(*noisy(2000, seed=2))
    assert covered(recalibrated, X, y).mean() == pytest.approx(0.9, abs=0.03)


def test_a_failed_fit_keeps_the_model_and_its_calibration(model):
    X, y = noisy(5)
    failing = copy.copy(model)
    with pytest.raises(sw.DataError, match="intervals needs 10 rows"):
        failing.fit(X, y)
    with pytest.raises(sw.ParameterError, match="intervals needs warm_start=False"):
        failing.set_params(warm_start=True).fit(X, y)
    np.testing.assert_array_equal(failing.predict_interval(X), model.predict_interval(X))


def test_bad_questions_get_clear_errors():
    X, y = noisy(50)
    model = sw.BoostRegressor(**QUICK, intervals=True)
    with pytest.raises(NotFittedError):
        model.predict_interval(X)
    with pytest.raises(sw.DataError, match=r"level=0.99 needs 99 calibration rows.* 40,"):
        model.fit(X, y).predict_interval(X, 0.99)
    for level in 90, 1.0, 0, np.nan, "0.9":
        with pytest.raises(sw.ParameterError, match="level must be"):
            model.predict_interval(X, level)
    with pytest.raises(sw.ParameterError, match="not several labels"):
        sw.BoostClassifier(intervals=True).fit(X, X > 0.5)


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("settings", [{}, {"loss": "hinge"}, {"class_weight": {"c0": 20}}])
def test_sets_cover_and_hold_the_predicted_class(n_classes, settings, tmp_path):
    X, y = noisy(9000)
    codes = np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    labels = np.char.add("c", codes.astype(str))
    model = sw.BoostClassifier(**QUICK, **settings, intervals=True).fit(X[:3000], labels[:3000])
    model.save(tmp_path / "m.slope")
    sets = sw.load(tmp_path / "m.slope").predict_set(X[3000:], 0.95)
    assert sets[np.arange(6000), codes[3000:]].mean() == pytest.approx(0.95, abs=0.02)
    assert sets[model.predict(X[3000:])[:, None] == model.classes_].all()
    assert sets.mean() < 0.85


def test_a_class_that_one_group_holds_alone_is_no_obstacle():
    X, y = noisy(600)
    group = np.arange(600) // 60
    labels = np.where(group < 3, 2 + group, y > 1.5)
    model = sw.BoostClassifier(**QUICK, intervals=True).fit(X, labels, group=group)
    assert model.predict_set(X, 0.99).all()
