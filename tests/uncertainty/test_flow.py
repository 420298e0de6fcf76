"""`distribution="flow"`, against known distributions, quadrature and SciPy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import slopewood as sw
from slopewood.data.table import Table, open_source
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Flow
from slopewood.uncertainty.flow import transport
from slopewood.uncertainty.quantiles import NORMAL_SCORES, Quantiles

QUICK = {"distribution": "flow", "n_estimators": 20}


def mixture(n_rows, seed):
    """Two modes at plus and minus 1 + 2 x0, with a weight that follows x1."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 3))
    sign = np.where(rng.random(n_rows) < 0.3 + 0.4 * X[:, 1], 1, -1)
    return X, sign * (1 + 2 * X[:, 0]) + rng.normal(0, 0.2, n_rows)


X, Y = mixture(3000, 0)
NEW_X, NEW_Y = mixture(1000, 1)


@pytest.fixture(scope="module")
def model():
    return sw.BoostDistribution(distribution="flow").fit(X, Y)


def test_both_modes_of_a_mixture_are_recovered(model):
    draws = model.predict_distribution(NEW_X).sample(100)
    assert np.mean(np.abs(np.abs(draws) - 1 - 2 * NEW_X[:, :1]) < 0.6) > 0.9
    assert np.mean(np.abs(draws) < 0.4) < 0.03  # a normal distribution has 0.15
    for rows in NEW_X[:, 1] < 0.3, NEW_X[:, 1] > 0.7:
        expected = 0.3 + 0.4 * NEW_X[rows, 1].mean()
        assert np.mean(draws[rows] > 0) == pytest.approx(expected, abs=0.06)


def test_the_scores_are_near_those_of_the_true_distribution(model):
    grid, mode, share = (
        np.linspace(-5, 5, 1001)[:, None],
        1 + 2 * NEW_X[:, 0],
        0.3 + 0.4 * NEW_X[:, 1],
    )
    cdf = share * stats.norm.cdf(grid, mode, 0.2) + (1 - share) * stats.norm.cdf(grid, -mode, 0.2)
    best = np.mean(np.sum((cdf - (grid >= NEW_Y)) ** 2, axis=0) * 0.01)
    assert model.evaluate(NEW_X, NEW_Y, metric="crps")["crps"] < 1.03 * best
    assert model.score(NEW_X, NEW_Y) > sw.BoostDistribution().fit(X, Y).score(NEW_X, NEW_Y) + 0.8
    assert stats.kstest(model.predict_distribution(NEW_X).cdf(NEW_Y), "uniform").statistic < 0.06


def test_the_sampler_follows_a_normal_distributions_exact_velocity():
    mean, scale = 0.5, 0.4

    class Exact:
        def add_to(self, velocity, table, n_jobs):
            mixed, cos, sin = table.column(0), np.cos(table.column(1)), np.sin(table.column(1))
            slope = sin * cos * (1 - scale**2) / ((cos * scale) ** 2 + sin**2)
            velocity += slope * (mixed - cos * mean) - sin * mean

    flow = Flow(Ensemble.of(np.zeros(1)), np.empty(0, int), NORMAL_SCORES, -np.inf)
    table, noise = Table.learn(open_source(np.zeros((1, 1))), None), NORMAL_SCORES[:, None]
    found = transport(flow, Exact(), noise, np.zeros((2, 1)), table, 1)
    np.testing.assert_allclose(found, mean + scale * noise, atol=0.03)


@pytest.mark.parametrize("law", [stats.norm(3, 2), stats.gamma(4)], ids=["normal", "gamma"])
def test_quantiles_give_the_distribution_that_they_came_from(law):
    margin = np.r_[0, 0, law.ppf(stats.norm.cdf(NORMAL_SCORES))][:, None].repeat(2, 1)
    found, levels = sw.Distribution(Quantiles(), margin), np.array([0.01, 0.3, 0.5, 0.95])
    y, grid = law.ppf(levels), np.linspace(-20, 40, 60_001)
    np.testing.assert_allclose(found.quantile(levels), [y, y], rtol=0.005)
    np.testing.assert_allclose(found.cdf([y])[0], levels, atol=0.001)
    np.testing.assert_allclose(found.log_density([y])[0], law.logpdf(y), atol=0.06)
    np.testing.assert_allclose([found.mean()[0], found.variance()[0]], law.stats(), rtol=0.01)
    by_quadrature = np.sum((law.cdf(grid) - (grid >= y[:, None])) ** 2, axis=1) * 0.001
    np.testing.assert_allclose(found.crps([y])[0], by_quadrature, rtol=0.005)
    assert np.exp(found.log_density([grid])[0]).sum() * 0.001 == pytest.approx(1, abs=0.001)
    assert stats.kstest(found.sample(5000)[0], law.cdf).pvalue > 0.01


