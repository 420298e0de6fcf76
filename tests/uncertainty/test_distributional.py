import numpy as np
import pytest
from scipy import stats
from sklearn.exceptions import NotFittedError

import slopewood as sw
from slopewood.losses.likelihood import FAMILIES


def simulated(name, n_rows=4000, seed=0):
    """The mean follows the first column, and the scale the second."""
    X = np.random.default_rng(seed).uniform(-1, 1, (n_rows, 3))
    family = FAMILIES[name]
    margin = np.array([1.5 + X[:, 0], 0.7 * X[:, 1], np.full(n_rows, 1.2)])[: family.n_outputs]
    y = family.scipy_distribution(margin).rvs(random_state=seed).astype(float)
    return X, y, family.log_density(y, margin).mean()


@pytest.fixture(scope="module")
def normal():
    X, y, _ = simulated("normal")
    return sw.BoostDistribution(n_estimators=40, max_depth=3).fit(X, y), X[:50], y[:50]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_comes_close_to_the_true_distribution(name):
    model = sw.BoostDistribution(distribution=name).fit(*simulated(name)[:2])
    X, y, best = simulated(name, 20_000, seed=1)
    assert model.score(X, y) > best - 0.04
    found = model.predict_distribution(X)
    probability = found.cdf(y)
    if FAMILIES[name].is_discrete:
        probability -= np.random.default_rng(2).random(len(y)) * np.exp(found.log_density(y))
    assert stats.kstest(probability, "uniform").statistic < 0.04


@pytest.mark.parametrize("n_estimators", ["auto", 500])
def test_the_defaults_are_not_overconfident_where_trees_overfit(n_estimators):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 8))
    y = np.sin(2 * X).sum(axis=1) + 0.1 * rng.normal(size=len(X))
    model = sw.BoostDistribution(n_estimators=n_estimators).fit(X[:1000], y[:1000])
    lower, upper = model.predict_interval(X[1000:])
    assert 0.82 < np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) < 0.96


