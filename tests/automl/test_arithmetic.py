"""The screen for arithmetic features, against brute force and on planted formulas."""

import re
from itertools import combinations

import numpy as np
import pytest
from samples import relative_error

import slopewood as sw
from slopewood._runtime.parallel import SERIAL_QUEUE
from slopewood.automl.arithmetic import Arithmetic, range_gains, with_variances
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.config.resolve import Config
from slopewood.data.table import Table, open_source
from slopewood.losses.regression import Squared


def screened(X, residuals, **settings):
    table = Table.learn(open_source(X), None)
    constraints = FeatureConstraints.of(Config.of(**settings), table.schema, Squared())
    arithmetic = Arithmetic(table, constraints, [*range(X.shape[1])], X.shape[1])
    return arithmetic.candidates(
        SERIAL_QUEUE, 0, lambda: with_variances(residuals[None], np.ones((1, len(X))))
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_gain_is_that_of_the_best_range_of_values(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(4, size=(5, 480)).astype(float)
    values[rng.random(values.shape) < 0.1] = np.nan
    values[:, ::10] = np.arange(48) % 4  # the rows that give the bin edges
    moments = with_variances(rng.normal(size=(2, 480)), rng.uniform(0.1, 1, (2, 480)))
    for cells, gain in zip(values, range_gains(values, moments), strict=True):
        scores = []
        for grad, variance in moments[:, ~np.isnan(cells)].transpose(0, 2, 1):
            for low, high in set(combinations(range(5), 2)) - {(0, 4)}:
                inside = np.isin(cells[~np.isnan(cells)], range(low, high))
                parts = inside, ~inside
                split = sum(grad[part].sum() ** 2 / variance[part].sum() for part in parts)
                scores.append(split - grad.sum() ** 2 / variance.sum())
        assert gain == pytest.approx(max(scores))


@pytest.mark.parametrize("n_columns", [3, 30])
def test_noise_seldom_passes_however_many_features_are_tried(n_columns):
    rngs = map(np.random.default_rng, range(10))
    tables = [(rng.normal(size=(500, n_columns)), rng.standard_t(2, 500)) for rng in rngs]
    assert sum(bool(screened(X, noise)) for X, noise in tables) <= 2


def test_the_screen_keeps_to_interaction_constraints():
    X = np.random.default_rng(0).normal(size=(1000, 4))
    residuals = X[:, 0] * X[:, 1] + X[:, 2] * (1 + X[:, 3])
    assert any(len({*found.sources}) == 3 for found in screened(X, residuals))
    kept_apart = screened(X, residuals, interaction_constraints=[[0, 1], [2, 3]])
    assert {found.sources for found in kept_apart} == {(0, 1), (2, 3)}


def test_two_columns_that_matter_only_together_are_found_among_forty():
    def table(seed):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(1000, 40)), rng.random(1000) < 0.3
        X[y, 31] = X[y, 17]
        X[:, :12] += 0.3 * y[:, None]
        return X, y

    assert sw.BoostClassifier(effort="standard").fit(*table(0)).score(*table(1)) > 0.97


def test_a_formula_of_three_columns_is_found_named_and_explained():
    X = np.random.default_rng(0).uniform(1, 2, (3000, 6))
    y = np.sin(4 * X[:, 1] * X[:, 2] / X[:, 4])
    model = sw.BoostRegressor(effort="fast").fit(X[:1000], y[:1000])
    assert re.search(r"ratio\(product\((x1, x2|x2, x1)\), x4\)", model.summary())
    assert relative_error(model.predict(X[1000:]), y[1000:]) < 0.1
    explanation = model.explain(X[:20])
    credit = np.abs(explanation.values).mean(axis=0)
    assert credit[[1, 2, 4]].min() > 10 * credit[[0, 3, 5]].max()
