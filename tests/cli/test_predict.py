"""`predict`, and the tables that it writes."""

import csv
import json
import os
import signal
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli.shell import houses

import slopewood as sw
from slopewood.cli import main
from slopewood.cli import predict as predicting
from slopewood.data import streaming
from slopewood.tables import delimited

TABLE = houses(600, seed=2)
READERS = {
    "csv": lambda path: pl.read_csv(path, schema_overrides={"zip_code": pl.String}),
    "tsv": lambda path: pl.read_csv(path, separator="\t", schema_overrides={"zip_code": pl.String}),
    "parquet": pl.read_parquet,
    "xlsx": pl.read_excel,
    "json": pl.read_json,
}
FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "{=A1}", "\t=1"]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 8000)
    monkeypatch.setattr(streaming, "BATCH_CELLS", 1)


@pytest.mark.parametrize("source", ["csv", "parquet"])
@pytest.mark.parametrize("suffix", READERS)
def test_rows_keep_their_order_in_every_format(shell, prices, source, suffix):
    getattr(TABLE, f"write_{source}")(f"t.{source}")
    result = shell.json(f"predict {prices} t.{source} -o out.{suffix} --keep zip_code")
    assert (result["rows"], result["columns"]) == (600, ["zip_code", "prediction"])
    found = READERS[suffix](f"out.{suffix}")
    assert found["zip_code"].equals(TABLE["zip_code"])
    np.testing.assert_allclose(found["prediction"], sw.load(prices).predict(TABLE), rtol=1e-15)
    assert sorted(os.listdir()) == sorted([f"t.{source}", f"out.{suffix}"])


def test_json_on_standard_output_is_one_list_of_rows(shell, prices):
    TABLE.write_csv("t.csv")
    found = json.loads(shell(f"predict {prices} t.csv --json"))
    assert [row["prediction"] for row in found] == sw.load(prices).predict(TABLE).tolist()


def test_a_column_is_read_as_it_was_in_training_whatever_it_looks_like(shell, prices):
    new = TABLE.filter(zip_code="10001").with_columns(area=None, city=pl.lit("7"))
    new.write_csv("t.csv")
    found = shell.table(f"predict {prices} t.csv")["prediction"]
    assert "'area' is missing in every row" in shell.errors
    assert "column 'city' has '7'" in shell.errors
    with pytest.warns(UserWarning, match="unseen"):
        np.testing.assert_array_equal(found, sw.load(prices).predict(new))


def test_a_model_from_python_finds_its_own_spellings(shell):
    pandas = pytest.importorskip("pandas")
    X = pandas.DataFrame(
        {
            "text": [" a", "NA", "b", None] * 9,
            "code": pandas.Categorical([1, 2, 3] * 12),
            "big": 2**60 + np.arange(36),
            "seen": pandas.date_range("2024-03-30", periods=36, freq="h", tz="Europe/Oslo"),
            "wait": pandas.to_timedelta(np.arange(36) * 7 % 36, "h"),
        }
    )
    model = sw.BoostRegressor(n_estimators=9).fit(X, np.random.default_rng(0).normal(size=36))
    model.save("m.slope")
    X.to_csv("t.csv")
    X.to_parquet("t.parquet")
    for name in ("t.csv", "t.parquet"):
        found = shell.table(f"predict m.slope {name}")["prediction"]
        np.testing.assert_array_equal(found, model.predict(X))
    assert "--target" in shell.mistake("evaluate m.slope t.csv")


def test_a_model_without_names_takes_the_columns_in_order(shell):
    X = TABLE.select("change", "tax")
    model = sw.BoostRegressor(n_estimators=3).fit(X.to_numpy(), TABLE["price"].to_numpy())
    model.save("m.slope")
    TABLE.select("city", "change", "tax").write_csv("t.csv")
    assert "no names" in shell.mistake("predict m.slope t.csv")
    found = shell.table("predict m.slope t.csv --keep city")["prediction"]
    np.testing.assert_array_equal(found, model.predict(X.to_numpy()))
    X.write_csv("t.csv", include_header=False)
    assert shell.table("predict m.slope t.csv --header 0")["prediction"].equals(found)


