"""A first row that gives the columns' units, and is no example."""

from collections.abc import Collection, Sequence
from shlex import quote

import polars as pl

from slopewood.cli.tables.cells import Batch, Cells
from slopewood.cli.tables.numbers import is_number, tidy_numbers
from slopewood.cli.tables.options import Reading


def check_first_row(
    first: Batch, names: Sequence[str], used: Collection[int], reading: Reading
) -> None:
    """Refuse a row that is blank in the `used` columns, and has a word above others' numbers.

    A word in a column that is used is refused when that column is read.
    """
    top = tidy_numbers(pl.Series(first.frame.row(0), dtype=pl.String), reading)
    if top.gather([*used]).count():
        return
    for position in (~is_number(top)).arg_true():
        column = first.frame.to_series(position).alias("")
        below = tidy_numbers(column[1:], reading).drop_nulls()
        if len(below) and is_number(below).all():
            raise Cells(names[position], column, first.rows).mistake(
                f"looks like a unit, in a row with no inputs. Pass --skip-row {first.rows[0]}, or "
                f"--missing {quote(column[0].strip())} if the row is data."
            )
