"""The weights of a blend."""

import numpy as np
import pytest

from slopewood.automl.blend import ValidationScorer, choose_weights
from slopewood.losses.base import Labels
from slopewood.losses.regression import Squared


def weights_for(n_rows, seed, unit=1.0):
    """Of two models whose errors are independent. By inverse variance, the best are 3/4 and 1/4."""
    truth, noise, first, second = np.random.default_rng(seed).normal(size=(4, 1, n_rows)) * unit
    scorer = ValidationScorer("auto", Squared(), Labels(truth + noise), 0 * truth)
    return choose_weights([truth + 0.2 * first, truth + 0.2 * 3**0.5 * second], scorer)


def test_many_rows_give_the_best_weights():
    np.testing.assert_allclose(weights_for(200_000, 0), [0.75, 0.25])


def test_few_rows_give_nearly_equal_weights():
    assert max(abs(weights_for(40, seed)[0] - 0.5) for seed in range(20)) < 0.1


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_targets_unit_does_not_matter(unit):
    np.testing.assert_array_equal(weights_for(500, 0, unit), weights_for(500, 0))
