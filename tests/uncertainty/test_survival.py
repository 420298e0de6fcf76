"""Survival curves, against hand calculations, the definitions and the true curves."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from samples import mixed
from scipy import stats

import slopewood as sw
from slopewood.estimators.base import with_model
from slopewood.losses.base import Labels
from slopewood.uncertainty import survival

plt.switch_backend("Agg")
TIMES = np.array([0, 0.1, 0.5, 1, 2.5, 1e9])


def outcomes(log_hazard, seed=0):
    """Exponential times, rounded up so that many are tied, and censored at random."""
    rng = np.random.default_rng(seed)
    time, end = rng.exponential([np.exp(-log_hazard), np.full(len(log_hazard), 2)])
    return {"time": np.ceil(100 * np.minimum(time, end)) / 100, "event": time <= end}


TABLE, SIGNAL = mixed(400)
Y = outcomes(SIGNAL / 2 - 1)


def by_definition(margin, y, weight, times):
    hazard = np.exp(margin)
    steps = weight * y["event"] / [(weight * hazard)[y["time"] >= t].sum() for t in y["time"]]
    return np.exp(-np.outer(hazard, [steps[y["time"] <= t].sum() for t in times]))


@pytest.fixture(scope="module")
def cox():
    return sw.BoostSurvival(n_estimators=10, max_depth=2).fit(TABLE, Y)


@pytest.mark.parametrize("shift", [0, 2000])
def test_breslows_estimate_is_that_of_a_hand_calculation(shift):
    """The risk sets at times 1, 2 and 4 have the hazards 8, 7 and 1. Two events are tied at 2."""
    y = {"time": [1, 2, 2, 2, 4], "event": [1, 1, 0, 1, 1]}
    margin = np.log([1, 2, 3, 1, 1]) + shift
    model = sw.BoostSurvival(n_estimators=1).fit(np.zeros((5, 1)), y, start_margin=margin)
    hazard = np.cumsum([0, 1 / 8, 2 / 7, 0, 1, 0])
    curves = model.predict_survival(np.zeros((2, 1)), [0.5, 1, 2, 3, 4, 9], margin[:2])
    np.testing.assert_allclose(curves, np.exp([-hazard, -2 * hazard]))


@pytest.mark.parametrize(
    "settings",
    [
        {"effort": "fast"},
        {"n_estimators": 10, "linear_leaves": True, "target_statistics": True},
        {"n_estimators": 10, "offset": "size"},
    ],
    ids=str,
)
def test_cox_curves_follow_the_definition_with_weights(settings):
    weight = np.random.default_rng(1).integers(3, size=len(TABLE)) * (1 + (Y["time"] > 1))
    weight[Y["time"].argmax()] = 1
    model = sw.BoostSurvival(**settings).fit(TABLE, Y, weight)
    expected = by_definition(model.predict_margin(TABLE), Y, weight, TIMES)
    np.testing.assert_allclose(model.predict_survival(TABLE, TIMES), expected, 1e-9)


def test_cox_curves_are_near_the_true_ones():
    X = np.random.default_rng(0).uniform(-1, 1, (5000, 2))
    model = sw.BoostSurvival(n_estimators=40, max_depth=2).fit(X, outcomes(X[:, 0], 1))
    errors = model.predict_survival(X, TIMES[:-1]) - np.exp(-np.outer(np.exp(X[:, 0]), TIMES[:-1]))
    assert np.abs(errors).mean() < 0.02


def test_a_baseline_of_many_events_is_thinned_with_little_error():
    times = np.arange(1.0, 20_001)
    baseline = survival.breslow(None, Labels(np.stack([times, times])), np.zeros(len(times)))
    assert len(baseline.times) == 4096
    exact = np.exp(-np.cumsum(1 / times[::-1]))
    curve = survival.cox_survival(baseline, np.zeros(1), times)[0]
    np.testing.assert_allclose(curve, exact, atol=1 / 4096)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("normal", stats.lognorm),
        ("logistic", lambda s, scale: stats.fisk(1 / s, scale=scale)),
        ("extreme", lambda s, scale: stats.weibull_min(1 / s, scale=scale)),
    ],
)
def test_aft_curves_are_those_of_the_named_distribution(name, family, tmp_path):
    model = sw.BoostSurvival(loss="aft", aft_distribution=name, n_estimators=5).fit(TABLE, Y)
    model.save(tmp_path / "model.slope")
    expected = family(model.aft_scale_, scale=model.predict(TABLE)[:, None]).sf(TIMES)
    curves = sw.load(tmp_path / "model.slope").predict_survival(TABLE, TIMES)
    np.testing.assert_allclose(curves, expected, atol=1e-9)


def test_a_saved_model_gives_the_same_curves_for_a_table_on_disk(cox, tmp_path):
    cox.save(tmp_path / "model.slope")
    TABLE.to_parquet(tmp_path / "rows.parquet")
    curves = sw.load(tmp_path / "model.slope").predict_survival(tmp_path / "rows.parquet", TIMES)
    np.testing.assert_array_equal(curves, cox.predict_survival(TABLE, TIMES))
    assert cox.predict_survival(TABLE[:3], 1).shape == (3, 1)


def test_other_trees_need_another_baseline(cox):
    for edited in cox.slice(0, 5), sw.average([cox, cox]):
        with pytest.raises(sw.ParameterError, match="needs a baseline hazard"):
            edited.predict_survival(TABLE, 1)
    y = outcomes(SIGNAL / 2, 1)
    continued = with_model(cox, cox.model_).set_params(warm_start=True, n_estimators=12)
    for model in cox.slice(0, 5).refresh(TABLE, y), continued.fit(TABLE, y):
        expected = by_definition(model.predict_margin(TABLE), y, 1, TIMES)
        np.testing.assert_allclose(model.predict_survival(TABLE, TIMES), expected, 1e-9)


@pytest.mark.parametrize("field", ["times", "log_hazard"])
@pytest.mark.parametrize("damage", [np.flip, np.diff, lambda values: values * np.nan])
def test_a_damaged_baseline_is_refused(cox, field, damage, tmp_path):
    hazard = cox.model_.baseline_hazard
    hazard = replace(hazard, **{field: damage(getattr(hazard, field))})
    with_model(cox, replace(cox.model_, baseline_hazard=hazard)).save(tmp_path / "model.slope")
    with pytest.raises(sw.ModelFileError, match="baseline hazard"):
        sw.load(tmp_path / "model.slope")


@pytest.mark.parametrize("times", [-1, [1, np.nan], [[1, 2]], "soon", None, pd.to_timedelta([1])])
def test_bad_times_are_named(cox, times):
    with pytest.raises(sw.DataError) as caught:
        cox.predict_survival(TABLE, times)
    assert caught.value.parameter == "times"


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_the_plot_has_each_risk_groups_mean_curve_and_kaplan_meier_curve(loss):
    X, y = np.tile([[1], [0]], (3, 1)), {"time": [1, 4, 2, 5, 3, 6], "event": [1, 1, 0, 1, 1, 0]}
    model = sw.BoostSurvival(loss=loss, n_estimators=5, min_child_weight=0).fit(X, y)
    low, low_observed, high, high_observed, _ = sw.plot.survival(model, X, y, groups=2).lines
    curves = model.predict_survival(X[:2], low.get_xdata())
    np.testing.assert_allclose([high.get_ydata(), low.get_ydata()], curves)
    np.testing.assert_allclose(
        low_observed.get_xydata().T, [[0, 4, 5, 6], [1, 2 / 3, 1 / 3, 1 / 3]]
    )
    np.testing.assert_allclose(high_observed.get_xydata().T, [[0, 1, 2, 3], [1, 2 / 3, 2 / 3, 0]])
    assert [line.get_label() for line in sw.plot.survival(model, X[:2]).lines] == ["row 1", "row 0"]
    plt.close("all")
    with pytest.raises(sw.DataError, match="row 0 of y is an interval"):
        sw.plot.survival(model, X[:1], {"lower": [1], "upper": [2]})
    with pytest.raises(sw.ParameterError, match="no survival curves"):
        sw.plot.survival(sw.BoostRegressor(n_estimators=1).fit(X, y["time"]), X)
    assert not plt.get_fignums()
