"""What the GPU is asked to do: launches, copies, waits, blocks and atomics, on the fake driver."""

from typing import NamedTuple

import numpy as np
import pytest
from gpu.parity import SMALL
from samples import saved_bytes, smooth

import slopewood as sw


class Cost(NamedTuple):
    launches: int
    copies: int
    waits: int  # copies, in either direction, that follow a launch


DEPTH_6 = {"max_depth": 6}
TREES = {
    "depth 6": (DEPTH_6, 33, Cost(6, 7, 3)),
    "31 leaves": ({"growth": "leafwise", "max_leaves": 31, "max_depth": None}, 31, Cost(6, 7, 3)),
    "symmetric": (DEPTH_6 | {"growth": "symmetric"}, 16, Cost(6, 7, 3)),
    "sampled": (DEPTH_6 | {"subsample": 0.8, "colsample_bynode": 0.7}, 33, Cost(8, 7, 3)),
    "linear": (DEPTH_6 | {"linear_leaves": True}, 33, Cost(8, 13, 5)),
    "absolute": (DEPTH_6 | {"loss": "absolute"}, 33, Cost(10, 14, 6)),
}


@pytest.mark.parametrize(("settings", "min_leaves", "expected"), TREES.values(), ids=TREES)
def test_the_cost_of_one_more_tree(fake_driver, settings, min_leaves, expected):
    X, y = smooth(2000, 3, noise=0.1)
    totals = []
    for n_trees in 1, 2:
        fake_driver.reset()
        model = sw.BoostRegressor(n_estimators=n_trees, max_bins=15, device="cuda", **settings)
        model.fit(X, y)
        totals.append([len(fake_driver.launches), len(fake_driver.copies), fake_driver.n_waits])
    assert (model.model_.ensemble.tree(1).nodes["left"] == 0).sum() >= min_leaves
    assert Cost(*np.diff(totals, axis=0)[0].tolist()) == expected


def test_prediction_is_one_launch(fake_driver):
    X, y = smooth(20)
    sw.BoostRegressor(**SMALL).fit(X, y).set_params(device="cuda").predict(X)
    assert len(fake_driver.launches) == 1


def test_explaining_a_thousand_rows_has_blocks_for_every_multiprocessor(fake_driver):
    X, y = smooth(1000)
    model = sw.BoostRegressor(n_estimators=100, max_depth=1).fit(X, y)
    expected = model.explain(X).values
    np.testing.assert_allclose(
        model.set_params(device="cuda").explain(X).values, expected, atol=1e-12
    )
    assert fake_driver.launches[0].n_blocks >= 2 * 132  # an H100 has 132


def test_quantiles_take_few_global_atomics(fake_driver):
    """With tied residuals, every pass would add most of the rows to the same few counters."""
    X, y = smooth(20_000, 3)
    settings = SMALL | {"n_estimators": 1, "loss": "absolute"}
    sw.BoostRegressor(**settings, device="cuda").fit(X, y.round(), 1.0 + (X[:, 0] > 0))
    counts = [each.n_global_atomics for each in fake_driver.launches if "quantiles" in each.name]
    assert len(counts) == 2
    assert 0 < sum(counts) < len(X) / 10


def test_a_model_does_not_depend_on_the_size_of_the_gpu(fake_driver, monkeypatch, tmp_path):
    X, y = smooth(4500, 3, noise=0.3)
    model = sw.BoostRegressor(**SMALL, loss="absolute", colsample_bynode=0.7, device="cuda")
    expected = saved_bytes(model.fit(X, y), tmp_path)
    monkeypatch.setattr(fake_driver.device, "MULTIPROCESSOR_COUNT", 1)
    assert saved_bytes(model.fit(X, y), tmp_path) == expected
