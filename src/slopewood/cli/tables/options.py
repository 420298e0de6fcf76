"""The flags that settle how a file is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from slopewood.cli.options import option


@dataclass(frozen=True)
class Reading:
    """Each is needed only where a file is ambiguous, and a message then names it."""

    separator: str | None = option("CHAR", "What stands between cells, such as ';' or tab.")
    decimal: str | None = option("point|comma", "The decimal mark, for numbers such as 1,234.")
    dates: str | None = option("dmy|mdy|ymd", "The order of day, month and year in 01/02/03.")
    encoding: str | None = option("NAME", "Such as cp1252 or utf-16, if the file is not UTF-8.")
    sheet: str | None = option("NAME", "The workbook's sheet that holds the table.")
    header: int | None = option("ROW", "The row of column names. 0 is none: x0, x1 and so on.")
    skip_row: Sequence[int] = option("ROW", "A row to leave out, such as units or totals.", ())
    missing: Sequence[str] = option("TEXT", "A further spelling of a missing value.", ())
    unit: Sequence[str] = option("TEXT", "Text to remove from numbers, such as $ or kg.", ())
    pad_rows: bool = option("", "Take the cells that a short row lacks as missing.", False)
