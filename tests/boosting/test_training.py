import numpy as np
import pytest
from samples import leaves_of, nodes_of, relative_error, smooth, trees_of
from scipy.special import softmax
from sklearn.metrics import log_loss, root_mean_squared_error

import slopewood as sw

X, Y = smooth(noise=1)
NEW, NEW_Y = smooth(seed=1, noise=1)


def test_a_softmax_leaf_takes_the_scaled_newton_step():
    y = np.digitize(Y, [0, 2])
    model = sw.BoostClassifier(n_estimators=1, max_depth=1, learning_rate=1).fit(X, y)
    priors = np.bincount(y) / len(y)
    np.testing.assert_allclose(softmax(model.model_.ensemble.baseline), priors)
    for k, root in enumerate(trees_of(model)):
        left = X[:, int(root.column[1:])] < root.threshold
        hess = 3 / 2 * priors[k] * (1 - priors[k]) * left.sum()
        assert root.left.value == pytest.approx(-(priors[k] - (y[left] == k)).sum() / (hess + 1))


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_eval_sets_are_scored_after_every_round(linear_leaves):
    weight = np.linspace(0, 2, len(Y))
    model = sw.BoostClassifier(n_estimators=5, subsample=0.6, linear_leaves=linear_leaves)
    model.fit(X, Y > 1, eval_set=[(X, Y > 1), (NEW, NEW_Y > 1, weight)])
    expected = [
        [log_loss(Y > 1, stage) for stage in model.staged_predict_proba(X)],
        [log_loss(NEW_Y > 1, s, sample_weight=weight) for s in model.staged_predict_proba(NEW)],
    ]
    np.testing.assert_allclose([history["logloss"] for history in model.evals_result_], expected)


def test_an_eval_set_does_not_change_the_trees():
    model = sw.BoostRegressor(n_estimators=5, subsample=0.7)
    watched = model.fit(X, Y, eval_set=(NEW * 3, NEW_Y)).predict(NEW)
    np.testing.assert_array_equal(watched, model.fit(X, Y).predict(NEW))


def test_early_stopping_keeps_the_best_round():
    model = sw.BoostRegressor(n_estimators=500, early_stopping_rounds=7)
    losses = model.fit(X, Y, eval_set=(NEW, NEW_Y)).evals_result_[0]["rmse"]
    assert model.n_estimators_ == np.argmin(losses) + 1 == len(losses) - 7
    assert root_mean_squared_error(NEW_Y, model.predict(NEW)) == pytest.approx(min(losses))


@pytest.mark.parametrize("n_estimators", [500, "auto"])
def test_a_metric_need_not_be_defined_for_the_constant_baseline(n_estimators):
    def correlation(y, predicted):
        return np.corrcoef(y, predicted)[0, 1] if np.ptp(predicted) else np.nan

    metric = sw.Metric(correlation, greater_is_better=True)
    model = sw.BoostRegressor(n_estimators=n_estimators, early_stopping_rounds=7, metric=metric)
    scores = model.fit(X, Y, eval_set=(NEW, NEW_Y)).evals_result_[0]["correlation"]
    assert correlation(NEW_Y, model.predict(NEW)) == pytest.approx(max(scores), abs=0.01)
    with pytest.raises(sw.DataError, match="must return one number"):
        model.set_params(metric=lambda y, predicted: np.nan).fit(X, Y, eval_set=(NEW, NEW_Y))


def test_defaults_learn_signal_and_not_noise():
    assert relative_error(sw.BoostRegressor().fit(X, Y).predict(NEW), smooth(seed=1)[1]) < 0.35
    noise = np.random.default_rng(0).normal(size=len(Y))
    assert sw.BoostRegressor().fit(X, noise).predict(NEW).std() < 0.15


def test_defaults_keep_a_class_that_is_seen_once():
    y = np.where(Y > 1, "high", "low")
    y[0] = "odd"
    assert sw.BoostClassifier().fit(X, y).classes_.tolist() == ["high", "low", "odd"]


