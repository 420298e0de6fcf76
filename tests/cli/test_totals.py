"""Rows of totals are refused by number, and rows that only resemble them are data."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli.shell import houses

import slopewood as sw
from slopewood.cli.dataset import read_training
from slopewood.cli.roles import Inputs, Roles
from slopewood.tables import delimited
from slopewood.tables.options import Reading

TABLE = houses()
FIT = "fit t.csv --target price -o m.slope --n-estimators 10 --holdout 0"


def write_with_subtotals(label, size):
    parts = []
    for number, group in enumerate(TABLE.iter_slices(size)):
        city = pl.lit(label and label.format(number), pl.String)
        parts += [group, group.select(pl.selectors.numeric().sum(), city=city)]
    pl.concat(parts[:-1], how="diagonal").write_csv("t.csv")


@pytest.mark.parametrize(
    ("label", "size"),
    [("Subtotal", 20), ("Zwischensumme", 50), ("Total", 4), ("Zone {} Total", 3), (None, 20)],
)
def test_every_subtotal_is_named_and_skipping_them_gives_the_clean_result(
    shell, prices, label, size
):
    write_with_subtotals(label, size)
    flags = [f"--skip-row {row}" for row in range(size + 2, 81 + 79 // size, size + 1)]
    for command in (FIT, f"predict {prices} t.csv", f"evaluate {prices} t.csv"):
        assert re.findall(r"--skip-row \d+", shell.mistake(command)) == flags
    if len(flags) > 1:
        assert f"row {2 * size + 3} looks like totals" in shell.mistake(f"{FIT} {flags[0]}")
    shell(f"{FIT} {' '.join(flags)}")
    np.testing.assert_array_equal(sw.load("m.slope").predict(TABLE), sw.load(prices).predict(TABLE))


def test_a_subtotal_is_found_in_a_later_batch_and_in_an_unused_column(shell, prices, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 900)
    note = pl.when(pl.int_range(80) == 60).then(pl.lit("Sub-total:"))
    TABLE.with_columns(note=note).write_csv("t.csv")
    assert "row 62 looks like totals" in shell.mistake(f"predict {prices} t.csv -o out.csv")


def test_a_last_row_of_averages_is_refused(shell):
    means = TABLE.select(pl.col("area", "price").mean(), city=pl.lit("Average"))
    pl.concat([TABLE, means], how="diagonal").write_csv("t.csv")
    assert "row 82 looks like totals" in shell.mistake(FIT)


def test_a_model_remembers_that_totals_are_data(shell):
    write_with_subtotals(None, 20)
    assert shell.json(f"{FIT} --keep-totals")["rows"] == 83
    assert shell.table("predict m.slope t.csv").height == 83


@pytest.mark.parametrize("seed", range(30))
def test_chance_sums_and_a_brand_named_total_are_data(tmp_path, seed):
    rng = np.random.default_rng(seed)
    numbers = [rng.integers(-2, 3, (300, 2)), rng.poisson(0.3, (300, 2)), rng.zipf(2, (300, 2))]
    table = pl.DataFrame(numbers[seed % 3], schema=["x", "y"]).with_columns(
        brand=rng.choice(["Shell", "Total", "Total Access"], 300, p=[0.8, 0.1, 0.1])
    )
    table.write_csv(path := Path(tmp_path, "t.csv"))
    assert len(read_training(path, Roles(["y"]), Inputs(), Reading())) == 300