def test_every_way_of_predicting_gives_the_distributions_mean(model):
    means = model.predict_distribution(NEW_X).mean()
    np.testing.assert_array_equal(model.predict(NEW_X), means)
    assert model.predict(NEW_X[:1])[0] == pytest.approx(means[0])
    assert model.predict_one(dict(zip(["x0", "x1", "x2"], NEW_X[0], strict=True))) == pytest.approx(
        means[0]
    )
    rmse = model.evaluate(NEW_X, NEW_Y, metric="rmse")["rmse"]
    assert rmse == pytest.approx(np.sqrt(np.mean((means - NEW_Y) ** 2)))
    why = model.explain(NEW_X[:5])
    np.testing.assert_allclose(why.values.sum(axis=1) + why.base, model.predict_margin(NEW_X[:5]))


@pytest.mark.parametrize("n_copies", [1, 3])
def test_no_rows_target_leaks_through_its_copies_or_its_category(n_copies):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(2000, 5))).assign(
        id=rng.integers(300, size=2000).astype(str)
    )
    y, train = rng.normal(size=2000), np.arange(1000).repeat(n_copies)
    fitted = sw.BoostDistribution(distribution="flow").fit(table.iloc[train], y[train])
    lower, upper = fitted.predict_interval(table[1000:], 0.9)
    assert 0.87 < np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) < 0.93
    assert fitted.model_.flow.velocity.n_rounds < 10


def test_weights_shape_the_distribution_and_amounts_stay_positive():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(1000) < 0.5, 0, rng.gamma(20, size=1000))
    weight = np.where(y > 0, 1, 4)
    fitted = sw.BoostDistribution(**QUICK).fit(X[:1000], y, sample_weight=weight)
    predicted = fitted.predict_distribution(NEW_X[:200])
    assert predicted.cdf(5).mean() == pytest.approx(np.average(y == 0, weights=weight), abs=0.05)
    assert predicted.sample(200).min() == 0 == predicted.cdf(-0.01).max()


def test_intervals_can_be_calibrated(model):
    wide = 1.5 * NEW_Y
    lower, upper = model.calibrate(NEW_X[:500], wide[:500]).predict_interval(NEW_X[500:], 0.5)
    assert np.mean((lower <= wide[500:]) & (wide[500:] <= upper)) == pytest.approx(0.5, abs=0.08)


def test_a_saved_flow_predicts_the_same_and_a_damaged_one_is_refused(tmp_path):
    table = pd.DataFrame({"x": X[:600, 0], "skew": np.where(X[:600, 1] < 0.5, "left", "right")})
    y = np.where(X[:600, 1] < 0.5, -1, 1) * (np.random.default_rng(0).exponential(size=600) - 1)
    fitted = sw.BoostDistribution(**QUICK).fit(table, y)
    fitted.save(path := tmp_path / "model.slope")
    before, after = (m.predict_distribution(table).sample(50) for m in (fitted, sw.load(path)))
    np.testing.assert_array_equal(before, after)
    assert stats.skew(after[X[:600, 1] < 0.5].ravel()) < -0.5
    for flow in None, replace(fitted.model_.flow, columns=np.array([0, 2])):
        fitted.model_ = replace(fitted.model_, flow=flow)
        fitted.save(path)
        with pytest.raises(sw.ModelFileError, match="corrupt"):
            sw.load(path)


@pytest.mark.parametrize(
    "use",
    [
        lambda m, _: m.slice(0, 1),
        lambda m, _: m.refresh(X, Y),
        lambda m, _: sw.average([m, m]),
        lambda m, _: m.staged_predict(X),
        lambda m, _: m.predict_uncertainty(X),
        lambda m, folder: m.export(folder / "model.c"),
        lambda *_: sw.BoostDistribution(**QUICK, warm_start=True).fit(X, Y),
        lambda *_: sw.BoostDistribution(**QUICK).fit(X, Y, eval_set=(X, Y)),
        lambda *_: sw.BoostDistribution(**QUICK).fit(X[:5], Y[:5]),
    ],
)
def test_what_a_flow_cannot_do_is_refused_by_name(model, use, tmp_path):
    with pytest.raises((sw.ParameterError, sw.DataError), match="'flow'"):
        use(model, tmp_path)
