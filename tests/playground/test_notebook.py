"""The lesson's code, and what its text says about it."""

import math

import numpy as np
import pytest
from playground.oracle import LESSON, library_margins, printed_numbers
from scipy.special import expit

from slopewood.playground import notebook
from slopewood.playground.lesson import LineLesson, LineRun, PlaneRun
from slopewood.playground.settings import LineSettings, PlaneSettings
from slopewood.playground.source import script

RULES = {
    "xor": lambda x, y, r: x * y > 0,
    "circle": lambda x, y, r: r * r < 0.5,
    "rings": lambda x, y, r: math.sin(3 * math.pi * r) > 0,
    "stripes": lambda x, y, r: math.sin(3 * math.pi * x) > 0,
    "spiral": lambda x, y, r: math.sin(2 * math.atan2(y, x) + 7 * r) > 0,
    "wave": lambda x, y, r: y > 0.35 * math.sin(3 * math.pi * x),
}


def points(**values):
    return PlaneRun(LESSON, PlaneSettings(**values)).points()


def document(**values):
    return PlaneRun(LESSON, PlaneSettings(**values)).document()


def line_models(**values):
    return LineRun(LineLesson.of(notebook), LineSettings(**values)).document()["models"]


@pytest.mark.parametrize("dataset", RULES)
def test_labels_follow_the_rule_of_their_data_set(dataset):
    for X, y in points(dataset=dataset, noise=0):
        assert y.tolist() == [RULES[dataset](a, b, math.hypot(a, b)) for a, b in X]
        assert 0.98 < np.abs(X).max() <= 1


def test_training_and_validation_points_are_separate_draws():
    (X, _), (X_valid, _) = points()
    (X_next_seed, _), _ = points(seed=43)

    assert (len(X), len(X_valid)) == (400, 1500)
    assert not np.isin(X, X_valid).any()
    assert not np.isin(X_next_seed, X_valid).any()


def test_noise_flips_its_share_of_labels_and_moves_no_point():
    _, (X, clean) = points(noise=0)
    _, (X_noisy, noisy) = points(noise=0.2)

    np.testing.assert_array_equal(X_noisy, X)
    assert np.mean(noisy != clean) == pytest.approx(0.2, abs=0.03)


def test_points_are_turned_after_they_are_labelled():
    for (X, y), (X_turned, y_turned) in zip(points(), points(rotation=90), strict=True):
        np.testing.assert_allclose(X_turned, np.column_stack([-X[:, 1], X[:, 0]]), atol=1e-12)
        np.testing.assert_array_equal(y_turned, y)


def test_added_points_turn_with_the_others():
    (X, y), _ = points(rotation=90, added=((0.5, 0.25, 1),))
    np.testing.assert_allclose([*X[-1], y[-1]], [-0.25, 0.5, 1], atol=1e-12)


def test_sigmoid_and_log_loss_never_overflow():
    margin = np.array([-1e300, -800, -3, 0, 3, 800, 1e300])
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        np.testing.assert_allclose(notebook.sigmoid(margin), expit(margin), atol=1e-15)
        assert notebook.log_loss(np.array([0.0, 1.0]), np.array([800.0, -1000.0])) == 900
        assert notebook.log_loss(np.array([1.0, 0.0]), np.array([800.0, -1000.0])) == 0


def test_derivatives_match_differences_of_the_loss():
    y, margin, step = np.array([1.0]), np.array([-0.7]), 1e-4
    below, at, above = (notebook.log_loss(y, margin + k * step) for k in (-1, 0, 1))

    grad, hess = notebook.derivatives(y, margin, newton=True)

    assert grad[0] == pytest.approx((above - below) / (2 * step))
    assert hess[0] == pytest.approx((above - 2 * at + below) / step**2, rel=1e-4)
    assert notebook.derivatives(y, margin, newton=False) == (grad, 1)


def test_both_losses_start_at_log_two():
    losses = document()["models"][0]["losses"]
    assert [losses["training"][0], losses["validation"][0]] == pytest.approx([math.log(2)] * 2)


@pytest.mark.parametrize(
    "values",
    [{}, {"newton": False}, {"leaves": "linear"}, {"rotate_trees": True, "subsample": 0.5}],
)
def test_the_map_and_the_panels_hold_the_librarys_predictions(values):
    run = document(**values)
    axis = np.linspace(-1.45, 1.45, run["side"])
    grid = np.array([(across, up) for up in axis[::-1] for across in axis])
    train, _ = points(**values)
    before, after = (
        library_margins(PlaneSettings(stage=stage, **values), *train, grid) for stage in (9, 10)
    )
    model = run["models"][0]

    assert run["side"] >= 71
    np.testing.assert_allclose(model["maps"][10] / 254, expit(after), atol=0.002)
    panel = model["outputs"][9] / 127 - 1
    np.testing.assert_allclose(panel, (after - before) / run["outputLimit"], atol=0.004)


def test_each_tree_has_another_angle_from_the_whole_circle():
    angles = [
        tree["angle"] for tree in document(rotate_trees=True, trees=150)["models"][0]["trees"]
    ]
    counts, _ = np.histogram(angles, bins=4, range=(0, 2 * math.pi))

    assert len(set(angles)) == counts.sum() == 150
    assert counts.min() > 20


def test_validation_labels_only_score():
    class FlippedValidation(PlaneRun):
        def points(self):
            train, (X, y) = super().points()
            return train, (X, 1 - y)

    usual = document()["models"][0]
    flipped = FlippedValidation(LESSON, PlaneSettings()).document()["models"][0]

    assert flipped["trees"] == usual["trees"]
    assert flipped["losses"]["validation"][-1] > 1 > usual["losses"]["validation"][-1]


def test_a_script_brings_along_the_helpers_that_its_functions_call():
    body = ["print(derivatives(np.ones(1), np.zeros(1), True)[1][0])"]
    assert printed_numbers(script([notebook.derivatives], body)) == [0.25]


def test_on_the_line_each_constant_leaf_is_a_share_of_its_mean_residual():
    constant, _ = line_models(depth=1, learning_rate=0.5)
    before, after = constant["residuals"][4:6]
    steps = (before - after).round(9)

    assert len(set(steps)) == 2
    for step in set(steps):
        assert step == pytest.approx(0.5 * before[steps == step].mean(), abs=1e-5)


def test_the_outlier_throws_unguarded_slopes_off_the_chart_and_guarded_ones_stay_level():
    guarded, unguarded = (line_models(guard=guard)[1]["curves"][-1] for guard in (True, False))
    no_data = np.linspace(0, 10, len(guarded)) > 7.6

    assert np.ptp(guarded[no_data]) == 0
    assert guarded.min() > 0
    assert guarded.max() < 6
    assert np.abs(unguarded[no_data]).max() > 20


def test_linear_leaves_follow_the_line_more_closely_after_a_few_trees():
    constant, linear = line_models()
    assert linear["errors"][3] < constant["errors"][3]
