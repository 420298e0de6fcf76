"""Intervals for later dates, and their adaptation to labels that arrive."""

from copy import copy

import numpy as np
import pandas as pd
import pytest
from samples import panel

import slopewood as sw
from slopewood.model.model import ADAPTED_LEVELS

pytestmark = pytest.mark.filterwarnings("ignore:X holds")
QUICK = {"n_estimators": 30, "learning_rate": 0.3, "max_depth": 3, "intervals": True}
RNG = np.random.default_rng(0)
X, NOISE = RNG.uniform(size=(6000, 2)), RNG.normal(size=6000)
SIGNAL = 3 * X[:, 0]


def covered(model, X, y, level=0.9):
    lower, upper = model.predict_interval(X, level)
    return (lower <= y) & (y <= upper)


def widths(model, X, level=0.9):
    return np.ptp(model.predict_interval(X, level), axis=0)


@pytest.fixture(scope="module")
def model():
    return sw.BoostRegressor(**QUICK).fit(X[:1500], (SIGNAL + NOISE)[:1500])


def test_intervals_widen_as_a_random_walk_spreads(tmp_path):
    table, _, _, past = panel(40, 200)
    y = np.random.default_rng(1).normal(size=(200, 40)).cumsum(axis=0).ravel()
    table = table.drop(columns="x")
    sw.BoostRegressor(effort="fast", intervals=True).fit(table[past], y[past]).save(tmp_path / "m")
    model, later = sw.load(tmp_path / "m"), table[~past]
    by_week = widths(model, later).reshape(-1, 40).mean(axis=1)
    assert by_week[-1] > 1.8 * by_week[0]
    for part in np.array_split(covered(model, later, y[~past]), 3):
        assert 0.8 < part.mean() < 0.98
    far = later.assign(date=later["date"] + pd.Timedelta(days=3000))
    assert widths(model, far).mean() > 2 * by_week[-1]


def test_steady_noise_gets_the_width_that_it_needs():
    table = pd.DataFrame({"date": pd.date_range("2020", periods=3000), "x": X[:3000, 0]})
    y = (SIGNAL + NOISE)[:3000]
    model = sw.BoostRegressor(effort="fast", intervals=True).fit(table[:2400], y[:2400])
    assert widths(model, table[2400:]).mean() == pytest.approx(2 * 1.645, rel=0.15)


def test_each_series_gets_its_scale():
    table, _, _, past = panel()
    scales = np.resize(np.geomspace(0.05, 5, 20), len(table))
    y = scales * NOISE[: len(table)]
    model = sw.BoostRegressor(effort="fast", intervals=True).fit(table[past], y[past])
    relative = (widths(model, table[~past]) / scales[~past]).reshape(-1, 20).mean(axis=0)
    assert relative.min() > 0.75 * 3.29
    assert relative.max() < 1.6 * 3.29


def test_calibrating_on_later_rows_also_widens_with_distance():
    table, y, _, past = panel()
    early = table["date"] < "2021-09"
    model = sw.BoostRegressor(n_estimators=100).fit(table[early], y[early])
    model = model.calibrate(table[past & ~early], y[past & ~early])
    assert covered(model, table[~past], y[~past]).mean() > 0.8


def test_updates_are_those_of_a_hand_loop():
    model = sw.BoostRegressor(**QUICK | {"intervals": "split"}).fit(X[:1500], NOISE[:1500])
    band, y = model.model_.calibration.bands[0], 2 * NOISE[1500:1530]
    cutoffs = np.array([band.cutoff(level) for level in ADAPTED_LEVELS])
    unit = (band.cutoff(0.9) - band.cutoff(0.1)) / 4
    for row, label in zip(X[1500:1530, None], y, strict=True):
        is_miss = abs(label - model.predict(row)[0]) > cutoffs
        moved = np.arcsinh(cutoffs / unit) + 0.05 * (is_miss - (1 - ADAPTED_LEVELS))
        cutoffs = np.sort(unit * np.sinh(moved))
        assert model.update_intervals(row, [label]) is model
        assert widths(model, row)[0] == pytest.approx(2 * cutoffs[ADAPTED_LEVELS == 0.9][0])


@pytest.mark.parametrize("kind", [sw.BoostRegressor, sw.BoostDistribution])
@pytest.mark.parametrize(("factor", "batch"), [(3, 20), (3, 150), (0.2, 30)])
def test_coverage_holds_in_the_long_run_after_the_noise_changes(kind, factor, batch):
    y = SIGNAL + NOISE * np.where(np.arange(6000) < 3000, 1, factor)
    model, levels = kind(**QUICK).fit(X[:1500], y[:1500]), (0.5, 0.85, 0.9)
    predicted, hits = model.predict(X), []
    for rows in np.arange(1500, 6000).reshape(-1, batch):
        hits.append([covered(model, X[rows], y[rows], level).mean() for level in levels])
        model.update_intervals(X[rows], y[rows])
    np.testing.assert_allclose(np.mean(hits, axis=0), levels, atol=0.025)
    np.testing.assert_array_equal(model.predict(X), predicted)


def test_an_update_is_saved_and_leaves_a_copy_alone(model, tmp_path):
    before, y = widths(model, X[:50]), SIGNAL + 4 * NOISE
    copy(model).update_intervals(X[1500:2500], y[1500:2500]).save(tmp_path / "m.slope")
    loaded = sw.load(tmp_path / "m.slope")
    assert covered(loaded, X[2500:], y[2500:]).mean() == pytest.approx(0.9, abs=0.05)
    np.testing.assert_array_equal(widths(model, X[:50]), before)


def test_dated_rows_are_taken_in_order_of_their_dates():
    table, y, _, past = panel()
    model = sw.BoostRegressor(**QUICK).fit(table[past], y[past])
    later, labels = table[~past], y[~past]
    order = np.argsort(later["shop"].to_numpy(), kind="stable")
    one, other = (
        copy(model).update_intervals(later.iloc[rows], labels[rows])
        for rows in (order, slice(None))
    )
    np.testing.assert_array_equal(widths(one, later), widths(other, later))


def test_an_update_needs_a_calibration_and_good_labels(model):
    with pytest.raises(sw.ParameterError, match="not calibrated"):
        sw.BoostRegressor(n_estimators=2).fit(X, NOISE).update_intervals(X, NOISE)
    with pytest.raises(sw.DataError, match="row 1"):
        model.update_intervals(X[:2], [0.0, np.nan])
