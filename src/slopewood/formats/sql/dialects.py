"""What SQLite, DuckDB and PostgreSQL each need said in their own way."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from slopewood.formats.inputs import cannot_hold, refuse_zero_bytes
from slopewood.model.schema import Label

DOUBLE = "DOUBLE PRECISION"
_MAX_OPERANDS = 8  # in a row: each adds a level, which slows planning, and 1,000 is the limit
# SQLite reads the word as 0, and the others refuse the number.
INFINITY = (
    f"CAST(CASE WHEN CAST('Infinity' AS {DOUBLE}) > 0 THEN 'Infinity' ELSE '9e999' END AS {DOUBLE})"
)
# Drivers take % and :name for placeholders, even inside quotes.
_PLACEHOLDERS = re.compile(r"(%)|(?<=:)(?=\w)")


@dataclass(frozen=True)
class Dialect:
    """Templates of a column's value. The defaults hold in all three databases."""

    title: str = "SQLite 3.35, DuckDB or PostgreSQL 12, or later ones"
    # SQLite takes any word for 0, and the others put NaN above every number.
    number: str = (
        "CASE WHEN CAST({0} AS TEXT) IN ('NaN', 'nan', '-nan') THEN NULL "
        "WHEN replace(CAST({0} AS TEXT), '0', '') <> CAST({0} AS TEXT) "
        "OR CAST({0} AS TEXT) = 'false' "
        f"THEN CAST({{0}} AS {DOUBLE}) ELSE NULLIF(CAST({{0}} AS {DOUBLE}), 0) END"
    )
    # Categories match byte for byte, whatever the column's collation. SQLite does not know this
    # one, but never looks it up from outside a subquery.
    text: str = '(SELECT CAST({0} AS TEXT) COLLATE "C")'
    date: str | None = None  # as microseconds
    duration: str | None = None
    remainder: str = "{0} % {1}"
    preamble: str = "-- On PostgreSQL, first SET jit = off: compiling costs more than it saves.\n"
    # SQLite compares each constant operand with all earlier ones, unless it hangs on a column.
    hides_constants: bool = True
    has_escapes: bool = False  # PostgreSQL's, in strings and names
    max_name_bytes: int | None = 63  # PostgreSQL cuts longer names short
    # Of a UNION. DuckDB plans large parts slowly, and PostgreSQL many; SQLite allows 500.
    max_parts: int = 48
    brackets: str | None = None  # around the text of an array

    def literal(self, label: Label) -> str:
        """A category or class."""
        if not isinstance(label, str):
            return number(label) if isinstance(label, float) else str(int(label))
        refuse_zero_bytes("SQL", [label])
        parts = [*map(self._quoted, filter(None, _PLACEHOLDERS.split(label)))] or ["''"]
        return parts[0] if len(parts) == 1 else f"({chain(' || ', parts)})"

    def _quoted(self, text: str) -> str:
        if text == "%":  # some drivers turn two into one, and the others leave both
            return "substr('%%', 1, 1)"
        quoted = "'" + text.replace("'", "''") + "'"
        return "E" + quoted.replace("\\", "\\\\") if self.has_escapes and "\\" in text else quoted

    def identifier(self, name: str) -> str:
        """A column's name, whatever it holds."""
        refuse_zero_bytes("SQL", [name])
        if not name:
            raise cannot_hold("SQL", "a column without a name")
        quoted = '"' + name.replace('"', '""') + '"'
        if self.has_escapes and _PLACEHOLDERS.search(name):
            return "U&" + re.sub(r"[\\%:]", lambda found: f"\\{ord(found[0]):04x}", quoted)
        return quoted

    def folded(self, name: str) -> bytes:
        """A name in a form that is equal for names which a database may confuse."""
        return name.lower().encode(errors="surrogatepass")[: self.max_name_bytes]


_EPOCH = "CAST(extract(epoch FROM {0}) * 1000000 AS BIGINT)"
_BYTEWISE = 'CAST({0} AS TEXT) COLLATE "C"'
DIALECTS = {
    "sql": Dialect(),
    "sqlite": Dialect(
        "SQLite 3.35 or later",
        # The comparison reads text that is a number as one, and is false for any other text.
        number="CASE WHEN CAST({0} AS NUMERIC) = {0} THEN CAST({0} AS REAL) END",
        text="CAST({0} AS TEXT)",
        # Its own functions round to milliseconds, so the fraction is taken from the text.
        date="strftime('%s', substr({0}, 1, 19) || ltrim(substr({0}, 20), '.0123456789')) "
        "* 1000000 + CAST(round(CAST('0' || substr({0}, 20) AS REAL) * 1e6) AS INTEGER)",
        duration="CAST(round({0} * 1e6) AS INTEGER)",
        preamble="",
        max_name_bytes=None,
    ),
    "duckdb": Dialect(
        "DuckDB",
        number="NULLIF(CAST({0} AS DOUBLE), CAST('NaN' AS DOUBLE))",
        text=_BYTEWISE,
        date="epoch_us({0})",
        duration="epoch_us({0})",
        preamble="",
        hides_constants=False,
        max_name_bytes=None,
        max_parts=200,
        brackets="[]",
    ),
    "postgresql": Dialect(
        "PostgreSQL 14 or later",
        # Only by way of text does one expression read both booleans and numbers.
        number="CASE CAST({0} AS TEXT) WHEN 'true' THEN 1 WHEN 'false' THEN 0 WHEN 'NaN' THEN NULL "
        "ELSE CASE pg_typeof({0}) WHEN CAST('real' AS regtype) "
        "THEN CAST(CAST({0} AS TEXT) AS REAL) "
        f"ELSE CAST(CAST({{0}} AS TEXT) AS {DOUBLE}) END END",
        text=_BYTEWISE,
        date=_EPOCH,
        duration=_EPOCH,
        remainder="mod({0}, {1})",  # as drivers take % for a placeholder
        hides_constants=False,
        has_escapes=True,
        max_parts=8,
        brackets="{}",
    ),
}


def number(value: float) -> str:
    """A float64. Without an exponent, DuckDB would read a decimal."""
    if math.isfinite(value):
        text = repr(float(value))
        return text if "e" in text else text + "e0"
    return "NULL" if math.isnan(value) else f"({'-' * (value < 0)}{INFINITY})"


def exact(value: float) -> str:
    """A float64 that is compared. SQLite needs spare digits to round it rightly."""
    is_short = not math.isfinite(value) or (abs(value) < 2**32 and (value * 256).is_integer())
    return number(value) if is_short else f"{value:.17e}"


def chain(operator: str, operands: Sequence[str]) -> str:
    """Operands joined by an operator, in groups that keep the expression shallow."""
    if len(operands) <= _MAX_OPERANDS:
        return operator.join(operands)
    starts = range(0, len(operands), _MAX_OPERANDS)
    return chain(operator, [f"({operator.join(operands[i : i + _MAX_OPERANDS])})" for i in starts])
