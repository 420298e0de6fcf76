"""A file as people save it gives the clean file's model and predictions, or names its flag."""

import datetime as dt
import gzip
import unicodedata
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from cli.shell import houses

import slopewood as sw
from slopewood.tables import delimited

TABLE = houses()
CLEAN = TABLE.write_csv()
HEADER, BODY = CLEAN.split("\n", 1)
SWAP = str.maketrans(".,", ",.")


def respelled(separator=",", **spellings):
    columns = [
        pl.Series(name, [None if cell is None else spell(cell) for cell in TABLE[name]])
        for name, spell in spellings.items()
    ]
    return TABLE.with_columns(columns).write_csv(separator=separator)


def dated(spelling):
    return respelled(sold=lambda day: day.strftime(spelling))


def german(number):
    return f"{number:,}".translate(SWAP)


def spaced(number):
    return german(number).replace(".", "\u202f")


def totals(label):
    sums = TABLE.select(pl.selectors.numeric().sum(), city=pl.lit(label, pl.String))
    return pl.concat([TABLE, sums], how="diagonal").write_csv()


def with_row_names(separator):
    """As R's write.table saves it: the header has no cell for the names."""
    named = TABLE.select(pl.format("r{}", pl.int_range(pl.len())).alias("row"), pl.all())
    text = named.write_csv(separator=separator, quote_style="non_numeric", null_value="NA")
    return text.removeprefix(f'"row"{separator}')