def test_each_round_samples_its_share_of_the_rows():
    model = sw.BoostRegressor(n_estimators=40, subsample=0.3).fit(X, Y)
    counts = [sum(leaf.n_rows for leaf in leaves_of(root)) for root in trees_of(model)]
    assert np.mean(counts) == pytest.approx(300, abs=10)
    assert np.std(counts) == pytest.approx(np.sqrt(1000 * 0.3 * 0.7), rel=0.4)


def test_each_tree_samples_its_share_of_the_columns():
    model = sw.BoostRegressor(n_estimators=40, colsample=0.5).fit(X, Y)
    used = {frozenset(n.column for n in nodes_of(root) if n.column) for root in trees_of(model)}
    assert {len(columns) for columns in used} == {2}
    assert len(used) == 6


def test_the_seed_decides_the_sample():
    def fit(seed):
        return (
            sw.BoostRegressor(n_estimators=3, subsample=0.5, random_state=seed).fit(X, Y).predict(X)
        )

    np.testing.assert_array_equal(fit(1), fit(1))
    assert not np.array_equal(fit(1), fit(2))


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_adding_one_tree_at_a_time_equals_one_fit(linear_leaves):
    settings = {"subsample": 0.7, "colsample": 0.75, "linear_leaves": linear_leaves}
    grown = sw.BoostRegressor(warm_start=True, **settings)
    for n_rounds in range(1, 6):
        grown.set_params(n_estimators=n_rounds).fit(X, Y)
    whole = sw.BoostRegressor(n_estimators=5, **settings).fit(X, Y)
    np.testing.assert_array_equal(grown.predict(NEW), whole.predict(NEW))


def test_a_users_loss_can_restate_a_built_in_one():
    def logistic(y, margin):
        probability = 1 / (1 + np.exp(-margin))
        return probability - y, probability * (1 - probability)

    custom, built_in = (
        sw.BoostClassifier(n_estimators=5, loss=loss).fit(X, Y > 1, start_margin=0)
        for loss in (logistic, "log")
    )
    np.testing.assert_allclose(custom.predict_proba(NEW, 0), built_in.predict_proba(NEW, 0))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, margin: (y * np.nan, 1), "gradient is nan in row 0"),
        (lambda y, margin: (y[1:], 1), "gradient has shape"),
        (lambda y, margin: (y, -1), "Hessian is -1"),
        (lambda y, margin: y, "must return a pair"),
    ],
)
def test_a_faulty_loss_function_is_named(loss, message):
    with pytest.raises(ValueError, match=message):
        sw.BoostRegressor(n_estimators=1, loss=loss).fit(X, Y)


def test_a_custom_loss_takes_only_functions():
    with pytest.raises(sw.ParameterError, match="function must be callable; got 'huber'"):
        sw.CustomLoss("huber")
    with pytest.raises(sw.ParameterError, match="baseline must be None or callable; got 3"):
        sw.CustomLoss(lambda y, margin: (margin - y, 1), baseline=3)


def test_a_start_margin_is_the_same_as_boosting_the_rest():
    model = sw.BoostRegressor(n_estimators=5)
    rest = model.fit(X, Y - X[:, 0], start_margin=0).predict(X, 0)
    np.testing.assert_allclose(
        model.fit(X, Y, start_margin=X[:, 0]).predict(X, X[:, 0]), rest + X[:, 0]
    )
    with pytest.raises(ValueError, match="start_margin is needed"):
        model.predict(X)


@pytest.mark.parametrize(("verbose", "is_shown"), [(True, True), (False, False), ("auto", False)])
def test_progress_goes_to_standard_error_when_wanted(verbose, is_shown, capsys):
    sw.BoostRegressor(n_estimators=5, verbose=verbose).fit(X, Y)
    printed = capsys.readouterr()
    assert (printed.out, "5/5" in printed.err) == ("", is_shown)