@pytest.mark.parametrize("name", ["normal", "student_t", "gamma", "lognormal"])
@pytest.mark.parametrize("unit", [2.0**-70, 2.0**70])
def test_nothing_depends_on_the_targets_unit(name, unit):
    X, y, _ = simulated(name, 500)
    model = sw.BoostDistribution(distribution=name, n_estimators=10, max_depth=2)
    expected = model.fit(X, y).predict_interval(X)
    found = model.fit(X, unit * y).predict_interval(X)
    np.testing.assert_allclose(np.divide(found, unit), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("n_estimators", ["auto", 300])
def test_a_target_without_noise_gives_finite_answers(name, n_estimators):
    X = np.arange(200.0)[:, None] % 2
    for y in np.full(200, 3.0), 3 + 4 * X[:, 0]:
        model = sw.BoostDistribution(distribution=name, n_estimators=n_estimators).fit(X, y)
        np.testing.assert_allclose(model.predict(X), y, rtol=0.02)
        assert np.isfinite(
            [*model.predict_interval(X), model.predict_distribution(X).crps(y)]
        ).all()


def test_a_distributions_methods_agree_with_each_other(normal):
    model, X, y = normal
    found = model.predict_distribution(X)
    np.testing.assert_array_equal(found.mean(), model.predict(X))
    np.testing.assert_array_equal([*model.staged_predict(X)][-1], model.predict(X))
    quantiles = found.quantile([0.05, 0.95])
    np.testing.assert_allclose(found.cdf(quantiles), np.tile([0.05, 0.95], (50, 1)))
    np.testing.assert_allclose(quantiles.T, model.predict_interval(X), atol=1e-7)
    np.testing.assert_allclose(found.quantile(0.5), found.mean())
    np.testing.assert_array_equal(found.cdf([[1.0, 2.0]])[:, 1], found.cdf(2.0))
    np.testing.assert_allclose(found.sample(20_000).var(axis=1), found.variance(), rtol=0.06)
    assert model.evaluate(X, y, metric=["crps", "nloglik", "mae"]) == pytest.approx(
        {
            "crps": found.crps(y).mean(),
            "nloglik": -found.log_density(y).mean(),
            "mae": np.abs(found.mean() - y).mean(),
        }
    )


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
def test_exposure_scales_a_count(name):
    rng = np.random.default_rng(0)
    years = rng.uniform(0.2, 5, 3000)
    y = rng.negative_binomial(2 * years, 0.4)  # a mean of 3 a year
    X = np.column_stack([np.zeros(len(y)), years])
    model = sw.BoostDistribution(distribution=name, exposure=1).fit(X, y)
    found = model.predict_distribution([[0, 0], [0, 1], [0, 10]])
    np.testing.assert_allclose(
        found.mean(), np.array([0, 1, 10]) * y.sum() / years.sum(), 0.01, atol=1e-9
    )
    ratio = 1 if name == "poisson" else 2.5
    np.testing.assert_allclose(found.variance(), ratio * found.mean(), rtol=0.1, atol=1e-9)


def test_members_are_earlier_states_of_the_fit(normal):
    model, X, _ = normal
    found = model.predict_uncertainty(X, n_members=4)
    states = [model.slice(0, stop).predict_distribution(X) for stop in (40, 35, 30, 25)]
    np.testing.assert_allclose(found.model, np.var([state.mean() for state in states], axis=0))
    np.testing.assert_allclose(found.data, np.mean([state.variance() for state in states], axis=0))
    doubled = sw.average([model, model]).predict_uncertainty(X, n_members=4)
    np.testing.assert_allclose(doubled.total, found.total)


def test_model_uncertainty_follows_the_lack_of_rows_and_data_uncertainty_the_noise():
    rng = np.random.default_rng(0)
    kinds = np.repeat([0, 1, 2], [3000, 3000, 30])
    X = np.column_stack([kinds, rng.uniform(size=len(kinds))])
    y = np.sin(6 * X[:, 1]) + rng.normal(0, np.where(kinds == 1, 2, 1)) + kinds
    model = sw.BoostDistribution(n_estimators=100, max_depth=3, subsample=0.7).fit(X, y)
    found = model.predict_uncertainty(X)
    assert found.model[kinds == 2].mean() > 5 * found.model[kinds == 0].mean()
    assert found.data[kinds == 1].mean() == pytest.approx(4 * found.data[kinds == 0].mean(), 0.15)


def test_calibration_repairs_the_wrong_family():
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(8000, 1)), rng.standard_t(2.5, 8000)
    model = sw.BoostDistribution(n_estimators=5, max_depth=1, intervals=True)
    lower, upper = model.fit(X[:4000], y[:4000]).predict_interval(X[4000:], 0.5)
    assert np.mean((lower <= y[4000:]) & (y[4000:] <= upper)) == pytest.approx(0.5, abs=0.04)


def test_the_family_belongs_to_the_fitted_model(normal, tmp_path):
    model, X, y = normal
    model.save(tmp_path / "m.slope")
    loaded = sw.load(tmp_path / "m.slope").set_params(distribution="lognormal")
    np.testing.assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))
    with pytest.raises(sw.ParameterError, match="fitted with 'normal'"):
        loaded.evaluate(X, y)
    with pytest.raises(sw.ParameterError, match="differ in their distribution"):
        sw.average([model, loaded.fit(X, np.exp(y))])


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"distribution": "gamma"}, [1, 0], "above 0 with .*, but row 1"),
        ({"distribution": "lognormal"}, [-1, 1], "above 0 with .*, but row 0"),
        ({"distribution": "negative_binomial"}, [1, 0.5], "a count with .*, but row 1"),
        ({"distribution": "poisson"}, [0, 0], "above 0 in some row"),
        ({"distribution": "cauchy"}, [1, 2], "distribution must be"),
        ({"offset": 0}, [1, 2], "offset needs"),
        ({"monotone_constraints": [1]}, [1, 2], "monotone_constraints needs"),
        ({}, [[1, 2], [3, 4]], "one value for each"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, y, message):
    with pytest.raises(ValueError, match=message):
        sw.BoostDistribution(**settings).fit([[0.0], [1.0]], y)


def test_bad_questions_get_clear_errors(normal):
    model, X, _ = normal
    with pytest.raises(NotFittedError):
        sw.BoostDistribution().predict_distribution(X)
    with pytest.raises(sw.ParameterError, match="needs 60 rounds"):
        model.predict_uncertainty(X, n_members=30)
    with pytest.raises(sw.ParameterError, match="level must be"):
        model.predict_distribution(X).quantile(95.0)
    with pytest.raises(sw.DataError, match="50 rows"):
        model.predict_distribution(X).cdf([1, 2])
