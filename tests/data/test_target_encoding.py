"""Target encoding by ordered target statistics."""

import numpy as np
import pandas as pd
import pytest
from samples import relative_error

import slopewood as sw
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood.data.table import Table, open_source
from slopewood.data.target_encoding import N_ORDERS, TargetEncoder


def shops(n_rows, n_shops, seed=0):
    codes = np.random.default_rng(seed).integers(n_shops, size=n_rows)
    return pd.DataFrame({"shop": codes.astype(str)}), codes


def test_a_row_gets_the_mean_of_earlier_rows_of_its_category():
    frame, codes = shops(60, 5)
    y = np.random.default_rng(1).normal(size=60)
    table = Table.learn(open_source(frame), None, keeps_rare=True)
    encoder = TargetEncoder(table, y[None], np.ones(60), None, 0, np.arange(60))
    derived, found = encoder.mean((0,), 0)
    expected = np.zeros(60)
    keys = [draw_key(0, RandomStream.TARGET_ENCODING, i) for i in range(N_ORDERS)]
    for order in [np.argsort(uniform(key, np.arange(60))) for key in keys]:
        for position, row in enumerate(order):
            earlier = [y[other] for other in order[:position] if codes[other] == codes[row]]
            expected[row] += np.mean([*earlier, y.mean()]) / N_ORDERS
    np.testing.assert_allclose(found, expected)
    category_means = [np.mean([*y[codes == code], y.mean()]) for code in range(5)]
    np.testing.assert_allclose(sorted(derived.values), sorted(category_means))


def test_noise_does_not_leak_through_many_categories():
    frame, noise = shops(4000, 1500)[0], np.random.default_rng(1).normal(size=4000)
    model = sw.BoostRegressor(n_estimators=30, max_depth=3, target_statistics=True)
    assert model.fit(frame, noise).predict(frame).std() < 0.15
    model.set_params(n_estimators=200, early_stopping_rounds=10).fit(frame, noise)
    assert min(model.evals_result_[0]["rmse"]) > 0.95


def test_more_categories_than_trees_can_split_are_learned():
    effect = np.random.default_rng(2).normal(size=6000)
    (frame, codes), (new, new_codes) = shops(60000, 6000), shops(2000, 6000, 1)
    model = sw.BoostRegressor(n_estimators=40, target_statistics="shop").fit(frame, effect[codes])
    assert relative_error(model.predict(new), effect[new_codes]) < 0.2
    assert model.predict(pd.DataFrame({"shop": ["new"]}))[0] == pytest.approx(0, abs=0.1)
