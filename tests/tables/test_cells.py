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
from slopewood.cli.dataset import read_training
from slopewood.cli.roles import Inputs, Roles
from slopewood.errors import UsageError
from slopewood.tables import delimited
from slopewood.tables.options import Reading
from slopewood.tables.reader import Reader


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
        (["$1,234.50", "-$2", "($3)", " $(4.00)", " $-   ", "6"], [1234.5, -2, -3, -4, 0, 6]),
        (["1.234,50\xa0€", "-2,00 €", "- 3,00 €", " -   € "], [1234.5, -2, -3, 0]),
        (["CHF 1'234.50", "CHF -2.00"], [1234.5, -2]),
        (["$1,234", "$12"], [1234, 12]),
        (["14.3%", "-0.7 %", "(2%)", "150%", "0"], [0.143, -0.007, -0.02, 1.5, 0]),
        (["14,3 %", "5 %"], [0.143, 0.05]),
        (["0%", "0%", "1 - 10%"], ["0%", "0%", "1 - 10%"]),
        (["$", "$$", "$$$"], ["$", "$$", "$$$"]),
        (["1", "#NV", "#DIV/0!", "#WERT!", "#¡REF!", "#NAME?", "#N/D"], [1, *[None] * 6]),
        (["Oslo", "#NV", "#1", "#NYC", "#wow!"], ["Oslo", None, "#1", "#NYC", "#wow!"]),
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
        (["1.5 kg", "2 kg"], "--unit kg"),
        (["$1.50", "$2", "€3"], r"row 4.*not in the column's \$"),
        (["1.5%", "2%", "3"], "row 4.*no % sign"),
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
    with pytest.raises(UsageError, match=message):
        read(cells)


def test_flags_settle_what_is_unclear(read):
    with pytest.raises(UsageError, match="--decimal"):
        read(["1.234", "12"], ";")
    assert read(["1.234", "12"], ";", decimal="comma") == [1234, 12]
    assert read(["1.234", "12"], ";", decimal="point") == [1.234, 12]
    assert read(["01/02/2024"], dates="mdy") == [dt.datetime(2024, 1, 2)]
    assert read(["1,735", "12"], ";") == [1.735, 12]
    assert read(["1,735", "12"], ";", decimal="point") == [1735, 12]
    assert read(["-999", "-999.00", "5"], missing=["-999"]) == [None, None, 5]
    assert read(["12%", "15"], unit=["%"]) == [12, 15]
    assert read(["01", "02"], inputs=Inputs(numbers=["x"])) == [1, 2]
    assert read(["1", "2", "3+"], inputs=Inputs(categories=["X"])) == ["1", "2", "3+"]


def test_one_stray_word_among_many_numbers_is_found(read):
    with pytest.raises(UsageError, match="row 30003, column 'x': 'oops'"):
        read([*range(30_001), "oops", 5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n1,2,3\n", "row 3 has 3 cells"),
        ("x,y,z\n1,2,3\n\n1,2\n", "row 4 has 2 of the header's 3 cells.*--pad-rows"),
        ('x,y\n1,2\n"3,4\n5,6\n', "row 3 has a quote"),
        ("x,y,x\n1,2,3\n", "columns 1 and 3 are both named 'x'"),
        ("1,2\n3,4\n", "--header 0"),
        ("1,5;8,3;y\n1,7;5,1;n\n1,6;4,4;y\n", "row 1 holds data.*no column names"),
        ("Ann,1.5,8\nBob,1.7,5\n", "row 1 holds data"),
        ("id,y\n1,2,5\n2,3,5\n", "each row has 3 cells.*R's row names"),
        ("x\ty\na\t2\t5\nb\t3\t5\n", "each row has 3 cells.*R's row names"),
        ("a,b\nx,c\nd,y\n", "--header 3"),
        ("x,y\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_a_broken_layout_is_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_training(tmp_path / "t.csv", Roles(["y"]), Inputs(), Reading())


@pytest.mark.parametrize("wanted", [[], ["y"]])
@pytest.mark.parametrize(
    ("text", "names", "first"),
    [
        ("Survey;Class 7b;May 2026\nx;z;y\n1,5;8,3;ja\n1,7;5,1;ja\n", "x z y", (1.5, 8.3, "ja")),
        ("Survey;;\nx;z;y\n1,735;88,287;ja\n", "x z y", (1.735, 88.287, "ja")),
        ("x,cm;z,kg;y\n1,5;8,3;ja\n1,7;5,1;ja\n", "x,cm z,kg y", (1.5, 8.3, "ja")),
        ("x;y\n1,5;8,3\n1,7;5,1\n", "x y", (1.5, 8.3)),
        ("y,2019,2020\nOslo,1,2\nBern,3,4\n", "y 2019 2020", ("Oslo", 1, 2)),
        ("y,x\nOslo,NA\nBern,3\nRome,4\n", "y x", ("Oslo", None)),
        ("x,y\n1,0.5,ja\n2,0.7,ja\n", " x y", (1, 0.5, "ja")),
    ],
)
def test_the_header_is_found_with_or_without_a_known_name(tmp_path, text, names, first, wanted):
    (tmp_path / "t.csv").write_text(text)
    reader = Reader(tmp_path / "t.csv", wanted, Reading())
    assert reader.names == names.split(" ")
    assert reader.learn(reader.read_raw(), range(len(first)), {}).row(0) == first


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_decoded_wherever_a_chunk_ends(tmp_path, monkeypatch, encoding):
    rng = random.Random(0)
    words = ["Zürich", "€", "m²", "°C", "½", "“x”", "Œuf", "±", "ÅÄÖ", "§", "Größe", "São"]
    words += [] if encoding == "cp1252" else ["北京", "😀", "Łódź"]
    for _ in range(40):
        monkeypatch.setattr(delimited, "_CHUNK_BYTES", 2 * rng.randint(2, 40))
        cells = ["plain"] * rng.randint(0, 20) + rng.choices(rng.sample(words, 2), k=20)
        (tmp_path / "t.csv").write_text("\n".join(["y", *cells]), encoding)
        found = Reader(tmp_path / "t.csv", ["y"], Reading()).read_raw()
        assert found.frame.to_series().to_list() == cells


@pytest.mark.parametrize(
    "content",
    ["y\nZürich\n".encode() + "Zürich".encode("cp1252"), b"y\n\x81", "y\na".encode("utf-16-le")],
)
def test_text_that_is_in_no_one_known_encoding_is_refused(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(UsageError, match="--encoding"):
        Reader(tmp_path / "t.csv", ["y"], Reading()).read_raw()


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
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 2**20)
    (tmp_path / "t.csv").write_text("x,y\n1," + "2" * 2**21)
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        Reader(tmp_path / "t.csv", ["y"], Reading())


def test_a_sheet_with_a_far_cell_is_refused_before_it_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "y")
        sheet.write("XFD9999", 1)
    with pytest.raises(UsageError, match="XFD9999, over the limit"):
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
        except (UsageError, DataError):  # both are told in one line
            n_refused += 1
    assert n_refused
