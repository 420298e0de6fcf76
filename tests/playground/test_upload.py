import io

import numpy as np
import polars as pl
import pytest
from playground.oracle import as_csv, customers, flowers, selected

from slopewood.playground.settings import InputError

ROWS = flowers()
CLEAN = as_csv(ROWS)


def with_cell(text, column=0):
    """The table with one cell of row 4 replaced."""
    rows = flowers()
    rows[3][column] = text
    return as_csv(rows)


def test_columns_are_scaled_to_the_square_and_classes_are_sorted():
    selection = selected(CLEAN)
    raw = np.array([row[:2] for row in ROWS[1:]], dtype=float)

    assert selection.names == ["length", "width", "kind"]
    assert selection.y.tolist() == [row[2] == "rose" for row in ROWS[1:]]
    for column, scaled in zip(raw.T, selection.X.T, strict=True):
        np.testing.assert_allclose(scaled, np.interp(column, [min(column), max(column)], [-1, 1]))


def test_a_third_of_the_rows_validate_and_never_train():
    (X, _), (X_valid, _) = selected(CLEAN).split(seed=42)

    assert (len(X), len(X_valid)) == (60, 30)
    assert len(np.unique(np.vstack([X, X_valid]), axis=0)) == 90


SAVED_FORMS = {
    "byte order mark": b"\xef\xbb\xbf" + CLEAN,
    "Windows lines": CLEAN.replace(b"\n", b"\r\n"),
    "old Mac lines": CLEAN.replace(b"\n", b"\r"),
    "tabs": as_csv(ROWS, "\t"),
    "spaces after commas": as_csv(ROWS, ", "),
    "decimal commas": as_csv(ROWS, ";").replace(b".", b","),
    "quoted": as_csv([[f'"{cell}"' for cell in row] for row in ROWS]),
    "title": b"Flowers,,\n\n" + CLEAN,
    "comment": b"# Measured in May, June, July\n" + CLEAN,
    "title of three cells": b"Survey;Class 7b;May\n" + as_csv(ROWS, ";").replace(b".", b","),
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "blank rows": CLEAN.replace(b"\n", b"\n,,\n\n"),
    "trailing commas": CLEAN.replace(b"\n", b",\n"),
    "index column": as_csv([[str(i - 1) if i else "", *row] for i, row in enumerate(ROWS)]),
    "class first": as_csv([[row[2], *row[:2]] for row in ROWS]),
    "typographic minus": CLEAN.replace(b"-", "−".encode()),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form):
    clean, saved = selected(CLEAN), selected(SAVED_FORMS[form])

    assert (saved.names, saved.classes) == (clean.names, clean.classes)
    np.testing.assert_array_equal(saved.X, clean.X)
    np.testing.assert_array_equal(saved.y, clean.y)


@pytest.mark.parametrize(("text", "column"), [("", 0), ("NA", 1), ("#N/A", 2)])
def test_incomplete_rows_are_left_out_and_counted(text, column):
    selection = selected(with_cell(text, column))

    assert len(selection.y) == 89
    assert [text for text, _ in selection.notes] == ["Left out 1 of 90 rows for missing values."]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_the_two_informative_columns_are_chosen_and_a_long_table_is_sampled(suffix):
    table = pl.DataFrame(customers(3500))
    getattr(table, f"write_{suffix.replace('xlsx', 'excel')}")(file := io.BytesIO())

    selection = selected(file.getvalue(), name=f"Customers.{suffix.upper()}")

    assert selection.names == ["tenure", "charges", "churn"]
    assert selection.notes[0].text == "The map uses a random 3,000 of 3,500 rows."
    assert selection.y.mean() == pytest.approx((table["churn"] == "Yes").mean(), abs=0.02)


def test_columns_that_matter_only_together_beat_noise_and_every_kind_of_identifier():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 6)).round(2)
    X = X[np.argsort(X[:, 2] * X[:, 4])]
    table = pl.DataFrame(X, schema=[*"abcdef"]).with_columns(
        shuffled=np.r_[rng.permutation(150), 150 + rng.permutation(150)],
        household_id=np.arange(300) // 2,
        side=X[:, 2] * X[:, 4] > 0,
    )
    assert selected(table.write_csv().encode()).names == ["c", "e", "side"]


def test_a_column_whose_outliers_would_flatten_the_map_is_passed_over():
    columns = customers(400)
    columns["debt"] = np.where(columns["churn"] == "Yes", 9.5, 0.5) + columns["distance"] / 100
    columns["debt"][:3] = 50_000
    content = pl.DataFrame(columns).write_csv().encode()
    assert selected(content).names == ["tenure", "charges", "churn"]


def test_a_column_that_is_not_chosen_cannot_stop_a_file():
    extra = [
        ["note", "day", "note"],
        *([str(i) if i else "1,2", "01/02/03", "x"] for i in range(90)),
    ]
    rows = [[*more, *row] for more, row in zip(extra, ROWS, strict=True)]
    assert selected(as_csv(rows, ";")).names == ["length", "width", "kind"]


UNUSABLE = {
    "needs three columns.*only “length” and “width”": as_csv([row[:2] for row in ROWS]),
    "two columns of numbers. This table has only “width”": as_csv(
        [r[::-1][:2] + r[2:] for r in ROWS]
    ),
    "^The file is not UTF-8": b"\x89PNG\r\n\x81",
    "^Row 1 holds data": as_csv(ROWS[1:]),
    "^Row 4 has 4 cells, but the header has 3": with_cell("1,5"),
    "^Row 4, column 'length': 'tall' is not a number": with_cell("tall"),
    "^Row 4, column “length”: the number is infinite": with_cell("1e999"),
    "^Row 92 looks like totals": CLEAN + b"Total,,",
    "exactly two values; it holds 3: “Rose”, “daisy”, “rose”": with_cell("Rose", 2),
    "exactly two values; it holds 1": as_csv(flowers(classes=["rose"] * 2)),
    "“length” holds only one value": as_csv([ROWS[0], *(["3", *row[1:]] for row in ROWS[1:])]),
    "12 complete rows are needed; “length”, “width”, “kind” have 8": as_csv(ROWS[:9]),
    "has column names, but no rows": as_csv(ROWS[:1]),
    "limit of 200 columns": as_csv([["a"] * 201, ["1"] * 201]),
    "limit of 2 MB": CLEAN * 2000,
    "^Row 4 has a quote that is not closed": with_cell('"' + "x" * 200_000),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_an_unusable_file_gets_a_message_that_names_the_cause_and_no_flag(message):
    with pytest.raises(InputError, match=message) as caught:
        selected(UNUSABLE[message])
    assert "--" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.xls"])
def test_a_damaged_file_is_refused_without_the_servers_path(name):
    with pytest.raises(InputError, match=r"(?i)workbook|parquet") as caught:
        selected(CLEAN, name=name)
    assert "table." not in str(caught.value)


def test_one_column_cannot_play_two_roles():
    with pytest.raises(InputError, match="three different columns"):
        selected(CLEAN, (0, 0, 2))
