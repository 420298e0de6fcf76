import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import slopewood as sw

ROWS = np.arange(1000)
TRAIN = pd.DataFrame(
    {
        "size": np.linspace(0.1, 7.3, 1000),
        "town": np.array(["Ayr", "Bath", "Cork"])[ROWS % 3],
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(ROWS, unit="D"),
        "gappy": np.where(ROWS % 20 == 0, np.nan, 1.0 * ROWS),
        "id": np.where(ROWS < 300, ROWS, ROWS % 2).astype(str),
        "serial": 2**60 + ROWS,
        "empty": np.nan,
    }
)
# A model forgets the categories of a column that it does not use.
TARGET = ROWS + 1000 * (ROWS % 3) + 1000 * (ROWS % 2)


@pytest.fixture
def model():
    return sw.BoostRegressor(n_estimators=2).fit(TRAIN, TARGET)


def kinds(report):
    return {(found.column, found.kind): found for found in report.findings}


def test_the_training_rows_have_no_findings_in_any_form(model):
    for table in TRAIN, TRAIN[::7], TRAIN[:0], pl.from_pandas(TRAIN), TRAIN.astype({"size": "f4"}):
        report = model.check(table)
        assert report.ok
        assert not report.flagged.any()


def test_each_difference_is_found_under_its_column(model, tmp_path):
    new = TRAIN[:100].assign(id="0", empty=None)
    new.loc[[3, 4], "size"] = 9.5, 8.0
    new.loc[5, "size"] = -np.inf
    new.loc[[6, 7, 8, 9], "town"] = "Derby", "Ely", "Ely", None
    new.loc[10, "day"] = pd.Timestamp("2031-05-06 07:00")
    new.loc[11, "serial"] = 2**60 + 1000
    new.loc[12, "empty"] = "at last"
    model.save(tmp_path / "model")
    report = sw.load(tmp_path / "model").check(new)
    found = {
        key: (finding.first_rows, finding.examples, finding.limit)
        for key, finding in kinds(report).items()
    }
    assert found == {
        ("size", "above range"): ([3, 4], [9.5, 8.0], 7.3),
        ("size", "below range"): ([5], ["-inf"], 0.1),
        ("town", "new categories"): ([6, 7, 8], ["Ely", "Derby"], None),
        ("town", "new missing"): ([9], [], None),
        ("day", "above range"): ([10], ["2031-05-06 07:00:00"], "2022-09-26"),
        ("serial", "above range"): ([11], [2**60 + 1000], 2**60 + 999),
        ("empty", "new values"): ([12], [], None),
    }
    assert np.flatnonzero(report.flagged).tolist() == list(range(3, 13))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["n_flagged"] == 10
    assert "town    3 rows  new categories: 'Ely', 'Derby'" in str(report)


def test_what_training_had_too_is_only_found_when_it_surges(model):
    assert model.check(TRAIN.assign(id=TRAIN["id"].mask(ROWS < 400, "new"))).ok
    report = model.check(TRAIN.assign(id="new", gappy=TRAIN["gappy"].mask(ROWS < 400)))
    assert set(kinds(report)) == {("id", "more rare categories"), ("gappy", "more missing")}


def test_a_sparse_table_has_the_findings_of_its_dense_copy():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(2, 60, 30)) * (rng.random((2, 60, 30)) < 0.2)
    old[:, 0] += 10
    new[3, 4] = np.nan
    reports = [
        sw.BoostRegressor(n_estimators=1).fit(form(old), old[:, 1]).check(form(new)).to_dict()
        for form in (np.asarray, sparse.csr_array)
    ]
    assert reports[0] == reports[1]
    n_outside = (new < old.min(axis=0)).sum() + (new > old.max(axis=0)).sum() + 1
    assert sum(found["n_rows"] for found in reports[0]["findings"]) == n_outside


def test_a_model_without_a_profile_says_what_it_cannot_check(model):
    model.model_ = replace(model.model_, schema=replace(model.model_.schema, profile=None))
    report = model.check(TRAIN[500:].assign(size=99.0, town="Derby"))
    assert report.columns == ["town"]
    assert "Only categories were checked" in str(report)


def test_predict_warns_once_of_an_unseen_category_at_the_callers_line(model):
    new = TRAIN.assign(town="Derby")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # Collecting another test's garbage may give these at any moment.
        warnings.simplefilter("ignore", ResourceWarning)
        model.predict(TRAIN.astype({"town": pd.CategoricalDtype(["Ayr", "Bath", "Cork", "Ely"])}))
        assert not caught
        np.testing.assert_array_equal(model.predict(new), model.predict(new))
    (warning,) = caught
    assert "column 'town' has 'Derby'." in str(warning.message)
    assert warning.filename == __file__
    with pytest.warns(UserWarning, match="Derby"):
        model.fit(TRAIN, TARGET).predict(new)


@pytest.mark.filterwarnings("error::UserWarning")
def test_predict_warns_of_a_surge_of_new_categories_among_rare_ones(model):
    model.predict(TRAIN.assign(id=TRAIN["id"].mask(ROWS < 400, "new")))
    model.predict_one(TRAIN.iloc[0].to_dict() | {"id": "new"})
    with pytest.warns(UserWarning, match="column 'id' has 'new'"):
        model.predict(TRAIN.assign(id="new"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_column_whose_categories_are_not_listed_is_never_reported():
    X = TRAIN[["size"]].assign(id=ROWS.astype(str))
    model = sw.BoostRegressor(n_estimators=2).fit(X, ROWS)
    assert model.model_.schema.column(1).categories == ()
    for new in X.assign(id="new"), X.assign(id=None):
        model.predict(new)
        assert model.check(new).ok


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["size", "town", "day", "gappy"])
def test_predict_warns_of_a_column_that_has_become_empty(model, name):
    emptied = TRAIN.assign(**{name: None})
    model.predict(emptied[:1])
    model.predict(TRAIN.assign(**{name: TRAIN[name].mask(ROWS < 500)}))
    for table in emptied, emptied[:20]:
        with pytest.warns(UserWarning, match=f"had values in training: '{name}'. "):
            model.predict(table)


def test_an_array_with_an_empty_column_is_warned_of():
    X = np.random.default_rng(0).random((50, 3))
    model = sw.BoostRegressor(n_estimators=2).fit(X, X[:, 1])
    with pytest.warns(UserWarning, match="had values in training: 'x1'"):
        model.predict(X * [1, np.nan, 1])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, sparse.csr_array, lambda X: X[:1]])
def test_a_table_without_names_is_warned_of_if_training_had_them(form):
    X = np.random.default_rng(0).random((50, 2))
    named = sw.BoostRegressor(n_estimators=2).fit(pd.DataFrame(X, columns=["a", "b"]), X[:, 0])
    y = X[: np.shape(form(X))[0], 0]
    for method in named.predict, named.explain, named.apply, lambda X: named.evaluate(X, y):
        with pytest.warns(UserWarning, match="no column names.*'a', 'b'") as caught:
            method(form(X))
        assert caught[-1].filename == __file__
    for unnamed in X, pd.DataFrame(X):
        sw.BoostRegressor(n_estimators=2).fit(unnamed, X[:, 0]).predict(form(X))


@pytest.mark.parametrize("method", ["explain", "slopes", "check", "apply"])
def test_an_unfitted_model_says_so(method):
    with pytest.raises(NotFittedError, match="not fitted"):
        getattr(sw.BoostRegressor(), method)(TRAIN)