SAME = {
    "semicolons": TABLE.write_csv(separator=";"),
    "tabs": TABLE.write_csv(separator="\t"),
    "bars": TABLE.write_csv(separator="|"),
    "decimal commas": TABLE.write_csv(separator=";", decimal_comma=True),
    "quoted decimal commas": TABLE.write_csv(decimal_comma=True),
    "thousands commas": respelled(area="{:,}".format, tax="{:,}".format),
    "thousands points": respelled(";", area=german, change=german, tax=german, price=german),
    "thousands spaces": respelled(";", area=spaced, change=spaced, tax=spaced, price=spaced),
    "brackets": respelled(change=lambda n: f"({-n})" if n < 0 else str(n)),
    "typeset minus": respelled(change=lambda n: str(n).replace("-", "−")),
    "dollars": respelled(area="${:,.2f}".format, tax="${:,}".format, price="${:,.2f}".format),
    "euros": respelled(";", area=lambda n: f"{german(n)} €", tax=lambda n: f"{german(n)} €"),
    "percent": respelled(change=lambda n: f"{n:.0%}"),
    **{f"R's row names, {mark!r}": with_row_names(mark) for mark in ",\t "},
    "byte-order mark": "\ufeff" + TABLE.write_csv(quote_style="always"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n", 3) + "  \n,,,,,,,\n\n",
    "title": "Sales, by house\n\n" + CLEAN,
    "padded title": "Sales,,,,,,,\n,,,,,,,\n" + CLEAN,
    "export details": "Exported,today\nTarget,price\n" + CLEAN,
    "separator line": "sep=;\n" + TABLE.write_csv(separator=";"),
    "group names": "Place,,,Size,,,Money,\n" + CLEAN,
    "header case": HEADER.title().replace("_", " ").replace(",", " , ") + "\n" + BODY,
    "spaces": CLEAN.replace(",", ", "),
    "spaces before quotes": TABLE.write_csv(quote_style="non_numeric").replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "pandas' index": TABLE.with_row_index("").write_csv(),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "capital flags": respelled(garden=lambda flag: str(flag).upper()),
    **{
        word: TABLE.write_csv(null_value=word)
        for word in ["NA", "n/a", "#N/A", "NULL", "nan", "?", "#NV", "#DIV/0!"]
    },
    **{
        spelling: dated(spelling)
        for spelling in [
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d %b %Y",
            "%d-%b-%y",
            "%A, %B %d, %Y",
            "%Y-%m-%dT%H:%M:%S.%f",
            "%m/%d/%Y %I:%M %p",
        ]
    },
    "mixed dates": respelled(sold=lambda d: d.strftime("%d %B %Y" if d.day % 2 else "%Y-%m-%d")),
}
SETTLED = {
    "stray word": (
        TABLE.write_csv().replace(",,", ",ask,"),
        "row 6, column 'area'",
        "--missing ask",
    ),
    "unit": (respelled(area="{} m²".format), "row 2, column 'area'", "--unit m2"),
    "units row": (f"{HEADER}\n,,,m,,,,1\n{BODY}", "row 2, column 'area': 'm'", "--skip-row 2"),
    "units of the target": (
        f"{HEADER}\n,,,-,,,,EUR\n{BODY}",
        "row 2, column 'price': 'EUR'",
        "--skip-row 2",
    ),
    "totals": (totals("Total"), "row 82 looks like totals", "--skip-row 82"),
    "bare totals": (totals(None), "row 82 looks like totals", "--skip-row 82"),
    "footnote": (CLEAN + "Source: a survey\n", "row 82 has 1 of", "--skip-row 82"),
    "short years": (dated("%d/%m/%y"), "more than one date", "--dates dmy"),
    "two marks": (respelled(";", area=german, tax=german), "column 'tax'", "--decimal comma"),
}


def assert_same_as_clean(shell, prices, name, flags=""):
    expected = sw.load(prices).predict(TABLE)
    np.testing.assert_array_equal(shell.table(f"predict {prices} {name} {flags}")[:, 0], expected)
    shell(f"fit {name} --target price -o m.slope --n-estimators 10 --holdout 0 {flags}")
    TABLE.write_parquet("clean.parquet")
    np.testing.assert_array_equal(shell.table("predict m.slope clean.parquet")[:, 0], expected)


def test_the_clean_file_gives_the_model_that_python_does(prices):
    model = sw.BoostRegressor(n_estimators=10).fit(TABLE.drop("price"), TABLE["price"])
    np.testing.assert_array_equal(sw.load(prices).predict(TABLE), model.predict(TABLE))
    nodes = model.model_.ensemble.nodes
    assert set(nodes["column"][nodes["left"] > 0]) == set(range(7))  # so any misreading shows


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_form_gives_the_clean_result(shell, prices, text):
    Path("t.csv").write_bytes(text.encode())
    assert_same_as_clean(shell, prices, "t.csv")


@pytest.mark.parametrize(("text", "cause", "flag"), SETTLED.values(), ids=SETTLED)
def test_a_message_names_the_flag_that_gives_the_clean_result(shell, prices, text, cause, flag):
    Path("t.csv").write_bytes(text.encode())
    for command in (f"predict {prices} t.csv", "fit t.csv --target price"):
        message = shell.mistake(command)
        assert cause in message
        assert flag in message
    assert_same_as_clean(shell, prices, "t.csv", flag)


@pytest.mark.parametrize(
    ("note", "price", "flags"), [("new", "1", ""), ("", "NA", ""), ("", "ask", "--missing ask")]
)
def test_a_first_row_without_inputs_may_still_be_data(shell, prices, note, price, flags):
    rows = BODY.replace("\n", ",old\n")
    Path("t.csv").write_text(f"{HEADER},note\n,,,,,,,{price},{note}\n{rows}", "utf-8")
    expected = sw.load(prices).predict(pl.concat([TABLE.clear(1), TABLE]))
    np.testing.assert_array_equal(shell.table(f"predict {prices} t.csv {flags}")[:, 0], expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("form", ["euros", "tabs", "CR"])
def test_excels_encodings_give_the_clean_result(shell, prices, encoding, form):
    Path("t.csv").write_bytes(SAME[form].encode(encoding))
    assert_same_as_clean(shell, prices, "t.csv")


def test_another_encoding_must_be_named(shell, prices):
    Path("t.csv").write_bytes(CLEAN.encode("mac-roman"))
    shell(f"predict {prices} t.csv")
    assert "'ZŸrich'. If that is garbled, pass --encoding" in shell.errors
    assert_same_as_clean(shell, prices, "t.csv", "--encoding mac-roman")


def test_gzip_and_parquet_give_the_clean_result(shell, prices):
    Path("t.CSV.GZ").write_bytes(gzip.compress(CLEAN.encode()))
    assert_same_as_clean(shell, prices, "t.CSV.GZ")
    TABLE.write_parquet("t[1].parquet")
    assert_same_as_clean(shell, prices, "t[1].parquet")


def write_sheets(**sheets):
    with xlsxwriter.Workbook("t.xlsx", {"default_date_format": "d/m/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 1, row)


def test_a_workbook_is_searched_for_its_table(shell, prices):
    rows = [[], ["Sales"], [], TABLE.columns, *TABLE.rows()]
    write_sheets(Notes=[["Prices in euros"]], Data=rows)
    assert_same_as_clean(shell, prices, "t.xlsx")
    write_sheets(Old=rows[:9], Data=rows)
    assert "--sheet" in shell.mistake(f"predict {prices} t.xlsx")
    assert_same_as_clean(shell, prices, "t.xlsx", "--sheet Data")


def test_a_workbooks_numbers_are_exact_and_its_rows_are_named_as_shown(shell):
    cells = [1.2345678912345e-12, 1.234, "2,5", "1.234,5"]
    write_sheets(Data=[[], ["x", "y"], *([cell, 0.5] for cell in cells[:2])])
    shell("fit t.xlsx --target y -o m.slope --n-estimators 1 --decimal comma")
    assert shell.table("predict m.slope t.xlsx --keep x")["x"].to_list() == cells[:2]
    write_sheets(Data=[[], ["x", "y"], [1, 2], [dt.date(2024, 1, 2), 3]])
    assert "row 4, column 'x': '2024-01-02'" in shell.mistake("predict m.slope t.xlsx")


def test_codes_that_a_spreadsheet_stripped_are_recognised(shell, prices):
    Path("t.csv").write_text(respelled(zip_code=int), "utf-8")
    found = shell.table(f"predict {prices} t.csv")["prediction"]
    np.testing.assert_array_equal(found, sw.load(prices).predict(TABLE))


@pytest.mark.parametrize("name", ["CRLF", "thousands points", "%m/%d/%Y", "empty rows", "NA"])
def test_small_blocks_change_nothing(shell, prices, monkeypatch, name):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 900)
    Path("t.csv").write_bytes(SAME[name].encode())
    assert_same_as_clean(shell, prices, "t.csv")
