"""Held-out rows must be as new to a model as future rows will be."""

import numpy as np
import pandas as pd
import pytest
from samples import customers, daily_rows, rmse
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss

import slopewood as sw
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs
from slopewood.training.reading import read_training_set

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")


def splitter_of(X, y, **settings):
    return read_training_set(Config.of(**settings), FitArgs(X, y)).dataset.collective_splitter()


def coverage(model, X, y):
    lower, upper = model.predict_interval(X, 0.9)
    return np.mean((lower <= y) & (y <= upper))


def labelled(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6))
    return X, rng.random(n_rows) < expit(X[:, 0] - 0.7 * X[:, 1])


FORMS = {
    "array": lambda X: X,
    "one feature": lambda X: X[:, :1],
    "sparse": lambda X: sparse.csr_array(np.where(X > -1, X, 0)),
    "number ID": lambda X: np.c_[np.arange(len(X)), X],
    "text ID": lambda X: pd.DataFrame(X).assign(id=[f"row {i}" for i in range(len(X))]),
    "signed zeros and gaps": lambda X: np.c_[
        X, np.resize([0.0, -0.0], len(X)), np.full(len(X), np.nan)
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_copies_are_found_and_never_parted(form):
    X, y = labelled(400)
    originals = np.random.default_rng(1).permutation(np.r_[:400, :150, np.full(60, 7)])
    splitter = splitter_of(FORMS[form](X[originals]), y[originals])
    assert len(set(zip(splitter.units, originals, strict=True))) == len(set(splitter.units)) == 400
    for fold in splitter.folds(5, 0.2, seed=0):
        assert not set(originals[fold.test]) & set(np.delete(originals, fold.test))
    assert len(set(zip(splitter.partition(5, 0), originals, strict=True))) == 400


@pytest.mark.parametrize("target", ["noisy label", "count", "exact"])
@pytest.mark.parametrize(("n_columns", "n_levels"), [(3, 4), (6, 5)])
def test_rows_that_repeat_naturally_are_not_copies(target, n_columns, n_levels):
    rng = np.random.default_rng(0)
    X = rng.integers(n_levels, size=(4000, n_columns))
    signal = np.sin(X @ rng.normal(size=n_columns))
    y = {"noisy label": rng.random(4000) < expit(signal), "count": rng.poisson(2 + signal)}.get(
        target, signal
    )
    assert splitter_of(np.c_[np.arange(4000), X], y).n_copies is None


def test_attributes_of_a_product_are_not_taken_for_copies():
    rng = np.random.default_rng(0)
    product = rng.integers(500, size=3000)
    y = rng.random(3000) < rng.beta(1, 1, 500)[product]
    assert splitter_of(rng.normal(size=(500, 5))[product], y).n_copies is None


def test_a_discrete_table_that_was_appended_to_itself_has_pairs():
    rng = np.random.default_rng(0)
    X, y = rng.integers(3, size=(1500, 7)), rng.integers(2, size=1500)
    assert set(splitter_of(np.r_[X, X], np.r_[y, y]).n_copies) == {2}


@pytest.mark.parametrize(
    "estimator",
    [
        sw.BoostClassifier(),
        sw.BoostClassifier(n_estimators=500, early_stopping_rounds=10),
        sw.AdditiveClassifier(),
    ],
    ids=["default", "early stopping", "additive"],
)
def test_repeated_rows_cost_little(estimator):
    (X, y), (new, new_y) = labelled(1000), labelled(10_000, seed=1)
    once, thrice = (
        log_loss(new_y, estimator.fit(np.tile(X, (n, 1)), np.tile(y, n)).predict_proba(new))
        for n in (1, 3)
    )
    assert thrice < 1.05 * once
    assert "3,000 rows are repeated" in estimator.summary()


@pytest.mark.parametrize("estimator", [sw.BoostRegressor(intervals=True), sw.BoostDistribution()])
def test_intervals_hold_when_rows_are_repeated(estimator):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(5000, 4))
    y = 3 * X[:, 0] + rng.normal(size=5000)
    rows = np.r_[:600, :600]
    assert coverage(estimator.fit(X[rows], y[rows]), X[600:], y[600:]) == pytest.approx(
        0.9, abs=0.04
    )


def test_copies_do_not_leak_through_target_statistics_or_cross_validation():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shop": rng.integers(200, size=600).astype(str), "x": rng.random(600)})
    rows, noise = np.r_[:600, :600], rng.normal(size=600)
    model = sw.BoostRegressor(n_estimators=30, target_statistics=True, max_depth=2)
    assert model.fit(table.iloc[rows], noise[rows]).predict(table).std() < 0.3
    result = sw.cross_validate(model.set_params(max_depth=8), table.iloc[rows], noise[rows])
    assert result.mean["rmse"] > 0.95
    assert "copies" in result.held_out


def test_class_weights_do_not_leak_through_counts():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shop": rng.integers(40, size=2000).astype(str)})
    model = sw.BoostClassifier(class_weight="balanced").fit(table, rng.random(2000) < 0.05)
    assert model.recipe_["held-out_score"]["logloss"] > 0.67
    assert np.ptp(model.predict_proba(table)[:, 1]) < 0.2


@pytest.mark.parametrize(
    ("arrange", "reason"),
    [
        (lambda X: X, "in order of 'date'"),
        (lambda X: X[::-1], "in order of 'date'"),
        (lambda X: X.sort_values(["shop", "date"]), "in order of 'date'"),
        (lambda X: X.iloc[np.lexsort((X["shop"], X["date"] + X["delay"]))], "within each 'shop'"),
        (lambda X: X.sample(frac=1, random_state=0), "random rows"),
        (lambda X: X.assign(date=X["born"]).sort_values("shop"), "random rows"),
    ],
    ids=["rising", "falling", "by ID", "interleaved", "shuffled", "an attribute"],
)
def test_date_order_is_recognised(arrange, reason):
    X, y, *_ = daily_rows(0)
    shop, rng = np.arange(len(X)) % 10, np.random.default_rng(0)
    X = X.assign(
        shop=shop.astype(str),
        delay=pd.to_timedelta(rng.permutation(10)[shop] * 30, "D"),
        born=pd.to_datetime(rng.integers(10**9, size=10)[shop], unit="s"),
    )
    X = arrange(X).drop(columns="delay")
    splitter = splitter_of(X, y[X.index])
    assert reason in splitter.reason
    for fold in splitter.folds(2, 0.2, 0) if reason != "random rows" else ():
        assert np.delete(X["date"], fold.excluded).max() < X["date"].iloc[fold.test].min()
        assert len(fold.test) == pytest.approx(0.2 * len(X), abs=10)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"validation_time": False}, "random rows"),
        ({"validation_time": "a"}, "by 'a'"),
        ({"validation_group": "date"}, "whole groups"),
    ],
)
def test_the_users_own_settings_win(settings, reason):
    X, y, *_ = daily_rows(0)
    assert (
        reason in sw.BoostRegressor(effort="fast", **settings).fit(X, y).summary().facts["Held out"]
    )


