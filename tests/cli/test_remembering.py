"""A model reads later files as its training file was read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli.shell import houses

import slopewood as sw

TABLE = houses().with_columns(change=pl.col("change").abs().truediv(100).round(3))
PERCENT = TABLE.with_columns(change=pl.Series([f"{n:.1%}" for n in TABLE["change"]]))
POINTS = PERCENT.with_columns(pl.col("change").str.strip_suffix("%").cast(float))


def fit(shell, flags=""):
    shell(f"fit t.csv --target price -o m.slope --n-estimators 10 --holdout 0 {flags}")
    return sw.load("m.slope")


def assert_predicts(shell, table, command="predict m.slope t.csv"):
    np.testing.assert_array_equal(shell.table(command)[:, 0], sw.load("m.slope").predict(table))


def save_with_reading(reading):
    estimator = sw.load("m.slope")
    estimator.model_ = replace(estimator.model_, reading=reading)
    estimator.save("m.slope")


def test_every_command_knows_the_missing_words_and_units(shell):
    TABLE.write_csv("clean.csv")
    TABLE.with_columns(tax=pl.format("{} pts", "tax")).write_csv("t.csv", null_value="-999")
    fit(shell, "--missing -999 --unit pts")
    assert_predicts(shell, TABLE)
    for command in ("evaluate m.slope", "explain m.slope", "check m.slope"):
        assert shell.json(f"{command} t.csv") == shell.json(f"{command} clean.csv")
    shell("export m.slope m.sql --format sqlite --verify t.csv")
    assert "Training took '-999' as missing" in shell.errors

    sentinels = TABLE.with_columns(pl.col("area").fill_null(-999), pl.col("city").fill_null("tbd"))
    sentinels.write_csv("t.csv")
    sentinels.write_parquet("t.parquet")
    for name in ("t.csv", "t.parquet"):
        assert_predicts(shell, TABLE, f"predict m.slope {name} --missing tbd")


def test_a_test_table_is_read_as_the_training_table(shell):
    TABLE.write_csv("t.csv", date_format="%d/%m/%Y")
    unclear = TABLE.filter(pl.col("sold").dt.day() <= 12)
    unclear.write_csv("new.csv", date_format="%d/%m/%Y")
    result = shell.json("fit t.csv --target price -o m.slope --n-estimators 10 --test new.csv")
    errors = sw.load("m.slope").predict(unclear) - unclear["price"].to_numpy()
    assert result["scores"]["mae"] == pytest.approx(np.abs(errors).mean())


def test_the_order_of_dates_settles_only_what_is_ambiguous(shell):
    TABLE.write_csv("t.csv", date_format="%d/%m/%Y")
    fit(shell)
    TABLE.write_csv("t.csv", date_format="%m/%d/%Y")
    assert_predicts(shell, TABLE)
    unclear = TABLE.filter(pl.col("sold").dt.day() <= 12)
    unclear.write_csv("t.csv", date_format="%d/%m/%Y")
    assert_predicts(shell, unclear)
    assert "read as dmy, as in training" in shell.errors
    unclear.write_csv("t.csv", date_format="%m/%d/%Y", separator=";")
    assert "--dates" in shell.mistake("predict m.slope t.csv")


@pytest.mark.parametrize(("separator", "gap", "flag"), [(";", ".", "comma"), (",", ",", "point")])
def test_the_decimal_mark_settles_only_what_is_ambiguous(shell, separator, gap, flag):
    table = TABLE.select("tax", price=pl.col("price").cast(int))
    grouped = pl.Series([f"{n:,}".replace(",", gap) for n in table["tax"]])
    table.with_columns(tax=grouped).write_csv("t.csv", separator=separator)
    fit(shell, f"--decimal {flag}")
    assert_predicts(shell, table)
    small = table.with_columns(pl.col("tax") / 1000)
    small.write_csv("t.csv", separator="\t", float_precision=3)
    assert_predicts(shell, small)


def test_an_encoding_and_a_separator_are_tried_again(shell):
    table = TABLE.with_columns(pl.col("city").replace("Zürich", "Łódź"))
    Path("t.csv").write_text(table.write_csv(separator=":"), "cp1250")
    fit(shell, "--encoding cp1250 --separator :")
    assert_predicts(shell, table)
    table.write_csv("t.csv")
    assert_predicts(shell, table)


def test_flags_about_one_files_rows_are_forgotten(shell):
    Path("t.csv").write_text("Houses\n" + TABLE.write_csv(), "utf-8")
    fit(shell, "--header 2 --skip-row 3 --pad-rows")
    TABLE.write_csv("t.csv")
    assert_predicts(shell, TABLE)


def test_percentages_keep_the_scale_of_training(shell):
    PERCENT.write_csv("t.csv")
    fit(shell)
    assert_predicts(shell, TABLE)
    assert_predicts(shell, TABLE, "predict m.slope t.csv --unit %")
    TABLE.write_csv("t.csv")
    assert_predicts(shell, TABLE)
    POINTS.write_csv("t.csv")
    assert "no % sign" in shell.mistake("predict m.slope t.csv")

    fit(shell)
    PERCENT.write_csv("t.csv")
    assert "--unit %" in shell.mistake("predict m.slope t.csv")
    assert_predicts(shell, POINTS, "predict m.slope t.csv --unit %")


def test_a_model_from_python_takes_percentages_as_fractions(shell):
    sw.BoostRegressor(n_estimators=10).fit(TABLE.drop("price"), TABLE["price"]).save("m.slope")
    PERCENT.write_csv("t.csv")
    assert_predicts(shell, TABLE)


def test_another_currency_is_refused(shell):
    TABLE.with_columns(tax=pl.format("${}", "tax")).write_csv("t.csv")
    fit(shell)
    TABLE.with_columns(tax=pl.format("{} €", "tax")).write_csv("t.csv")
    assert "row 2, column 'tax'" in shell.mistake("predict m.slope t.csv")


def test_a_version_1_model_reads_its_cells_as_it_did(shell):
    PERCENT.write_csv("t.csv")
    fit(shell, "--unit %")
    save_with_reading(None)
    assert "--unit %" in shell.mistake("predict m.slope t.csv")
    assert_predicts(shell, POINTS, "predict m.slope t.csv --unit %")
    odd = POINTS.with_columns(pl.col("area").fill_null(-999), pl.col("city").fill_null("#NV"))
    odd.write_csv("t.csv")
    with pytest.warns(UserWarning, match="#NV"):
        assert_predicts(shell, odd, "predict m.slope t.csv --missing -999")


@pytest.mark.parametrize(
    "reading",
    [
        {"missing": "-999"},
        {"unit": [1]},
        {"decimal": []},
        {"dates": "ydm"},
        {"encoding": "zlib"},
        {"encoding": "\0"},
        {"separator": ",,"},
        {"symbols": {"tax": None}},
        {"skip_row": [2]},
    ],
)
def test_bad_reading_options_in_a_model_are_refused(shell, reading):
    TABLE.write_csv("t.csv")
    fit(shell)
    save_with_reading(reading)
    for command in ("predict m.slope t.csv", "export m.slope m.c"):
        assert f"bad reading option, {next(iter(reading))!r}" in shell.mistake(command)
    assert not Path("m.c").exists()
