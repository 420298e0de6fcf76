"""Each loss's derivatives and optimum, against its definition."""

import itertools

import numpy as np
import pytest
from samples import leaves_of, smooth
from scipy import optimize, special, stats
from sklearn.model_selection import cross_val_score

import slopewood as sw
from slopewood._runtime.parallel import SERIAL_QUEUE
from slopewood.backends.cpu.gradients import Gradients, gradient_pass
from slopewood.losses import classification, ranking, regression, survival
from slopewood.losses.base import Labels

N = 24


def seeded_rows():
    rng = np.random.default_rng(0)
    return rng.gamma(2, size=N), rng.random(N), rng.uniform(0.5, 2, N)


POSITIVE, SHARES, WEIGHT = seeded_rows()
X, Y = smooth(noise=0.5)


@pytest.fixture
def rng():
    """A generator for each test, whose draws then do not depend on which tests ran before."""
    return np.random.default_rng(1)


def derivatives(loss, labels, margin):
    """Weighted gradients and Hessians, as the trees receive them."""
    pairs, max_abs = np.zeros((len(margin), 2 * len(labels))), np.zeros((len(margin), 1, 2))
    weight = np.empty(0) if labels.weight is None else labels.weight.copy()
    weight.setflags(write=False)
    gradients = Gradients(pairs, max_abs, weight, np.array([0, len(labels)]))
    gradient_pass(SERIAL_QUEUE, loss, labels, margin, gradients, 0)(0)
    return pairs[:, 0::2], pairs[:, 1::2]


def differences(total, margin, size=1e-4):
    steps = size * np.eye(margin.size).reshape(-1, *margin.shape)
    above, below = (np.array([total(margin + s * step) for step in steps]) for s in (1, -1))
    grad, hess = (above - below) / (2 * size), (above + below - 2 * total(margin)) / size**2
    return grad.reshape(margin.shape), hess.reshape(margin.shape)


def tweedie(y, f):
    scale = np.average(y, weights=WEIGHT) ** -0.7
    return scale * (y * np.exp(-0.3 * f) / 0.3 + np.exp(0.7 * f) / 0.7)


