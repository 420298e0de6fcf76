"""The examples of docs/command-line.md."""

import re
from pathlib import Path

import numpy as np
import polars as pl
from cli.shell import houses

import slopewood as sw

MANUAL = Path(__file__).parents[2] / "docs" / "command-line.md"


def test_the_manuals_commands_run_in_order(shell):
    houses().write_csv("houses.csv")
    new = houses(20, seed=1).with_row_index("id")
    new.write_excel("new.xlsx")

    for command in re.findall(r"^slopewood (.*)", MANUAL.read_text("utf-8"), re.MULTILINE):
        shell(command)

    found = pl.read_csv("out.csv")
    assert found["id"].to_list() == new["id"].to_list()
    np.testing.assert_allclose(found["prediction"], sw.load("prices.slope").predict(new))
    assert all(Path(name).exists() for name in ("report.html", "prices.onnx", "prices.sql"))
