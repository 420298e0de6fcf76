"""Running commands in this process, and a table to run them on."""

import datetime as dt
import json
import shlex

import numpy as np
import polars as pl

from slopewood.cli import main


class Shell:
    def __init__(self, capsys):
        self._capsys = capsys
        self.errors = ""

    def _run(self, command):
        self._capsys.readouterr()
        status = main(shlex.split(command))
        printed, self.errors = self._capsys.readouterr()
        return status, printed

    def __call__(self, command):
        """What a command that succeeds prints on standard output."""
        status, printed = self._run(command)
        assert status == 0, self.errors
        return printed

    def json(self, command):
        return json.loads(self(f"{command} --json"), parse_constant=lambda word: 1 / 0)

    def table(self, command, **options):
        return pl.read_csv(self(command).encode(), **options)

    def mistake(self, command):
        """The one line of a command that is refused."""
        status, printed = self._run(command)
        assert (status, printed, self.errors.count("\n")) == (2, "", 1), self.errors
        return self.errors


def houses(n_rows=80, seed=0):
    """Every column matters to the price, and `area` and `city` have gaps."""
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 600, n_rows)
    table = pl.DataFrame(
        {
            "city": rng.choice(["Oslo", "New York", "Zürich"], n_rows),
            "sold": [dt.date(2023, 1, 1) + dt.timedelta(int(day)) for day in days],
            "zip_code": rng.choice(["01234", "10001", "00501"], n_rows),
            "area": rng.uniform(20, 3000, n_rows).round(2),
            "change": rng.normal(0, 5, n_rows).round(1),
            "garden": rng.random(n_rows) < 0.5,
            "tax": rng.integers(500, 90_000, n_rows),
        }
    )
    flags = [pl.col("city") == "Zürich", pl.col("zip_code") == "00501", pl.col("garden")]
    price = 30 * pl.col("area") + 5000 * pl.col("change") + pl.col("tax") + pl.Series(150 * days)
    is_known = pl.int_range(n_rows) % 9 != 4
    return table.with_columns(
        pl.when(is_known).then(pl.col("area", "city")),
        price=(price + 50_000 * pl.sum_horizontal(flags)).round(2),
    )
