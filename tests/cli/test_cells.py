"""What single columns are taken to mean."""

import csv
import datetime as dt
import random
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter
from cli.shell import houses

from slopewood import DataError
from slopewood.cli.examples import read_training
from slopewood.cli.mistakes import Mistake
from slopewood.cli.roles import Inputs, Roles
from slopewood.cli.tables import delimited
from slopewood.cli.tables.options import Reading
from slopewood.cli.tables.reader import Reader


@pytest.fixture
def read(tmp_path):
    def read(cells, separator=",", inputs=None, **flags):
        with open(tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
            rows = [["x", "y"], *([cell, "a"] for cell in cells)]
            csv.writer(file, delimiter=separator).writerows(rows)
        found = read_training(
            tmp_path / "t.csv", Roles(["y"]), inputs or Inputs(), Reading(**flags)
        )
        return found.frame["x"].to_list()

    return read


@pytest.mark.parametrize(
    ("cells", "meaning"),
    [
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1,234", "0,345"], [1.234, 0.345]),
        (["1,234", "1,234,567", "12,34,567.5"], [1234, 1234567, 1234567.5]),
        (["1'234.5", "5-", "+2", "１２", " 3 ", "1e3"], [1234.5, -5, 2, 12, 3, 1000]),
        (["1", "-", "None", ".", "2"], [1, None, None, None, 2]),
        (["9007199254740993", "NA"], [9007199254740993, None]),
        (["01.5", "02.5"], [1.5, 2.5]),
        (["007", "7", "012"], ["007", "7", "012"]),
        (["True", "", "FALSE"], [True, None, False]),
        (["None", "Brick", "NA"], ["None", "Brick", None]),
        (["DE", "NA", "FR", ""], ["DE", "NA", "FR", None]),
        (["1st", "2nd", "Crew"], ["1st", "2nd", "Crew"]),
        (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
        (["May", "June"], ["May", "June"]),
        (['5" disk', "a,\nb"], ['5" disk', "a, b"]),
        (["03.02.2024"], [dt.datetime(2024, 2, 3)]),
        (["2024-02", "Sept 3rd, 2024"], [dt.datetime(2024, 2, 1), dt.datetime(2024, 9, 3)]),
        (
            ["2024-02-03 05:00+01:00", "2024-02-03 04:00:00 UTC"],
            [dt.datetime(2024, 2, 3, 4, tzinfo=dt.UTC)] * 2,
        ),
        (["13:05", "1:05:00 PM", "12:00 am"], [dt.timedelta(minutes=m) for m in (785, 785, 0)]),
    ],
)
def test_cells_mean_what_a_person_would_say(read, cells, meaning):
    assert read(cells) == meaning


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "12"], "row 2.*--decimal"),
        (["1.5", "2.5", "1,5"], "row 4.*decimal point"),
        (["1", "2", "3+"], "row 4.*--categories x"),
        (["unknown"] * 9 + ["1", "2"], "row 2.*nor are 8 more.*--missing unknown"),
        (["1.5%", "2%"], "--unit %"),
        ([*map(str, range(20)), "007"], "row 22.*--categories x or --numbers x"),
        (["01/02/2024", "03/04/2024"], "--dates dmy or --dates mdy"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "row 4.*order dmy"),
        (["2023-02-28", "2023-02-30"], "row 3.*not a real date"),
        (["2023-02-28", "2023-02-27", "soon"], "row 4.*--missing soon"),
        (["2023-02-28 10:00", "2023-02-28 10:00Z"], "row 3.*time zone"),
        (["3/25/55"], "either century"),
    ],
)
def test_unclear_cells_are_named(read, cells, message):
    with pytest.raises(Mistake, match=message):
        read(cells)


def test_flags_settle_what_is_unclear(read):
    with pytest.raises(Mistake, match="--decimal"):
        read(["1.234", "12"], ";")
    assert read(["1.234", "12"], ";", decimal="comma") == [1234, 12]
    assert read(["1.234", "12"], ";", decimal="point") == [1.234, 12]
    assert read(["01/02/2024"], dates="mdy") == [dt.datetime(2024, 1, 2)]
    assert read(["-999", "5"], missing=["-999"]) == [None, 5]
    assert read(["01", "02"], inputs=Inputs(numbers=["x"])) == [1, 2]
    assert read(["1", "2", "3+"], inputs=Inputs(categories=["X"])) == ["1", "2", "3+"]


def test_one_stray_word_among_many_numbers_is_found(read):
    with pytest.raises(Mistake, match="row 30003, column 'x': 'oops'"):
        read([*range(30_001), "oops", 5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n1,2,3\n", "row 3 has 3 cells"),
        ("x,y,z\n1,2,3\n\n1,2\n", "row 4 has 2 of the header's 3 cells.*--pad-rows"),
        ('x,y\n1,2\n"3,4\n5,6\n', "row 3 has a quote"),
        ("x,y,x\n1,2,3\n", "columns 1 and 3 are both named 'x'"),
        ("1,2\n3,4\n", "--header 0"),
        ("a,b\nx,c\nd,y\n", "--header 3"),
        ("x,y\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_a_broken_layout_is_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(Mistake, match=message):
        read_training(tmp_path / "t.csv", Roles(["y"]), Inputs(), Reading())


def test_blocks_end_only_between_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 37)
    rng = random.Random(0)
    rows = [["x" + "".join(rng.choices('a ,;"\né', k=6)) for _ in "abc"] for _ in range(60)]
    with open(tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list("abc"), *rows])
    found = Reader(tmp_path / "t.csv", ["a"], Reading()).read_raw()
    assert [*map(list, found.frame.rows())] == rows
    assert found.rows.to_list() == [*range(2, 62)]


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 50)
    monkeypatch.setattr(delimited, "MOST_ROW_BYTES", 2**20)
    (tmp_path / "t.csv").write_text("x,y\n1," + "2" * 2**21)
    with pytest.raises(Mistake, match="limit of 1 MiB"):
        Reader(tmp_path / "t.csv", ["y"], Reading())


def test_a_sheet_with_a_far_cell_is_refused_before_it_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "y")
        sheet.write("XFD9999", 1)
    with pytest.raises(Mistake, match="XFD9999, over the limit"):
        Reader(tmp_path / "t.xlsx", ["y"], Reading())


def test_parquet_text_that_looks_like_numbers_is_never_a_silent_category(tmp_path):
    table = pl.DataFrame({"code": ["12", "7"], "size": ["1.5", "NA"], "y": [1, 2]})
    table.write_parquet(tmp_path / "t.parquet")
    found = read_training(tmp_path / "t.parquet", Roles(["y"]), Inputs(), Reading())
    assert found.X.rows() == [("12", 1.5), ("7", None)]
    assert "--numbers code" in found.notes[0]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_a_damaged_file_is_read_or_clearly_refused(tmp_path, suffix):
    path = Path(tmp_path, f"t.{suffix}")
    getattr(houses(12), f"write_{suffix.replace('xlsx', 'excel')}")(path)
    whole, rng, n_refused = path.read_bytes(), random.Random(0), 0
    for _ in range(60 if suffix == "csv" else 20):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(damaged))
            length = rng.randint(0, 2) if suffix == "csv" else 1
            damaged[start : start + 1] = rng.choices(b'",;.-/:\n\r\t 0e\0\xff', k=length)
        path.write_bytes(damaged)
        try:
            assert len(read_training(path, Roles(["price"]), Inputs(), Reading())) <= 12
        except (Mistake, DataError):  # both are told in one line
            n_refused += 1
    assert n_refused
