"""Writing a table a batch at a time. A spreadsheet that opens it finds no formula."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import polars as pl

from slopewood.cli import terminal
from slopewood.data.streaming import PARQUET_SUFFIXES
from slopewood.errors import UsageError
from slopewood.formats import files

Frames = Iterable[pl.DataFrame]
_FORMULA = r"^(?:\s*[=+\-@＝＋－＠]\s*\S|[\t\r])"
_SIGNED_NUMBER = r"^\s*[-+][\d., ]+(?:[eE][-+]?\d+|%)?$"
_SHEET_ROWS = 2**20
_SHEET_COLUMNS = 2**14


def _as_text(text: pl.Series, guarded: list[str]) -> pl.Series:
    """An apostrophe makes a spreadsheet take a cell as text. The first such goes in `guarded`."""
    is_formula = text.str.contains(_FORMULA)
    if not is_formula.any():
        return text
    is_formula = (is_formula & ~text.str.contains(_SIGNED_NUMBER)).fill_null(False)
    if not guarded:
        guarded += text.filter(is_formula).head(1).to_list()
    return ("'" + text).zip_with(is_formula, text).alias(text.name)


def _flat(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        raise UsageError(f"column {column.name!r} is of type {column.dtype}; write it to Parquet.")
    if column.dtype == pl.Duration:
        return column.dt.to_string("iso")
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def _write_delimited(frames: Frames, file: BinaryIO, separator: str = ",") -> None:
    guarded: list[str] = []
    for index, frame in enumerate(frames):
        columns = [*map(_flat, frame)]
        safe = [
            _as_text(cells, guarded) if cells.dtype == pl.String else cells for cells in columns
        ]
        lines = [pl.DataFrame(safe)]
        if index == 0:
            lines.insert(0, pl.DataFrame([_as_text(pl.Series(frame.columns), guarded)]).transpose())
        for part in lines:
            file.write(part.write_csv(separator=separator, include_header=False).encode())
    if guarded:
        terminal.log(
            f"Text such as {guarded[0]!r:.60} is written with an apostrophe in front, so that a "
            "spreadsheet does not run it as a formula. Parquet, xlsx and JSON hold it unchanged."
        )


def _write_json(frames: Frames, file: BinaryIO) -> None:
    for index, frame in enumerate(frames):
        rows = pl.DataFrame([*map(_flat, frame)]).write_json().encode()[1:-1]
        file.write((b"," if index else b"[") + rows)
    file.write(b"]\n")


def _write_parquet(frames: Frames, file: BinaryIO, folder: Path) -> None:
    """polars cannot append to Parquet, but it can stream parts into one file."""
    with TemporaryDirectory(prefix=".slopewood-", dir=folder) as scratch:
        parts = []
        for index, frame in enumerate(frames):
            parts.append(Path(scratch, f"{index}.parquet"))
            frame.write_parquet(parts[-1], compression="uncompressed")
        pl.scan_parquet(parts, glob=False, hive_partitioning=False).sink_parquet(file)


def _write_workbook(frames: Frames, file: BinaryIO) -> None:
    from xlsxwriter import Workbook

    options = {"strings_to_formulas": False, "strings_to_urls": False, "nan_inf_to_errors": True}
    options |= {"constant_memory": True, "remove_timezone": True}
    with Workbook(file, options | {"default_date_format": "yyyy-mm-dd hh:mm:ss"}) as book:
        sheet = book.add_worksheet()
        n_rows = 0
        # Otherwise "{=...}" would still become an array formula.
        sheet.add_write_handler(str, lambda worksheet, *cell: worksheet.write_string(*cell))
        for frame in frames:
            rows = [
                *([] if n_rows else [frame.columns]),
                *pl.DataFrame([*map(_flat, frame)]).rows(),
            ]
            if n_rows + len(rows) > _SHEET_ROWS or frame.width > _SHEET_COLUMNS:
                raise UsageError("the result is too large for a sheet; write CSV or Parquet.")
            for row in rows:
                if sheet.write_row(n_rows, 0, row):
                    raise UsageError(
                        f"a cell of row {n_rows + 1} is too long for a sheet; write CSV."
                    )
                n_rows += 1


def choose_writer(path: Path | None, as_json: bool = False) -> Callable[[Frames], None]:
    """A function that writes the format of a suffix, or to standard output."""
    if path is None:
        return partial(_print, _write_json if as_json else _write_delimited)
    writers: dict[str, Callable[[Frames, BinaryIO], None]] = {
        ".csv": _write_delimited,
        ".tsv": partial(_write_delimited, separator="\t"),
        ".xlsx": _write_workbook,
        ".json": _write_json,
        **dict.fromkeys(PARQUET_SUFFIXES, partial(_write_parquet, folder=path.resolve().parent)),
    }
    if (write := writers.get(path.suffix.lower())) is None:
        raise UsageError(f"cannot write {path}: its name must end in {', '.join(writers)}.")

    def replace(frames: Frames) -> None:
        with files.replacing(path) as file:
            write(frames, file)

    return replace


def _print(write: Callable[[Frames, BinaryIO], None], frames: Frames) -> None:
    write(frames, sys.stdout.buffer)
    sys.stdout.buffer.flush()
