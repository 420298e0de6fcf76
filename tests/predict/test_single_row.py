"""A single record or row gives the bits that it gives in a table."""

import contextlib
import copy
import datetime as dt
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from exchange_samples import FRAME, MODELS, NEW, Y, fitted
from samples import smooth, with_gaps

import slopewood as sw
from slopewood.predict.predictor import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
RECORD = FRAME.dropna(subset=FRAME.columns[:-1]).to_dict("records")[0]


@pytest.mark.parametrize("name", [*MODELS, "derived"])
def test_records_of_every_kind_of_model(name):
    model, records = fitted(name), NEW.to_dict("records")
    np.testing.assert_array_equal([*map(model.predict_one, records)], model.predict(NEW))
    assert hasattr(model, "predict_proba_one") == hasattr(model, "predict_proba")
    if hasattr(model, "predict_proba"):
        found = [*map(model.predict_proba_one, records)]
        np.testing.assert_array_equal(found, model.predict_proba(NEW))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("a", [None, pd.NA, True, 1, np.int8(1), np.float32(0.1), Decimal("0.3"), np.inf, 2**70]),
        ("text", [None, np.nan, pd.NA, np.str_("plain"), "never seen"]),
        ("grade", [None, np.nan, 10.0, np.int16(20), 11]),
        ("serial", [None, 2**60 + 1, np.int64(2**60 + 999), 5.0, -(2**63) + 1]),
        ("when", [None, pd.NaT, dt.date(1980, 2, 29), dt.datetime(1960, 1, 2, 3, 4, 5, 6)]),
        ("when", [np.datetime64("1975-03"), pd.Timestamp("1965-01-01 00:00:00.000000007")]),
        ("when", [pd.Timestamp(np.datetime64(day, "s")) for day in ("1500-03-01", "9999-12-31")]),
        ("zoned", [pd.Timestamp("2001-02-03 04:05:06.7", tz="Asia/Tokyo")]),
        ("zoned", [dt.datetime(1980, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3)))]),
        ("wait", [dt.timedelta(seconds=-3.5), np.timedelta64(7, "m"), pd.Timedelta(9, "ns")]),
        ("empty", [None, "anything", 3]),
    ],
)
def test_each_type_of_value_is_read_as_in_a_table(name, cells):
    model = fitted("line")
    for cell in cells:
        table = pd.DataFrame([RECORD]).assign(**{name: pd.Series([cell], dtype=object)})
        assert model.predict_one(RECORD | {name: cell, "spare": []}) == model.predict(table)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": "1.5"}, "column 'a' held numbers in training, but holds text"),
        ({"a": [1.0]}, "column 'a' holds"),
        ({"text": ["plain"]}, "column 'text' holds"),
        ({"text": 3}, "column 'text' held categories"),
        ({"when": "2020-01-01"}, "column 'when' held dates"),
        ({"when": dt.datetime(2020, 1, 1, tzinfo=dt.UTC)}, "column 'when' held dates"),
        ({"when": pd.Timestamp("2020-01-01", tz="UTC")}, "column 'when' held dates"),
        ({"zoned": pd.Timestamp("2020-01-01")}, "column 'zoned' held dates with a time zone"),
        ({"count": None}, "the offset column 'count' must be finite"),
    ],
)
def test_a_bad_value_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fitted("offset").predict_one(RECORD | change)