@pytest.mark.parametrize(
    ("loss", "y", "formula", "has_true_hessian"),
    [
        (regression.Squared(), POSITIVE, lambda y, f: (f - y) ** 2 / 2, True),
        (regression.SquaredLog(), POSITIVE, lambda y, f: (f - np.log1p(y)) ** 2 / 2, True),
        (regression.Huber((0.7,)), POSITIVE, lambda y, f: 0.7 * np.hypot(0.7, f - y), False),
        (
            regression.Expectile((0.8,)),
            POSITIVE,
            lambda y, f: abs(0.8 - (y < f)) * (y - f) ** 2 / 2,
            True,
        ),
        (regression.Poisson(), POSITIVE.round(), lambda y, f: np.exp(f) - y * f, False),
        (regression.Gamma(), POSITIVE, lambda y, f: y * np.exp(-f) + f, False),
        (regression.Tweedie(1.3), POSITIVE, tweedie, False),
        (classification.Logistic(), SHARES, lambda y, f: np.logaddexp(0, f) - y * f, True),
        (classification.Hinge(), SHARES.round(), lambda y, f: (1 - (2 * y - 1) * f).clip(0), False),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_pointwise_derivatives_match_finite_differences(loss, y, formula, has_true_hessian):
    margin = np.random.default_rng(1).normal(size=(1, N))
    grad, hess = derivatives(loss, Labels(y[None], WEIGHT), margin)
    expected = differences(lambda f: (WEIGHT * formula(y, f)).sum(), margin)
    np.testing.assert_allclose(grad, expected[0], atol=1e-6)
    assert (hess > 0).all()
    if has_true_hessian:
        np.testing.assert_allclose(hess, expected[1], atol=1e-4)


def test_softmax_with_soft_labels_matches_finite_differences(rng):
    y, margin = rng.dirichlet([1, 1, 1], N).T.copy(), rng.normal(size=(3, N))
    grad, hess = derivatives(classification.Softmax(n_targets=3), Labels(y), margin)
    expected = differences(lambda f: -(y * special.log_softmax(f, axis=0)).sum(), margin)
    np.testing.assert_allclose([grad, hess / 1.5], expected, atol=1e-5)


def test_cox_matches_the_partial_likelihood_with_ties(rng):
    time, is_event, margin = POSITIVE.round(), SHARES < 0.7, rng.normal(size=(1, N))

    def partial(f):
        at_risk = (time >= time[:, None]) @ np.exp(f[0])
        return (is_event * (np.log(at_risk) - f[0])).sum()

    labels = Labels(np.stack([time, np.where(is_event, time, np.inf)]))
    found, (grad, hess) = derivatives(survival.Cox(), labels, margin), differences(partial, margin)
    np.testing.assert_allclose(found, [grad, np.maximum(hess, abs(grad) / 10)], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "noise"),
    [("normal", stats.norm), ("logistic", stats.logistic), ("extreme", stats.gumbel_l)],
)
def test_aft_matches_the_likelihood_under_every_censoring(name, noise, rng):
    lower = POSITIVE * np.resize([1, 1, 0, 1], N)
    upper = POSITIVE * np.resize([1, np.inf, 1, 2], N)
    margin = np.log(POSITIVE)[None] + 0.5 * rng.normal(size=N)

    def likelihood(f):
        with np.errstate(divide="ignore"):
            low, high = (np.log([lower, upper]) - f) / 0.8
        return -np.log(
            np.where(low == high, noise.pdf(high.clip(max=9)), noise.cdf(high) - noise.cdf(low))
        ).sum()

    found = derivatives(survival.FailureTime(name, 0.8), Labels(np.stack([lower, upper])), margin)
    grad, hess = differences(likelihood, margin)
    distance = abs(margin - margin.clip(np.log(lower.clip(1e-300)), np.log(upper)))
    floor = abs(grad) / (distance + 2 * 0.8)
    np.testing.assert_allclose(found, [grad, np.maximum(hess, floor)], atol=1e-4)
    assert np.mean(hess > floor) > 0.7


@pytest.mark.parametrize("name", ["normal", "logistic", "extreme"])
def test_an_aft_step_goes_towards_the_time_and_at_most_two_scales_past_it(name):
    margin = np.linspace(-100, 100, 2000)[None]
    for ends, is_pulled in ([1, 1], margin != 0), ([1, np.inf], margin < 0), ([0, 1], margin > 0):
        labels = Labels(np.array(ends, float)[:, None].repeat(margin.size, axis=1))
        grad, hess = derivatives(survival.FailureTime(name, 0.1), labels, margin)
        step = (grad / hess * np.sign(margin))[is_pulled]
        assert (step > 0.1 * abs(margin[is_pulled])).all()
        assert (step < abs(margin[is_pulled]) + 0.2 + 1e-9).all()


@pytest.mark.parametrize("linear_leaves", [False, True])
@pytest.mark.parametrize("name", ["normal", "logistic", "extreme"])
def test_aft_with_too_small_a_scale_stays_near_the_times(name, linear_leaves):
    model = sw.BoostSurvival(loss="aft", aft_distribution=name, aft_scale=0.02, n_estimators=40)
    model.set_params(linear_leaves=linear_leaves).fit(X, {"time": np.exp(Y), "event": X[:, 3] > 0})
    assert model.aft_scale_ == 0.02
    assert np.abs(model.predict_margin(X) - Y).max() < np.ptp(Y)
    assert np.abs(model.predict_margin(X) - Y).mean() < 0.6 * Y.std()


def failure_times(name, scale, censoring):
    """Features, censored times, and the location of each row's log time."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 3))
    location = 6 + 0.5 * features[:, 0]
    noise = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}[name]
    time = np.exp(location + scale * noise.rvs(size=3000, random_state=rng))
    if censoring == "right":
        end = np.quantile(time, 0.15) * rng.uniform(0.8, 1.2, 3000)
        return features, {"time": np.minimum(time, end), "event": time < end}, location
    visit = np.exp(6 + 0.7 * rng.normal(size=3000))
    is_over = time < visit
    bounds = {"lower": np.where(is_over, 0, visit), "upper": np.where(is_over, visit, np.inf)}
    return features, bounds, location


@pytest.mark.parametrize("censoring", ["right", "one visit"])
@pytest.mark.parametrize(
    ("name", "scale"), [("normal", 0.3), ("logistic", 0.2), ("extreme", 0.3), ("normal", 2.0)]
)
def test_aft_learns_the_scale_of_its_noise(name, scale, censoring):
    features, y, location = failure_times(name, scale, censoring)
    model = sw.BoostSurvival(loss="aft", aft_distribution=name, effort="fast").fit(features, y)
    assert model.aft_scale_ == pytest.approx(scale, rel=0.25)
    assert abs(np.median(model.predict_margin(features) - location)) < 0.5 * scale


def test_a_learned_scale_stays_with_its_model(tmp_path):
    features, y, _ = failure_times("normal", 0.3, "right")
    model = sw.BoostSurvival(loss="aft", n_estimators=10).fit(features, y)
    given = sw.BoostSurvival(loss="aft", n_estimators=10, aft_scale=model.aft_scale_)
    model.save(tmp_path / "aft.slope")
    for kept in model, sw.load(tmp_path / "aft.slope"), model.slice():
        assert kept.evaluate(features, y) == given.fit(features, y).evaluate(features, y)
    other = {"time": y["time"] ** 3, "event": y["event"]}
    for continued in model, given:
        continued.set_params(warm_start=True, n_estimators=12).fit(features, other)
    assert model.evaluate(features, y) == given.evaluate(features, y)
    model.set_params(warm_start=False).fit(features, other)
    assert model.aft_scale_ == pytest.approx(3 * given.aft_scale_, rel=0.1)
    assert not hasattr(model.set_params(loss="cox").fit(features, y), "aft_scale_")


@pytest.mark.parametrize("n_rows", [1, 3, 200])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_aft_fits_times_that_are_all_equal(n_rows):
    model = sw.BoostSurvival(loss="aft", n_estimators=5).fit(X[:n_rows], np.full(n_rows, 7.0))
    np.testing.assert_allclose(model.predict(X), 7)


def test_a_column_named_time_may_come_second():
    time, status = np.exp(Y), np.arange(len(Y)) % 2
    model = sw.BoostSurvival(n_estimators=3)
    expected = model.fit(X, {"time": time, "event": status}).predict(X)
    found = model.fit(X, {"status": status, "time": time}).predict(X)
    np.testing.assert_array_equal(found, expected)


def ranking_metric(kind, ordered):
    positions = np.arange(len(ordered)) + 1
    if kind == "map":
        return (ordered * ordered.cumsum() / positions).sum() / ordered.sum()
    gains = 2**ordered - 1
    return (gains / np.log2(positions + 1)).sum() / (
        np.sort(gains)[::-1] / np.log2(positions + 1)
    ).sum()


@pytest.mark.parametrize("kind", ["pairwise", "ndcg", "map"])
def test_lambdas_follow_from_swapping_each_pair(kind, rng):
    y = np.resize([0.0, 1, 0, 1, 1] if kind == "map" else [0.0, 3, 1, 0, 2], N)
    score = np.sort(rng.normal(size=N))[::-1].copy()
    grad, hess = np.zeros((2, N))
    lambda_sum = 0
    for i, j in itertools.permutations(range(N), 2):
        if y[i] > y[j]:
            swapped = y.copy()
            swapped[[i, j]] = y[[j, i]]
            change = (
                1
                if kind == "pairwise"
                else abs(ranking_metric(kind, swapped) - ranking_metric(kind, y))
            )
            change /= abs(score[i] - score[j]) + 0.01
            p_swap = special.expit(score[j] - score[i])
            grad[[i, j]] += np.array([-1, 1]) * p_swap * change
            hess[[i, j]] += 2 * change * p_swap * (1 - p_swap)
            lambda_sum += 2 * p_swap * change
    found = derivatives(ranking.Ranking(kind), Labels(y[None], None, np.zeros(N, int)), score[None])
    np.testing.assert_allclose(
        np.vstack(found), np.log2(1 + lambda_sum) / lambda_sum * np.stack([grad, hess])
    )


@pytest.mark.parametrize("loss", ["pairwise", "ndcg", "map", "xe_ndcg"])
def test_a_ranker_learns_from_groups_in_any_order(loss):
    group = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), len(Y))
    relevance = np.digitize(Y, [2] if loss == "map" else [0, 1, 2])
    model = sw.BoostRanker(loss=loss, n_estimators=30).fit(X, relevance, group=group)
    assert model.score(X, relevance, group) > 0.97 > model.slice(0, 0).score(X, relevance, group)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"loss": "absolute"}, lambda y, p: abs(y - p)),
        ({"loss": "huber", "huber_delta": 0.5}, lambda y, p: np.hypot(0.5, y - p)),
        ({"loss": "squared_log"}, lambda y, p: np.log((1 + y) / (1 + p)) ** 2),
        ({"loss": "quantile", "quantile": 0.9}, lambda y, p: (0.9 - (y < p)) * (y - p)),
        ({"loss": "expectile", "quantile": 0.2}, lambda y, p: abs(0.2 - (y < p)) * (y - p) ** 2),
        ({"loss": "poisson"}, lambda y, p: p - y * np.log(p)),
        ({"loss": "gamma"}, lambda y, p: y / p + np.log(p)),
        ({"loss": "tweedie"}, lambda y, p: y / p**0.5 + p**0.5),
    ],
    ids=lambda value: "" if callable(value) else str(value),
)
def test_each_side_of_a_split_reaches_the_losses_minimum(settings, formula):
    rng = np.random.default_rng(0)
    side = np.arange(2000) % 2
    y, weight = rng.gamma(2, 1 + 9 * side), rng.uniform(0.5, 2, 2000)
    model = sw.BoostRegressor(n_estimators=100, learning_rate=0.3, **settings)
    for k, found in enumerate(model.fit(side[:, None], y, weight).predict([[0], [1]])):
        w = weight * (side == k)
        best = optimize.minimize_scalar(lambda p, w=w: w @ formula(y, p), bounds=(0.1, 99))
        assert found == pytest.approx(best.x, rel=0.02)


@pytest.mark.parametrize("loss", ["absolute", "huber", "quantile", "expectile", "gamma", "tweedie"])
def test_the_targets_unit_changes_nothing(loss):
    def fit(unit):
        model = sw.BoostRegressor(loss=loss, n_estimators=5, max_depth=3)
        return model.fit(X, np.exp(Y) * unit).predict(X) / unit

    np.testing.assert_allclose(fit(2.0**30), fit(2.0**-30), rtol=1e-6)


def test_refitted_leaves_are_their_residuals_quantiles():
    settings = {"loss": "quantile", "quantile": 0.3, "leaf_refit": True, "subsample": 0.5}
    model = sw.BoostRegressor(n_estimators=1, learning_rate=1, max_depth=2, **settings).fit(X, Y)
    predicted = model.predict(X)
    assert len(np.unique(predicted)) == len(leaves_of(model.tree(0))) == 4
    for value in np.unique(predicted):
        assert value == pytest.approx(np.quantile(Y[predicted == value], 0.3, method="weibull"))


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
def test_levels_never_cross(loss):
    model = sw.BoostRegressor(loss=loss, quantile=[0.1, 0.48, 0.52, 0.9], linear_leaves=True)
    predicted = model.set_params(n_estimators=30).fit(X, Y).predict(smooth(seed=1)[0] * 3)
    assert predicted.shape == (len(X), 4)
    assert (np.diff(predicted) >= 0).all()


def test_class_weights_are_row_weights():
    y = np.where(Y > 2, "rare", "usual")
    by_row = sw.BoostClassifier(n_estimators=5).fit(
        X, y, 1 / np.where(Y > 2, np.mean(Y > 2), np.mean(Y <= 2))
    )
    for class_weight in "balanced", {"rare": np.mean(Y <= 2) / np.mean(Y > 2)}:
        by_class = sw.BoostClassifier(n_estimators=5, class_weight=class_weight).fit(X, y)
        np.testing.assert_allclose(by_class.predict_proba(X), by_row.predict_proba(X))


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("name", ["class_weight", "class_subsample"])
def test_a_dict_of_every_class_suits_a_fold_that_lacks_one(name):
    y = np.array(["rare", *np.where(Y[1:] > 1, "high", "low")])
    present = {"high": 0.5, "low": 1.0}
    model = sw.BoostClassifier(n_estimators=3, **{name: present | {"rare": 0.9}})
    assert cross_val_score(model, X, y, cv=3, error_score="raise").min() > 0.5
    expected = sw.BoostClassifier(n_estimators=3, **{name: present}).fit(X[1:], y[1:])
    np.testing.assert_array_equal(
        model.fit(X[1:], y[1:]).predict_proba(X), expected.predict_proba(X)
    )
    # A class that only rows of no weight have is no typo either.
    model.set_params(**{name: {"rare": 0.9}}).fit(X, y, sample_weight=y != "rare")
    with pytest.raises(sw.ParameterError, match=f"{name} names 'hihg'"):
        model.set_params(**{name: {"hihg": 0.5, "low": 1.0, "rare": 0.9}}).fit(X, y)


def test_separate_trees_equal_a_model_for_each_output():
    targets = np.column_stack([Y, X[:, 3]])
    for model, y in (sw.BoostRegressor(), targets), (sw.BoostClassifier(), targets > 0):
        together = model.set_params(n_estimators=5).fit(X, y).predict_margin(X)
        apart = [model.fit(X, target).predict_margin(X) for target in y.T]
        np.testing.assert_allclose(together, np.transpose(apart))


@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
def test_vector_leaves_on_equal_targets_are_the_scalar_tree(growth):
    model = sw.BoostRegressor(n_estimators=3, max_depth=3, growth=growth)
    scalar = model.fit(X, Y).predict(X)
    vector = model.set_params(vector_leaves=True).fit(X, np.column_stack([Y, -Y])).predict(X)
    np.testing.assert_allclose(vector, np.column_stack([scalar, -scalar]))


def test_vector_leaves_add_up_the_outputs_gains():
    sides = X > 0
    y = np.column_stack([3 * sides[:, k] + 2.5 * sides[:, 2] for k in (0, 1)])
    model = sw.BoostRegressor(n_estimators=1, max_depth=1)
    assert [model.fit(X, y).tree(k).column for k in (0, 1)] == ["x0", "x1"]
    model.set_params(vector_leaves=True)
    assert [model.fit(X, y).tree(k).column for k in (0, 1)] == ["x2", "x2"]


GROUP = np.arange(len(Y)) // 10


@pytest.mark.parametrize(
    ("model", "y", "extra", "message"),
    [
        (
            sw.BoostRegressor(loss="poisson"),
            Y,
            {},
            r"y must be zero or more with loss='poisson', but row \d",
        ),
        (
            sw.BoostRegressor(loss="gamma"),
            0 * Y,
            {},
            "y must be above 0 with loss='gamma', but row 0",
        ),
        (sw.BoostRegressor(loss="tweedie"), 0 * Y, {}, "above 0 in some row"),
        (sw.BoostRegressor(loss="squared_log"), Y, {}, "above -1"),
        (sw.BoostRegressor(loss="log"), Y, {}, "from 0 to 1"),
        (sw.BoostRegressor(loss="softmax"), abs(X), {}, "add up to 1, but row 0"),
        (sw.BoostRegressor(loss="quantile", quantile=[0.9, 0.1]), Y, {}, "quantile must be"),
        (sw.BoostRegressor(quantile=0.9), Y, {}, "quantile needs loss='quantile'"),
        (sw.BoostClassifier(class_weight={7: 2}), Y > 0, {}, "class_weight names 7"),
        (sw.BoostRanker(), Y > 0, {}, "needs group"),
        (sw.BoostRanker(), Y > 0, {"group": [500, 500]}, "group must hold one value for each"),
        (sw.BoostRanker(), Y > 0, {"group": np.where(GROUP, GROUP, np.nan)}, "group .* row 0"),
        (sw.BoostRanker(), Y, {"group": GROUP}, "from 0 to 31"),
        (sw.BoostRanker(), Y > 0, {"group": GROUP, "sample_weight": abs(Y)}, "throughout a group"),
        (sw.BoostSurvival(), {"time": Y, "event": Y > 0}, {}, "time in y must be zero or more"),
        (sw.BoostSurvival(), {"time": abs(Y), "event": 0 * Y}, {}, "no event"),
        (sw.BoostSurvival(), {"lower": abs(Y), "upper": 2 * abs(Y)}, {}, "Use loss='aft'"),
    ],
)
def test_what_a_loss_cannot_take_is_named(model, y, extra, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, **extra)
