"""Each family against SciPy, finite differences and quadrature."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import integrate, optimize

import slopewood as sw
from slopewood._runtime.parallel import SERIAL_QUEUE
from slopewood.config.parameters import DISTRIBUTIONS
from slopewood.losses.base import Labels
from slopewood.losses.likelihood import FAMILIES

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
MARGINS = [(1.3, -0.4, 1.0), (-0.7, 0.6, -0.5), (3.0, 0.9, 3.0)]


def draws(family, margin, n_rows):
    margin = np.tile(np.c_[list(margin[: family.n_outputs])], n_rows)
    return family.scipy_distribution(margin).rvs(random_state=0).astype(float), margin


def derivatives(family, y, margin):
    """The likelihood's derivatives, after undoing the scaling of the location's."""
    pairs = np.empty((family.n_outputs, 2 * len(y)))
    family.gradient_function(SERIAL_QUEUE, Labels(y[None]))(0, margin, pairs)
    if family.name in ("normal", "lognormal"):
        pairs[0] /= np.exp(2 * margin[1, 0])
    elif family.name == "student_t":
        pairs[0] /= np.exp(margin[1, 0]) * family.parameters(margin)["scale"][0]
    elif family.name == "gamma":
        pairs[0] *= np.exp(margin[1, 0])
    return pairs[:, ::2], pairs[:, 1::2]


def test_the_parameter_lists_every_family():
    assert {*DISTRIBUTIONS, "flow"} == set(FAMILIES)


@every_family
@pytest.mark.parametrize("margin", MARGINS)
def test_density_and_mean_are_scipys(family, margin):
    y, margin = draws(family, margin, 50)
    found = sw.Distribution(family, margin)
    np.testing.assert_allclose(family.log_density(y, margin), found.log_density(y), atol=1e-10)
    np.testing.assert_allclose(found.mean(), family.scipy_distribution(margin).mean())


@every_family
@pytest.mark.parametrize("margin", MARGINS)
def test_gradients_are_finite_differences(family, margin):
    y, margin = draws(family, margin, 50)
    grad, _ = derivatives(family, y, margin)
    for k, nudge in enumerate(1e-5 * np.eye(family.n_outputs)[:, :, None]):
        change = family.log_density(y, margin - nudge) - family.log_density(y, margin + nudge)
        np.testing.assert_allclose(grad[k], change / 2e-5, atol=1e-6, rtol=1e-6)


@every_family
@pytest.mark.parametrize("margin", MARGINS)
def test_the_smallest_hessian_is_the_variance_of_the_gradient(family, margin):
    grad, hess = derivatives(family, *draws(family, margin, 100_000))
    tolerance = 0.3 if family.name == "negative_binomial" else 0.12
    np.testing.assert_allclose(hess.min(axis=1), grad.var(axis=1), rtol=tolerance)
    assert np.abs(np.corrcoef(grad) - np.eye(len(grad))).max() < 0.05


@every_family
@pytest.mark.parametrize("margin", [*MARGINS[:2], (5.0, 0.1, 13.0)])
@pytest.mark.parametrize("y", [-1.0, 0.0, 2.5, 40.0])
def test_crps_is_the_integral_of_the_squared_cdf_error(family, margin, y):
    margin = np.c_[list(margin[: family.n_outputs])]
    frozen = family.scipy_distribution(margin[:, 0])
    if family.is_discrete:
        grid = np.arange(-2, 5000, 0.5)
        expected = 0.5 * ((frozen.cdf(grid) - (grid >= y)) ** 2).sum()
    else:
        ends = np.sort([-np.inf, 0.0, frozen.median(), y + 1e-12, np.inf])
        expected = sum(
            integrate.quad(lambda x: (frozen.cdf(x) - (x >= y)) ** 2, start, stop, epsrel=1e-7)[0]
            for start, stop in pairwise(ends)
        )
    assert sw.Distribution(family, margin).crps(y)[0] == pytest.approx(expected, rel=1e-5)


@every_family
def test_the_baseline_is_the_weighted_maximum_likelihood(family):
    y, _ = draws(family, MARGINS[0], 500)
    labels = Labels(y[None], np.random.default_rng(1).uniform(0.5, 1.5, len(y)))
    found = family.baseline(labels, None)
    best = optimize.minimize(
        lambda m: -labels.allreduce_mean(family.log_density(y, m[:, None])), found + 0.2
    )
    np.testing.assert_allclose(found, best.x, atol=5e-3)
