"""Strings are read as dates if, and only if, there is one way to read them all."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import DATE_SPELLINGS, moments

import slopewood as sw
from slopewood.data.table import Table, open_source
from slopewood.model.schema import ColumnKind


def learn(cells, **options):
    return Table.learn(open_source(pd.DataFrame({"when": cells})), None, **options)


@pytest.mark.parametrize("spelling", DATE_SPELLINGS)
def test_each_spelling_is_read_as_strptime_reads_it(spelling):
    texts = [moment.strftime(spelling) for moment in moments(300, "%z" in spelling)]
    table = learn([*texts, None, "", "NA"])
    expected = learn([*(dt.datetime.strptime(text, spelling) for text in texts), None, None, None])
    found, wanted = table.schema.column(0), expected.schema.column(0)
    assert (found.kind, found.origin) == (wanted.kind, wanted.origin)
    np.testing.assert_array_equal(table.column(0), expected.column(0))


@pytest.mark.parametrize(
    "texts",
    [
        ["01/02/2024", "03/04/2024"],  # either order
        ["13/01/2024", "01/13/2024"],  # both orders
        ["2023-02-29", "2023-02-28"],
        ["2024-01-31", "soon"],
        ["20240131", "20240201"],
        ["2011-12", "2012-13"],
        ["31 Jan 55", "31 Jan 24"],
        ["2024-01-31T10:00Z", "2024-01-31T11:00"],
        ["", "NA"],
        pd.Categorical(["2024-01-31", "2024-02-01"]),
    ],
)
def test_what_is_not_surely_dates_stays_categories(texts):
    assert learn(texts).schema.column(0).kind is ColumnKind.CATEGORIES


def test_damaged_dates_are_read_as_pandas_reads_them_or_not_at_all():
    rng, n_read = np.random.default_rng(0), 0
    for moment in moments(600, False):
        text = list(moment.isoformat(timespec="seconds"))
        text[rng.integers(len(text))] = rng.choice([*"0123456789-: x", ""])
        table = learn(["".join(text)])
        if (column := table.schema.column(0)).kind is ColumnKind.DATES:
            n_read += 1
            expected = pd.Timestamp("".join(text).replace("- ", "-")).to_pydatetime() - dt.datetime(
                1970, 1, 1
            )
            assert table.column(0)[0] + column.origin == expected.total_seconds()
    assert n_read > 100


DAYS = pd.Series(pd.date_range("2023-01-01", periods=200)).sample(frac=1, random_state=0)
Y = (DAYS.dt.day_of_week > 4).to_numpy() * 3 + DAYS.dt.day_of_year.to_numpy() / 50
WRITTEN = pd.DataFrame({"when": DAYS.dt.strftime("%d/%m/%Y").to_numpy()})


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_model_of_strings_is_the_model_of_their_dates(frame, tmp_path):
    dates = pd.DataFrame({"when": DAYS.to_numpy()})
    expected = sw.BoostRegressor(effort="fast").fit(dates, Y).predict(dates)
    sw.BoostRegressor(effort="fast").fit(frame(WRITTEN), Y).save(tmp_path / "m.slope")
    model = sw.load(tmp_path / "m.slope")
    assert model.summary().facts["Read as dates"] == "when"
    for table in WRITTEN, dates, dates.astype(str):
        np.testing.assert_array_equal(model.predict(frame(table)), expected)
        assert [*map(model.predict_one, table[:20].to_dict("records"))] == expected[:20].tolist()


@pytest.mark.parametrize(
    ("spelling", "cell", "problem"),
    [
        ("%d/%m/%Y", "01/13/2024", "is not a date in the order dmy"),
        ("%Y-%m-%d", "01/02/2024", "is not a date with the year first"),
        ("%Y-%m-%d", "soon", "is not a date"),
        ("%Y-%m-%d", "2024-01-02 10:00+01:00", "has a time zone"),
    ],
)
def test_a_later_string_that_is_no_such_date_is_refused(spelling, cell, problem):
    table = pd.DataFrame({"when": DAYS.dt.strftime(spelling).to_numpy()})
    model = sw.BoostRegressor(n_estimators=2).fit(table, Y)
    table.loc[7, "when"] = cell
    with pytest.raises(sw.DataError, match=problem) as caught:
        model.predict(table)
    assert (caught.value.row, caught.value.column) == (7, "when")
    with pytest.raises(sw.DataError, match=problem):
        model.predict_one({"when": cell})


@pytest.mark.parametrize("name", ["categorical_features", "target_statistics"])
def test_a_column_that_is_named_as_categories_stays_so(name):
    model = sw.BoostRegressor(n_estimators=2, **{name: ["when"]}).fit(WRITTEN, Y)
    assert model.model_.schema.column(0).kind is ColumnKind.CATEGORIES


def test_forward_folds_read_them_too():
    folds = sw.ForwardFolds(time="when")
    found, expected = (
        [test.tolist() for _, test in folds.split(X)] for X in (WRITTEN, DAYS.to_frame("when"))
    )
    assert found == expected
