import numpy as np
import pytest
from playground.oracle import as_csv, flowers

from slopewood.playground.controls import InputError
from slopewood.playground.table import read_table

ROWS = flowers()
CLEAN = as_csv(ROWS)


def select(content):
    table = read_table(content)
    return table.select(*table.first_choice())


def with_cell(text, column=0):
    """The table with one cell of line 4 replaced."""
    rows = flowers()
    rows[3][column] = text
    return as_csv(rows)


def test_columns_are_scaled_to_the_square_and_classes_are_sorted():
    selection = select(CLEAN)
    raw = np.array([row[:2] for row in ROWS[1:]], dtype=float)

    assert selection.names == ["length", "width", "kind"]
    assert selection.y.tolist() == [row[2] == "rose" for row in ROWS[1:]]
    for column, scaled in zip(raw.T, selection.X.T, strict=True):
        np.testing.assert_allclose(scaled, np.interp(column, [min(column), max(column)], [-1, 1]))


def test_a_third_of_the_rows_validate_and_never_train():
    (X, _), (X_valid, _) = select(CLEAN).split(seed=42)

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
    "blank rows": CLEAN.replace(b"\n", b"\n,,\n\n"),
    "trailing commas": CLEAN.replace(b"\n", b",\n"),
    "index column": as_csv([[str(i - 1) if i else "", *row] for i, row in enumerate(ROWS)]),
    "class first": as_csv([[row[2], *row[:2]] for row in ROWS]),
    "typographic minus": CLEAN.replace(b"-", "−".encode()),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form):
    clean, saved = select(CLEAN), select(SAVED_FORMS[form])

    assert (saved.names, saved.classes) == (clean.names, clean.classes)
    np.testing.assert_array_equal(saved.X, clean.X)
    np.testing.assert_array_equal(saved.y, clean.y)


@pytest.mark.parametrize(("text", "column"), [("", 0), ("NA", 1), ("#N/A", 2)])
def test_incomplete_rows_are_left_out_and_counted(text, column):
    selection = select(with_cell(text, column))

    assert len(selection.y) == 89
    assert selection.notes == ["Left out 1 of 90 rows for missing values."]


def test_points_that_could_mark_thousands_are_read_as_decimals_with_a_note():
    rows = [[f"{i + 1}.{i:03}", *row[1:]] for i, row in enumerate(ROWS[1:])]

    selection = select(as_csv([ROWS[0], *rows], ";"))

    assert selection.ranges[0] == [1.0, 90.089]
    assert "“length”, the point in “1.000” is read as a decimal mark" in selection.notes[0]


UNUSABLE = {
    "needs at least three columns": as_csv([row[:2] for row in ROWS]),
    "not UTF-8": CLEAN.decode().encode("utf-16"),
    "Line 1 holds numbers": as_csv(ROWS[1:]),
    "Line 4 has 4 cells, but the header on line 1 has 3": with_cell("1,5"),
    "Line 4, column “length”: “tall” is not a plain number": with_cell("tall"),
    "“1e999” is not a plain number": with_cell("1e999"),
    "“1,234” has a “,” that could mark decimals or thousands": with_cell('"1,234"'),
    "“1.234” has a “.” that could": as_csv(ROWS, ";").replace(b".", b",") + b"1.234;1;rose",
    "exactly two values; it holds 3: “Rose”, “daisy”, “rose”": with_cell("Rose", 2),
    "exactly two values; it holds 1": as_csv(flowers(classes=["rose"] * 2)),
    "“length” holds only one value": as_csv([ROWS[0], *(["3", *row[1:]] for row in ROWS[1:])]),
    "12 complete rows are needed; “length”, “width”, “kind” have 0": as_csv(ROWS[:1]),
    "limit of 3,000 rows": as_csv(flowers(n_rows=3001)),
    "limit of 200 columns": as_csv([["a"] * 201]),
    "limit of 2 MB": CLEAN * 2000,
    "Line 4 (cannot be read as CSV|has 1 cells)": with_cell('"' + "x" * 200_000),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_an_unusable_file_gets_a_message_that_names_the_cause(message):
    with pytest.raises(InputError, match=message):
        select(UNUSABLE[message])


def test_one_column_cannot_play_two_roles():
    with pytest.raises(InputError, match="three different columns"):
        read_table(CLEAN).select(0, 0, 2)