@pytest.mark.parametrize("kind", [sw.BoostRegressor, sw.BoostDistribution, sw.AdditiveRegressor])
def test_the_shocks_of_past_days_are_not_predicted_for_later_ones(kind):
    X, y, mean, past = daily_rows(2)
    X["row"] = np.arange(len(X))
    dated, undated = (
        rmse(kind().fit(T[past], y[past]).predict(T[~past]), mean[~past])
        for T in (X, X[["a", "b"]])
    )
    assert dated < 1.5 * undated


def test_a_recent_change_and_a_weekly_pattern_are_kept():
    X, y, mean, past = daily_rows(0, shock=0.3)
    added = 3.0 * (X["date"] > "2022-01-20") + 2.0 * (X["date"].dt.weekday > 4)
    model = sw.BoostRegressor().fit(X[past], (y + added)[past])
    assert rmse(model.predict(X[~past]), (mean + added)[~past]) < 0.6


def test_a_date_of_birth_is_used_like_any_number():
    rng = np.random.default_rng(0)
    days = rng.integers(20_000, size=3000)
    table, y = pd.DataFrame({"born": pd.to_datetime(days, unit="D")}), np.sin(days / 1000)
    model = sw.BoostRegressor().fit(table[:2000], y[:2000] + rng.normal(0, 0.3, 2000))
    assert model.recipe_["held_out"] == "random rows"
    assert rmse(model.predict(table[2000:]), y[2000:]) < 0.1


