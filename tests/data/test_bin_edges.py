import numpy as np
import pytest

from slopewood._runtime.parallel import SERIAL_QUEUE
from slopewood.backends.cpu.binning import bin_tables
from slopewood.data import bin_edges
from slopewood.data.binning import find_features
from slopewood.data.table import Table, open_source


def bin_weights(values, edges, weight=None):
    return np.bincount(np.searchsorted(edges, values, "right") - 1, weight)


def test_bins_hold_equal_weight():
    rng = np.random.default_rng(0)
    values = rng.lognormal(size=20_000)
    weight = np.where(values > 2, 5.0, 1.0)
    found = bin_weights(values, bin_edges.quantile_edges(values, weight, 50), weight)
    np.testing.assert_allclose(found, weight.sum() / 50, rtol=0.02)


def test_a_common_value_gets_one_bin_and_leaves_the_rest_to_others():
    values = np.concatenate([np.zeros(9000), np.linspace(-1, 1, 1000)])
    found = np.sort(bin_weights(values, bin_edges.quantile_edges(values, None, 21)))
    assert found[-1] == 9000
    np.testing.assert_allclose(found[:-1], 50, atol=5)


@pytest.mark.parametrize("seed", range(20))
def test_with_room_each_value_gets_a_bin(seed):
    rng = np.random.default_rng(seed)
    values = np.minimum(rng.zipf(1.5, 3000), rng.integers(2, 40)).astype(float)
    counts = np.unique(values, return_counts=True)[1]
    np.testing.assert_array_equal(
        bin_weights(values, bin_edges.quantile_edges(values, None, len(counts))), counts
    )


def test_a_rare_value_outside_the_sample_gets_a_bin():
    values = np.zeros(300_000)
    sample = bin_edges.sample_rows(len(values), None, 255, 0)
    values[np.setdiff1d(np.arange(99), sample)[0]] = 1
    assert bin_edges.quantile_edges(values, None, 255, sample).tolist() == [-np.inf, 0.5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vector_binning_equals_binary_search(dtype):
    X = np.random.default_rng(0).normal(size=(5000, 3)).astype(dtype)
    X[:, 1], X[:4, 2] = X[:, 1].round(1), [np.nan, np.inf, -np.inf, -0.0]
    tables = [Table.learn(open_source(X), None)]
    features = find_features(SERIAL_QUEUE, tables, None, 255, 0)
    for bins, feature in zip(
        bin_tables(SERIAL_QUEUE, tables, features).columns, features, strict=True
    ):
        np.testing.assert_array_equal(bins, feature.bins(X[:, feature.column]))
