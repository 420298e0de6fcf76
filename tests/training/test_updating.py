"""Adding and removing rows, against refits and a calculation of the leaves by hand."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from samples import mixed, reviews, rmse, saved_bytes, smooth
from scipy import sparse, special

import slopewood as sw
from slopewood.training import updating

TABLE, Y = mixed(1200)
N = 1150
PLAIN = {"n_estimators": 8, "max_depth": 3, "learning_rate": 0.3}
TYPED = TABLE.assign(
    count=pd.array(np.where(np.arange(1200) % 9, np.arange(1200) % 5, None), "Int64"),
    key=2**60 + np.arange(1200),
    flag=Y > 1,
    written=TABLE["date"].dt.strftime("%Y-%m-%d"),
    grade=pd.Categorical(np.array([*"cba"])[np.digitize(Y, [0, 2])], [*"cba"], ordered=True),
)
NUMBERS = smooth(1200)[0]
GRADES = np.array(["low", "middle", "high"])[np.digitize(Y, [0, 2])]
TIMES = pd.DataFrame({"time": np.exp(Y), "event": np.arange(1200) % 5 > 0})


def changed(model, X, y, *weight):
    """Fit, replace the first 30 rows by the last 50, and give the rows that the model then has."""

    def part(rows):
        return tuple(values[rows] for values in (X, y, *weight))

    model.fit(*part(slice(N))).update(add=part(slice(N, None)), remove=part(slice(20)))
    model.update(remove=part(slice(20, 30)))
    return part(slice(30, None))


def is_in_place(model):
    return "updated" in model.recipe_


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (sw.BoostRegressor(**PLAIN, linear_leaves=True, subsample=0.5), (TYPED, Y)),
        (sw.BoostRegressor(**PLAIN, target_statistics=True), (pl.from_pandas(TYPED), Y, Y * Y)),
        (sw.BoostRegressor(**PLAIN, loss="quantile"), (NUMBERS.astype("f4"), np.c_[Y, -Y])),
        (sw.BoostRegressor(**PLAIN, intervals="split"), (pd.DataFrame(NUMBERS), Y)),
        (sw.BoostRegressor(**PLAIN, text_features="review"), reviews(1200)),
        (sw.BoostRegressor(effort="fast"), (TABLE, Y)),
        (sw.BoostClassifier(**PLAIN, class_weight="balanced"), (TABLE, GRADES)),
        (sw.BoostClassifier(**PLAIN), (sparse.csr_array(NUMBERS.clip(0)), np.c_[Y > 0, Y > 1])),
        (sw.BoostSurvival(**PLAIN), (TABLE, TIMES)),
    ],
    ids=["typed", "polars", "array", "intervals", "text", "default", "classes", "sparse", "cox"],
)
def test_an_exact_update_saves_the_same_bytes_as_a_refit(model, rows, tmp_path):
    kept = changed(model.set_params(updatable="exact"), *rows)
    assert saved_bytes(model, tmp_path) == saved_bytes(model.fit(*kept), tmp_path)


def test_an_exact_update_leaves_no_trace_of_a_category():
    secret = TABLE.assign(shop=TABLE["shop"].mask(TABLE.index < 30, "secret"))
    model = sw.BoostRegressor(**PLAIN, updatable="exact").fit(secret, Y + 9 * (TABLE.index < 30))
    assert b"secret" in pickle.dumps(model)
    model.update(remove=(secret[:30], Y[:30] + 9))
    assert b"secret" not in pickle.dumps((model, model._last_fit.rows.fitted))


def test_a_refit_uses_the_parameters_and_validation_rows_of_the_fit():
    settings = {"n_estimators": 99, "learning_rate": 0.5, "early_stopping_rounds": 2}
    scored = mixed(200, 1)
    model = sw.BoostRegressor(**settings, updatable="exact").fit(TABLE, Y, eval_set=scored)
    model.set_params(max_depth=1).update(remove=(TABLE[:9], Y[:9]))
    refit = sw.BoostRegressor(**settings).fit(TABLE[9:], Y[9:], eval_set=scored)
    assert (model.evals_result_, model.max_depth) == (refit.evals_result_, 1)


@pytest.mark.parametrize("is_logistic", [False, True])
def test_leaves_are_the_newton_steps_of_the_new_rows(is_logistic):
    """So few rows are all in the sample, which makes the calculation exact."""
    kind, y = (sw.BoostClassifier, Y > 1) if is_logistic else (sw.BoostRegressor, Y)
    model = kind(**PLAIN, min_samples_leaf=30, updatable=True)
    X, y = changed(model, TABLE, y)
    margin = np.full(len(y), model.model_.ensemble.baseline)
    for index, leaves in enumerate(model.apply(X).T):
        mean = special.expit(margin) if is_logistic else margin
        hess = mean * (1 - mean) if is_logistic else np.ones(len(y))
        margin += 0.3 * (np.bincount(leaves, y - mean) / (np.bincount(leaves, hess) + 1))[leaves]
        nodes = model.model_.ensemble.tree(index).nodes[leaves]
        np.testing.assert_allclose(nodes["hess_sum"], np.bincount(leaves, hess)[leaves])
        np.testing.assert_array_equal(nodes["n_rows"], np.bincount(leaves)[leaves])
    assert model.recipe_["updated"] == {"added": 50, "removed": 30}
    np.testing.assert_allclose(model.predict_margin(X), margin, atol=1e-9)


@pytest.mark.parametrize(
    "settings", [{}, {"subsample": 0.5}, {"linear_leaves": True}, {"n_parallel_trees": 2}], ids=str
)
def test_a_sample_of_the_kept_rows_gives_nearly_the_change_that_all_do(settings, monkeypatch):
    X, y = smooth(20_000, noise=1)
    model = sw.BoostRegressor(n_estimators=30, max_depth=3, updatable=True, **settings).fit(X, y)
    rows, before = (X[:1000], y[:1000] + 0.2), model.predict(X)
    sampled = copy.copy(model).update(add=rows)
    monkeypatch.setattr(updating, "_MIN_SAMPLE_ROWS", len(X))
    change = model.update(add=rows).predict(X) - before
    assert is_in_place(sampled)
    assert change.mean() == pytest.approx((rows[1] - before[:1000]).sum() / 21_000, rel=0.15)
    assert rmse(sampled.predict(X) - before, change) < 0.25 * rmse(change, 0)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (sw.BoostRegressor(effort="fast"), (TABLE, Y)),
        (sw.BoostRegressor(**PLAIN, extrapolate="size", intervals=True), (TYPED, Y, 1 + Y * Y)),
        (sw.BoostRegressor(**PLAIN, loss="poisson", offset="size"), (TABLE, np.exp(Y).round())),
        (sw.BoostClassifier(**PLAIN, class_weight="balanced", vector_leaves=True), (TABLE, GRADES)),
        (
            sw.BoostClassifier(**PLAIN),
            (sparse.csr_array(NUMBERS.clip(0)), NUMBERS[:, :2] > Y[0] / 9),
        ),
        (sw.BoostSurvival(**PLAIN, loss="aft"), (TABLE, TIMES)),
    ],
    ids=["default", "intervals", "offset", "classes", "sparse", "aft"],
)
def test_an_update_moves_toward_the_added_rows_and_can_be_undone(model, rows, tmp_path):
    first, last = (tuple(values[part] for values in rows) for part in (slice(N), slice(1180, None)))
    before = copy.deepcopy(model.set_params(updatable=True).fit(*first))
    assert is_in_place(model.update(add=last))
    assert [*model.evaluate(*last).values()] < [*before.evaluate(*last).values()]
    model.save(tmp_path / "model.slope")
    why = sw.load(tmp_path / "model.slope").explain(last[0])
    np.testing.assert_allclose(why.values.sum(axis=1) + why.base, model.predict_margin(last[0]))
    assert (model.model_.calibration is None) == (before.model_.calibration is None)
    undone = model.update(remove=last).predict_margin(last[0])
    np.testing.assert_array_equal(undone, before.predict_margin(last[0]))
    assert is_in_place(before.update(add=last))  # a deep copy has the rows too


@pytest.mark.parametrize("change", ["new pattern", "wrong labels", "lost region", "many rows"])
def test_a_change_that_needs_other_splits_gives_a_refit(change):
    X, y = smooth(6000, noise=0.3)
    is_changed = np.arange(6000) >= (5000 if change == "many rows" else 5900)
    if change in ("new pattern", "lost region"):
        X[is_changed, 3], y[is_changed] = X[is_changed, 3] + 3, y[is_changed] + 3
    elif change == "wrong labels":
        y[is_changed] *= -3
    rows, others = (X[is_changed], y[is_changed]), (X[~is_changed], y[~is_changed])
    model = sw.BoostRegressor(n_estimators=30, max_depth=3, learning_rate=0.3, updatable=True)
    if change in ("new pattern", "many rows"):
        updated, final = model.fit(*others).update(add=rows).predict(X), (X, y)
    else:
        updated, final = model.fit(X, y).update(remove=rows).predict(X), others
    np.testing.assert_array_equal(updated, model.fit(*final).predict(X))


def test_later_dates_give_the_default_fit_a_refit():
    model = sw.BoostRegressor(effort="fast", updatable=True).fit(TABLE[:N], Y[:N])
    later = TABLE[N:].assign(date=TABLE["date"].max() + pd.Timedelta(days=1))
    assert not is_in_place(model.update(add=(later, model.predict(later))))


def test_rows_are_found_whatever_their_types_and_the_order_of_their_columns():
    table = TYPED.copy()
    model = sw.BoostRegressor(**PLAIN, updatable="exact").fit(table, Y)
    table.loc[:, "size"] = 0.0  # the model has its own copy
    retyped = TYPED.astype({"count": float, "date": "M8[ns]", "colour": "category", "flag": int})
    gap = TYPED[:1].assign(colour=np.nan, size=None, count=1.5, date=pd.NaT, shop="new")
    model.update(add=(gap, [1]), remove=(pl.from_pandas(retyped[:9]).reverse(), Y[8::-1]))
    model.update(add=(retyped[:9].iloc[:, ::-1], Y[:9]), remove=(gap, [1]))
    order = np.roll(np.arange(1200), -9)
    refit = sw.BoostRegressor(**PLAIN).fit(TYPED.iloc[order], Y[order])
    np.testing.assert_array_equal(model.predict(TYPED), refit.predict(TYPED))


def test_equal_rows_are_removed_one_at_a_time():
    X, y = np.zeros((4, 1)), np.array([1.0, 1, 1, 5])
    model = sw.BoostRegressor(n_estimators=1, updatable=True).fit(X, y, [1, 2, 3, 4])
    assert model.update(remove=(X[:1], [1], [3])).predict(X[:1]) == pytest.approx(23 / 7)
    assert model.update(remove=(X[:1], [1])).predict(X[:1]) == pytest.approx(22 / 6)
    with pytest.raises(sw.DataError, match="row 1 is not among the training rows"):
        model.update(remove=(X[:2], [1, 1]))
    with pytest.raises(sw.DataError, match="sample_weight is needed"):
        model.update(add=(X, y))


@pytest.mark.parametrize("mode", [True, "exact"])
def test_a_failed_or_empty_update_changes_nothing(mode, monkeypatch):
    model = sw.BoostClassifier(**PLAIN, updatable=mode).fit(TYPED, GRADES)
    before, good = dict(vars(model)), (TYPED[:3], GRADES[:3])
    for change, text in [
        ({"remove": (TYPED[:3].assign(key=TYPED["key"] + [0, 1, *[0] * 1198]), good[1])}, "row 1 "),
        ({"remove": (TYPED[:1], ["high" if GRADES[0] == "low" else "low"])}, "in remove, row 0 "),
        ({"remove": (TYPED, GRADES)}, "X is empty"),
        ({"add": (TYPED[:1], ["unknown"])}, "in add, y holds the class 'unknown'"),
        ({"add": (TYPED[:3].assign(size="big"), good[1])}, "in add, column 'size' held numbers"),
        ({"add": (TYPED[:3].assign(written=TYPED["date"]), good[1])}, "column 'written' was given"),
        ({"add": (TABLE[:3], good[1])}, "in add, X lacks 5"),
        ({"add": (*good, [1, -1, 1])}, "in add, sample_weight must be zero or more, but row 1"),
        ({"add": (sparse.eye(3, 10), good[1])}, "sparse"),
        ({"add": TYPED}, "add must be a tuple"),
    ]:
        with pytest.raises(ValueError, match=text):
            model.update(**{"remove": good} | change)
    model.update().update(add=(TYPED[:0], []), remove=(TYPED[:0], []))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("slopewood.backends.cpu.backend.CpuBackend.add_tree", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.update(add=good, remove=good)
    assert all(value is before[name] for name, value in vars(model).items())
    assert len(model._last_fit.rows.arguments().y) == len(TYPED)


def test_rows_are_never_saved_and_a_model_without_them_is_refused(tmp_path):
    plain = sw.BoostRegressor(**PLAIN).fit(TABLE, Y)
    model = sw.BoostRegressor(**PLAIN, updatable=True).fit(TABLE, Y)
    np.testing.assert_array_equal(model.predict(TABLE), plain.predict(TABLE))
    assert len(pickle.dumps(model)) < len(pickle.dumps(plain)) + 100
    assert len(saved_bytes(model, tmp_path)) < len(saved_bytes(plain, tmp_path)) + 100
    model.save(tmp_path / "model.slope")
    loaded = sw.load(tmp_path / "model.slope"), pickle.loads(pickle.dumps(model))
    skopped = skops.io.loads(skops.io.dumps(model), [type(model)])
    for other in plain, model.slice(0, 2), skopped, *loaded:
        with pytest.raises(sw.ParameterError, match="only a fit with updatable keeps"):
            other.update(add=(TABLE[:1], Y[:1]))


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"booster": "dart"}, {}),
        ({"loss": "absolute"}, {}),
        ({"monotone_constraints": {"size": 1}}, {}),
        ({"warm_start": True}, {}),
        ({"device": "cuda"}, {}),
        ({}, {"start_margin": 0}),
        ({"early_stopping_rounds": 1}, {"group": TABLE["shop"]}),
    ],
)
def test_what_cannot_be_updated_is_refused_by_name(settings, arguments):
    with pytest.raises(sw.ParameterError, match=rf"updatable.*{[*settings, *arguments][-1]}"):
        sw.BoostRegressor(**PLAIN, **settings, updatable=True).fit(TABLE, Y, **arguments)


def test_cross_validation_may_stop_on_the_mean_of_updatable_models():
    model = sw.BoostRegressor(**PLAIN, updatable=True)
    result = sw.cross_validate(model, TABLE, Y, 2, stop_on_mean=True, refit=True)
    assert is_in_place(result.model.update(add=(TABLE[:1], Y[:1])))
