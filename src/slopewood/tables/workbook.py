"""A sheet of an Excel workbook, as the text that a CSV file of it would hold."""

import math
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl
from xlsxwriter.utility import xl_cell_to_rowcol

from slopewood.errors import UsageError
from slopewood.tables.cells import Batch, Sheet
from slopewood.tables.headers import Rows, count_names, find_header, head_of
from slopewood.tables.options import AmbiguityError, Choice, Reading

_MAX_UNPACKED_BYTES = 2**30
_MAX_CELLS = 2**26
# zipfile raises RuntimeError for a password, and for an unknown compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, fastexcel.FastExcelError)


def _load(book: fastexcel.ExcelReader, name: str, kind: Any) -> pl.DataFrame:
    return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_polars()


def _head(text: pl.DataFrame) -> Rows:
    return head_of(text.fill_null("").iter_rows())


def _choose_sheet(
    book: fastexcel.ExcelReader, wanted: Collection[str], given: str | None
) -> tuple[str, pl.DataFrame]:
    if given is not None and given not in book.sheet_names:
        raise UsageError(f"no sheet is named {given!r}; the workbook has {book.sheet_names}.")
    sheets = {
        name: _load(book, name, "string") for name in ([given] if given else book.sheet_names)
    }
    sheets = {name: text for name, text in sheets.items() if text.height}
    if not sheets:
        raise UsageError("the table is empty.")
    counts = {name: max(count_names(_head(text), wanted)) for name, text in sheets.items()}
    best = [name for name in sheets if counts[name] == max(counts.values())]
    if len(best) > 1 and (counts[best[0]] or not wanted):
        raise AmbiguityError(
            f"sheets {best[0]!r} and {best[1]!r} could both be the table",
            "; pass --sheet.",
            [Choice(f"Use the sheet “{name}”", "sheet", name) for name in best],
        )
    return best[0], sheets[best[0]]


def _spell_out(text: pl.Series, numbers: pl.Series, is_not_text: pl.Series) -> pl.Series:
    """A column as text. Numbers are written here, because fastexcel keeps only nine decimals."""
    exact = numbers.cast(pl.String).str.strip_suffix(".0")
    # A fourth decimal shows that the point does not separate thousands.
    exact = exact.str.replace(r"^-?[1-9]\d{0,2}\.\d{3}$", "${0}0")
    is_number = is_not_text & text.cast(pl.Float64, strict=False).is_not_null()
    # A time of day is a date on Excel's day zero, and a date is a time at midnight.
    plain = text.str.replace(r"^1899-12-31 (\d\d:)", "$1")
    plain = plain.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1")
    return exact.zip_with(is_number, plain).alias(text.name)


def _check_size(path: Path) -> None:
    """Refuse a huge sheet, because fastexcel aborts the process when it runs out of memory."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise UsageError(
                f"the workbook unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 30} GiB; save "
                "the table as CSV."
            )
        for name in filter(re.compile(r"xl/worksheets/[^/]+$").match, archive.namelist()):
            with archive.open(name) as sheet:
                span = re.search(rb'dimension ref="\w+:([A-Z]{1,3}\d{1,7})"', sheet.read(4096))
            if span and math.prod(i + 1 for i in xl_cell_to_rowcol(span[1].decode())) > _MAX_CELLS:
                raise UsageError(
                    f"a sheet reaches to {span[1].decode()}, over the limit of {_MAX_CELLS:,} "
                    "cells. Delete the cells outside the table, or save it as CSV."
                )


def open_workbook(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
    """Find the sheet that has the wanted columns, and its header. It is read whole."""
    try:
        _check_size(path)
        book = fastexcel.read_excel(path.read_bytes())
        name, text = _choose_sheet(book, wanted, reading.sheet)
        numbers = _load(book, name, "float")
        is_not_text = _load(book, name, "boolean").select(pl.all().is_not_null())
    except _DAMAGE as error:
        raise UsageError(f"the file is not a readable workbook ({error!s:.100}).") from None
    n_above, names = find_header(_head(text), wanted, reading.header)
    cells = pl.DataFrame([*map(_spell_out, text, numbers, is_not_text)])
    return Sheet(names, iter([Batch.starting_at(n_above + 1, cells[n_above:])]))
