"""Metrics, against XGBoost's evaluation of the same margins or against their definitions."""

import numpy as np
import pytest
import xgboost
from samples import smooth
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

import slopewood as sw

X, Y = smooth(600, noise=1)
GROUP = np.arange(600) // 12
WEIGHT = np.random.default_rng(0).uniform(0.2, 3, 50)[GROUP]
GRADES = np.digitize(Y, [1, 2, 3]) * (GROUP % 7 > 0)  # some groups have nothing relevant
TIME, IS_EVENT = np.exp(Y / 2), X[:, 3] < 0.5
FEW = {"n_estimators": 3, "max_depth": 2}  # so that scores tie


def by_xgboost(margin, settings, **data):
    matrix = xgboost.DMatrix(X, base_margin=margin, **data)
    booster = xgboost.train(settings | {"nthread": 1}, matrix, 0)
    return float(booster.eval(matrix).rpartition(":")[2])


@pytest.mark.parametrize(
    ("model", "y", "settings", "names"),
    [
        (sw.BoostRegressor(**FEW), TIME, {}, "rmse rmsle mae mape mphe"),
        (
            sw.BoostRegressor(loss="poisson", **FEW),
            TIME,
            {"objective": "count:poisson"},
            "poisson-nloglik gamma-nloglik tweedie-nloglik@1.3",
        ),
        (
            sw.BoostRegressor(loss="quantile", quantile=0.8, **FEW),
            Y,
            {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
            "quantile",
        ),
        (
            sw.BoostClassifier(**FEW),
            Y > 1,
            {"objective": "binary:logistic"},
            "logloss error error@0.45 auc aucpr",
        ),
        (
            sw.BoostClassifier(**FEW),
            GRADES,
            {"objective": "multi:softprob", "num_class": 4},
            "mlogloss merror",
        ),
    ],
)
def test_weighted_metrics_match_xgboosts(model, y, settings, names):
    margin = model.fit(X, y).predict_margin(X)
    for name, found in model.evaluate(X, y, WEIGHT, metric=names.split()).items():
        expected = by_xgboost(margin, settings | {"eval_metric": name}, label=y, weight=WEIGHT)
        assert found == pytest.approx(expected, rel=1e-5), name


@pytest.mark.parametrize("name", ["ndcg", "ndcg@3", "map", "map@5", "pre", "pre@4"])
@pytest.mark.parametrize("weight", [np.ones(600), WEIGHT])
def test_ranking_metrics_match_xgboosts(name, weight):
    # XGBoost leaves the weight out of the NDCG of a group with nothing relevant.
    y = GRADES + (np.arange(600) % 12 == 0) * (weight is WEIGHT) if "ndcg" in name else GRADES > 0
    model = sw.BoostRanker(**FEW).fit(X, y, group=GROUP)
    settings = {"objective": "rank:ndcg", "eval_metric": name}
    expected = by_xgboost(model.predict(X), settings, label=y, qid=GROUP, weight=weight[::12])
    found = model.evaluate(X, y, weight, group=GROUP, metric=name)[name]
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["aft-nloglik", "interval-regression-accuracy"])
def test_aft_metrics_match_xgboosts(name):
    y = {"lower": TIME, "upper": TIME * np.resize([1, 3, np.inf], len(Y))}
    model = sw.BoostSurvival(loss="aft", aft_scale=1.0, **FEW).fit(X, y)
    bounds = {f"label_{end}_bound": times for end, times in y.items()}
    settings = {"objective": "survival:aft", "eval_metric": name}
    expected = by_xgboost(model.predict_margin(X), settings, **bounds)
    assert model.evaluate(X, y, metric=name)[name] == pytest.approx(expected, rel=1e-5)


def test_cox_metrics_match_xgboosts_and_a_count_of_pairs():
    y = {"time": TIME, "event": IS_EVENT}
    model = sw.BoostSurvival(**FEW).fit(X, y)
    margin = model.predict_margin(X)
    expected = by_xgboost(
        margin, {"objective": "survival:cox"}, label=np.where(IS_EVENT, TIME, -TIME)
    )
    assert model.evaluate(X, y)["cox-nloglik"] == pytest.approx(expected, rel=1e-5)
    is_pair = (TIME[:, None] < TIME) & IS_EVENT[:, None]
    assert model.score(X, y) == pytest.approx(
        (np.sign(margin[:, None] - margin)[is_pair].mean() + 1) / 2
    )