@pytest.mark.parametrize("labels", [["b", "a", "c"], [7, 3], [True, False], ["01", "02"]])
def test_classes_come_back_as_they_were_written(shell, labels):
    table = TABLE.select("tax", y=pl.Series(labels).gather(TABLE["tax"] * len(labels) // 90_000))
    table.write_csv("t.csv")
    shell("fit t.csv --target y -o m.slope --n-estimators 20 --holdout 0 --max-bins 1000")
    found = shell.table("predict m.slope t.csv --keep y", infer_schema=False)
    assert found["prediction"].equals(found["y"])
    assert found.columns[2:] == [f"probability_{label}" for label in found["y"].unique().sort()]
    chances = sw.load("m.slope").predict_proba(table)
    np.testing.assert_array_equal(found[:, 2:].cast(pl.Float64), chances)


@pytest.mark.parametrize("flags", ["--intervals", "--intervals split", "--distribution normal"])
def test_intervals_are_the_librarys(shell, flags):
    TABLE.write_csv("t.csv")
    result = shell.json(f"fit {flags} t.csv --target price -o m.slope --n-estimators 5")
    assert 0.75 < result["coverage"] <= 1
    found = shell.table("predict m.slope t.csv --interval 0.8")
    assert found.columns == ["prediction", "lower", "upper"]
    np.testing.assert_array_equal(
        found[:, 1:].to_numpy().T, sw.load("m.slope").predict_interval(TABLE, 0.8)
    )


def test_a_classifier_gives_sets_of_classes(shell):
    TABLE.write_csv("t.csv")
    shell("fit t.csv --target zip_code -o m.slope --n-estimators 3 --intervals --holdout 0")
    found = shell.table("predict m.slope t.csv --interval 0.5").select("^possible_.*$")
    assert found.columns == ["possible_00501", "possible_01234", "possible_10001"]
    np.testing.assert_array_equal(found, sw.load("m.slope").predict_set(TABLE, 0.5))


def test_several_targets_are_named(shell):
    TABLE.with_columns(dear=pl.col("tax") > 40_000).write_csv("t.csv")
    for targets, kinds in (
        ("tax price", ["prediction"]),
        ("dear garden", ["prediction", "probability"]),
    ):
        flags = "".join(f" --target {name}" for name in targets.split())
        shell(f"fit t.csv -o m.slope --n-estimators 2 {flags}")
        expected = [f"{kind}_{name}" for kind in kinds for name in targets.split()]
        assert shell.table("predict m.slope t.csv").columns == expected


def test_formulas_stay_text_in_a_spreadsheet(shell):
    table = pl.DataFrame({"=name": [*FORMULAS, "-1.5", "-"] * 4, "y": ["=yes", "@no"] * 16})
    table.write_parquet("t.parquet")
    shell("fit t.parquet --target y -o m.slope --n-estimators 1")
    rows = [*csv.reader(shell("predict m.slope t.parquet --keep =name").splitlines())]
    kept = ["'=name", "'=1+1", "'+cmd|' /C calc'!A0", "'-2+3", "'@SUM(A1)", "{=A1}", "'\t=1"]
    assert [row[0] for row in rows[:9]] == [*kept, "-1.5", "-"]
    assert {row[1] for row in rows[1:]} == {"'=yes", "'@no"}
    assert shell.errors.count("'=1+1' is written with an apostrophe") == 1
    shell("predict m.slope t.parquet --keep =name -o out.xlsx")
    assert "apostrophe" not in shell.errors
    with zipfile.ZipFile("out.xlsx") as book:
        assert b"<f" not in book.read("xl/worksheets/sheet1.xml")
    assert pl.read_excel("out.xlsx")["=name"].equals(table["=name"])


@pytest.mark.parametrize("suffix", READERS)
def test_a_late_mistake_leaves_the_old_file_whole(shell, prices, suffix):
    Path("t.csv").write_text(TABLE.write_csv() + "Oslo,2024-01-01,00501,wide,1,true,1,1\n", "utf-8")
    Path(f"out.{suffix}").write_text("old")
    assert "row 602, column 'area'" in shell.mistake(f"predict {prices} t.csv -o out.{suffix}")
    assert Path(f"out.{suffix}").read_text() == "old"
    assert len(os.listdir()) == 2


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_old_file_whole(shell, prices, monkeypatch, sent):
    TABLE.write_csv("t.csv")
    Path("out.csv").write_text("old")
    calls, predict = [], predicting._predict

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            signal.raise_signal(sent)
        return predict(*arguments)

    monkeypatch.setattr(predicting, "_predict", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["predict", str(prices), "t.csv", "-o", "out.csv"]) == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert Path("out.csv").read_text() == "old"
    assert len(os.listdir()) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict absent.slope t.csv", "absent.slope: No such file"),
        ("predict t.csv t.csv", "cannot load t.csv"),
        ("predict {} absent.parquet", "absent.parquet: No such file"),
        ("predict {} t.csv -o t.csv", "would replace t.csv"),
        ("predict {} t.csv -o out.doc", "must end in .csv"),
        ("predict {} t.csv --keep id", "no column is named 'id'"),
        ("predict {} t.csv --interval 90", "--interval"),
        ("predict {} t.csv --interval 0.9", "fitted with --intervals"),
        ("predict {}", "TABLE"),
        ("perdict", "perdict"),
    ],
)
def test_a_mistake_is_one_line(shell, prices, command, message):
    TABLE.write_csv("t.csv")
    assert message in shell.mistake(command.format(prices))