def outcome(model, table):
    """What `predict` gives or raises, and its warnings, on a copy that has given none yet."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = copy.deepcopy(model).predict(table).tolist()
        except ValueError as error:
            result = repr(error)
    return result, [str(warning.message) for warning in caught if warning.category is UserWarning]


def changed(frame):
    """A frame in many types and with many faults."""
    n_rows = len(frame)
    yield from (frame, frame[frame.columns[::-1]], frame.assign(spare=1), frame.drop(columns="a"))
    yield from (frame.convert_dtypes(), frame.convert_dtypes(dtype_backend="pyarrow"))
    yield from (frame.astype(object), frame.astype({"text": "category", "when": "category"}))
    yield frame.assign(when=frame["when"].astype("M8[ns]") + pd.Timedelta(7, "ns"))
    yield frame.assign(when=np.datetime64("12000-01-01", "ms"))
    yield frame.assign(a=pd.array([None] * n_rows, pd.ArrowDtype(pa.list_(pa.int8()))))
    yield frame.assign(empty=pd.array([1, "b"] * n_rows, object)[:n_rows])
    for name in "a", "text", "when", "zoned":
        yield from (frame.assign(**{name: cell}) for cell in (None, "new", 3, Decimal("0.1")))


@pytest.mark.parametrize("n_rows", [1, 6])
def test_a_small_frame_gives_the_answers_errors_and_warnings_of_a_table(n_rows, monkeypatch):
    model = sw.BoostRegressor(n_estimators=9, linear_leaves=True).fit(
        FRAME.drop(columns="serial"), Y
    )
    tables = [*changed(FRAME.drop(columns="serial").dropna(subset="when")[:n_rows])]
    for table in [*tables]:
        with contextlib.suppress(TypeError, ValueError):
            tables.append(pl.from_pandas(table))
    found = [outcome(model, table) for table in tables]

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "add_to", None)  # the usual frames never become tables
        model.predict(tables[0]), model.predict(pl.from_pandas(tables[0]))
    monkeypatch.setattr("slopewood.fitted._MAX_RECORDS", 0)
    assert found == [outcome(model, table) for table in tables]


def test_an_absent_key_and_a_list_are_refused():
    with pytest.raises(sw.DataError, match="lacks 1 of the training columns: 'b'"):
        fitted("constant").predict_one({k: v for k, v in RECORD.items() if k != "b"})
    with pytest.raises(sw.ColumnTypeError, match="must be a dict"):
        fitted("constant").predict_one([1.0])


def test_a_model_without_names_takes_x0_and_so_on_and_never_guesses():
    X, y = smooth()
    model = sw.BoostRegressor(n_estimators=3).fit(X, y, start_margin=1.0)
    record = {f"x{j}": X[0, j] for j in (3, 2, 1, 0)}
    assert model.predict_one(record, 2.0) == model.predict(X[:2], 2.0)[0]
    with pytest.raises(sw.DataError, match="start_margin is needed"):
        model.predict(X[:1])
    with pytest.raises(sw.DataError, match=r"lacks 4 .* 'x0'"):
        model.predict_one(dict.fromkeys("abcd", 1.0), 2.0)


def test_an_unseen_category_is_warned_of_once(recwarn):
    # Collecting another test's garbage may give these at any moment.
    warnings.simplefilter("ignore", ResourceWarning)
    model = sw.BoostRegressor(n_estimators=2).fit(FRAME[["text"]], Y)
    assert model.predict_one({"text": "new"}) == model.predict_one({"text": "newer"})
    assert ["'new'" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_of_any_layout_from_many_threads(dtype):
    X, y = smooth(400, noise=0.5)
    X = np.asfortranarray(with_gaps(X), dtype)
    model = sw.BoostRegressor(n_estimators=150, max_depth=3).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda i: model.predict(X[i : i + 1])[0], range(len(X))))
    np.testing.assert_array_equal(alone, model.predict(X))


def test_a_refit_is_noticed_and_the_old_model_freed():
    X, y = smooth()
    model = sw.BoostRegressor(n_estimators=3).fit(X, y)
    before, old = model.predict(X[:1]), weakref.ref(model.model_.ensemble)
    np.testing.assert_allclose(model.fit(X, -y).predict(X[:1]), -before)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("n_rounds", [1, 2])
@pytest.mark.parametrize("constraints", [{0: 1}, {0: 1, 1: 1}])
def test_monotone_linear_leaves_give_the_same_bits(constraints, n_rounds):
    X, y = smooth(500, noise=0.5)
    model = sw.BoostRegressor(
        n_estimators=n_rounds, linear_leaves=True, monotone_constraints=constraints
    ).fit(X, y)
    np.testing.assert_array_equal([model.predict(row[None])[0] for row in X], model.predict(X))