def test_the_remaining_metrics_match_their_definitions():
    model = sw.BoostRegressor(loss="expectile", quantile=0.8, **FEW).fit(X, Y)
    error = Y - model.predict(X)
    assert model.evaluate(X, Y)["expectile"] == pytest.approx(
        np.mean(abs(0.8 - (error < 0)) * error**2)
    )
    model = sw.BoostClassifier(loss="hinge", **FEW).fit(X, Y > 1)
    expected = metrics.hinge_loss(Y > 1, model.decision_function(X))
    assert model.evaluate(X, Y > 1)["hinge"] == pytest.approx(expected)
    model = sw.BoostClassifier(**FEW).fit(X, GRADES)
    expected = metrics.roc_auc_score(
        GRADES, model.predict_proba(X), multi_class="ovr", average="weighted"
    )
    assert model.evaluate(X, GRADES, metric="auc")["auc"] == pytest.approx(expected)


@pytest.mark.parametrize("class_weight", ["balanced", {True: 9}])
def test_class_weights_steer_the_fit_but_not_evaluate(class_weight):
    y = Y > 2
    model = sw.BoostClassifier(class_weight=class_weight, **FEW).fit(X, y, eval_set=(X, y))
    probabilities = model.predict_proba(X)
    assert model.evaluate(X, y)["logloss"] == pytest.approx(metrics.log_loss(y, probabilities))
    weight = compute_sample_weight(class_weight, y)
    monitored = model.evals_result_[0]["logloss"][-1]
    assert monitored == pytest.approx(metrics.log_loss(y, probabilities, sample_weight=weight))


def test_the_last_metric_decides_early_stopping_in_its_own_direction():
    new, new_y = smooth(seed=1, noise=1)
    r2 = sw.Metric(metrics.r2_score, greater_is_better=True)
    model = sw.BoostRegressor(n_estimators=500, early_stopping_rounds=5, metric=["mae", r2])
    scores = model.fit(X, Y, eval_set=(new, new_y)).evals_result_[0]
    assert list(scores) == ["mae", "r2_score"]
    assert model.n_estimators_ == np.argmax(scores["r2_score"]) + 1 > 5
    assert model.score(new, new_y) == pytest.approx(max(scores["r2_score"]))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("auc", "one of rmse"),
        ("rmse@3", "does not take"),
        ("quantile@80", "above 0 and below 1"),
        (lambda y, p: np.nan, "one number"),
    ],
)
def test_an_unsuitable_metric_is_named(metric, message):
    with pytest.raises(ValueError, match=message):
        sw.BoostRegressor(metric=metric, **FEW).fit(X, Y, eval_set=(X, Y))


@pytest.mark.parametrize(
    ("name", "power"),
    [
        ("poisson-deviance", 1),
        ("gamma-deviance", 2),
        ("tweedie-deviance", 1.3),
        ("tweedie-deviance@1.8", 1.8),
        ("tweedie-deviance@3", 3),
    ],
)
def test_a_deviance_is_scikit_learns(name, power):
    y = TIME * (IS_EVENT | (power >= 2))
    model = sw.BoostRegressor(loss="tweedie", tweedie_power=1.3, **FEW).fit(X, y)
    expected = metrics.mean_tweedie_deviance(y, model.predict(X), sample_weight=WEIGHT, power=power)
    assert model.evaluate(X, y, WEIGHT, metric=name)[name] == pytest.approx(expected)
    with pytest.raises(sw.DataError, match=r"needs y to be .*, but row 0 is -1"):
        sw.BoostRegressor(**FEW).fit(X, y).evaluate(X, np.append(-1, y[1:]), metric=name)


def test_gini_is_twice_the_auc_less_one():
    model = sw.BoostClassifier(**FEW).fit(X, Y > 1)
    scores = model.evaluate(X, Y > 1, WEIGHT, metric=["gini", "auc"])
    assert scores["gini"] == pytest.approx(2 * scores["auc"] - 1)


def test_gini_ranks_rates_and_gives_the_exposure_no_credit():
    years = np.linspace(0, 2, 600)
    table, claims = np.column_stack([X, years]), np.random.default_rng(0).poisson(TIME * years)
    model = sw.BoostRegressor(loss="poisson", exposure=X.shape[1], **FEW).fit(table, claims)
    rates, weight = claims[1:] / years[1:], (WEIGHT * years)[1:]

    def concordance(scores):
        return weight @ (np.sign(scores[:, None] - scores) * (rates[:, None] - rates)) @ weight

    expected = concordance(model.predict(np.column_stack([X, np.ones(600)]))[1:])
    found = model.evaluate(table, claims, WEIGHT, metric="gini")["gini"]
    assert found == pytest.approx(expected / concordance(rates))
    assert model.slice(0, 0).evaluate(table, claims, metric="gini")["gini"] == pytest.approx(0)