def test_intervals_and_scores_hold_for_later_dates():
    X, y, _, past = daily_rows(1)
    model = sw.BoostRegressor(effort="fast", intervals=True).fit(X[past], y[past])
    assert coverage(model, X[~past], y[~past]) == pytest.approx(0.9, abs=0.06)
    later = rmse(model.predict(X[~past]), y[~past])
    assert model.recipe_["held-out_score"]["rmse"] == pytest.approx(later, rel=0.2)
    result = sw.cross_validate(sw.BoostRegressor(n_estimators=30), X[past], y[past], cv=3)
    assert result.mean["rmse"] > 0.9 * later
    assert np.isnan(result.predictions[:900]).all()


@pytest.mark.parametrize(("n_customers", "n_rows"), [(10, 200), (150, 14)])
def test_a_new_customer_is_predicted_as_if_without_the_column(n_customers, n_rows, tmp_path):
    # Two kinds of customer leave no training row near the average one.
    train, known, new = customers(n_customers, n_rows, lambda rng, n: np.resize([-3.0, 3.0], n))
    sw.BoostRegressor(intervals=True).fit(*train).save(tmp_path / "model.slope")
    model = sw.load(tmp_path / "model.slope")
    blind = sw.BoostRegressor().fit(train[0].drop(columns="customer"), train[1])
    assert rmse(model.predict(new[0]), new[1]) < 1.05 * rmse(blind.predict(new[0]), new[1])
    assert rmse(model.predict(known[0]), known[1]) < 0.4
    assert coverage(model, *new) > 0.85
    assert coverage(model, *known) == pytest.approx(0.9, abs=0.04)
    model.export(tmp_path / "model.sql", verify=pd.concat([known[0][:50], new[0][:50]]))


def test_intervals_hold_for_new_customers_whom_an_attribute_would_identify():
    parts = customers(200, 10, lambda rng, n: rng.normal(0, 2, n))
    ages = np.random.default_rng(1).uniform(20, 80, 5000)
    train, _, new = ((X.assign(age=ages[X["customer"].str[1:].astype(int)]), y) for X, y in parts)
    assert coverage(sw.BoostRegressor(effort="fast", intervals=True).fit(*train), *new) > 0.85


def test_a_label_that_is_fixed_for_each_customer_is_uncertain_for_a_new_one():
    (X, y), known, (new, new_y) = customers(150, 14, lambda rng, n: np.resize([-30.0, 30.0], n))
    model = sw.BoostClassifier(intervals=True).fit(X, y > 0)
    assert model.score(known[0], known[1] > 0) == 1
    assert log_loss(new_y > 0, model.predict_proba(new)) < 1.1 * np.log(2)
    assert model.predict_set(new, 0.9)[np.arange(len(new)), 1 * (new_y > 0)].mean() > 0.85


@pytest.mark.parametrize("n_estimators", ["auto", 200])
def test_the_validation_group_is_not_a_feature(n_estimators):
    train, known, _ = customers(100, 10, lambda rng, n: rng.normal(size=n))
    settings = {"validation_group": "customer", "early_stopping_rounds": 10}
    model = sw.BoostRegressor(n_estimators=n_estimators, **settings).fit(*train)
    np.testing.assert_array_equal(
        model.predict(known[0]), model.predict(known[0].assign(customer="c0"))
    )


def test_an_explicit_validation_fraction_is_not_capped():
    X = np.random.default_rng(0).random((300_000, 1))
    for fraction, n_rows in (0.2, "60,000"), ("auto", "50,000"):
        model = sw.BoostRegressor(
            effort="fast", max_depth=1, learning_rate=1, validation_fraction=fraction
        )
        assert model.fit(X, X[:, 0] > 0.5).recipe_["scored_on"].startswith(n_rows)


def test_a_target_whose_index_is_in_another_order_is_warned_of():
    X, y, *_ = daily_rows(0)
    model = sw.BoostRegressor(n_estimators=1)
    with pytest.warns(UserWarning, match=r"index of y .* y\.loc\[X\.index\]"):
        model.fit(X, pd.Series(y).sample(frac=1))
