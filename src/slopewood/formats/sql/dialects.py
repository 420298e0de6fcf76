"""Writing SQL: how SQLite, DuckDB and PostgreSQL differ, literals, and chains of steps."""

import math
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slopewood.formats.inputs import cannot_hold, refuse_zero_bytes
from slopewood.model.schema import Label

DOUBLE = "DOUBLE PRECISION"
TABLE = "input"
ROW = "sw_row"
MAX_COLUMNS = 1600  # in a step; PostgreSQL allows 1,664 and SQLite 2,000
_MAX_JOINS = 32  # in a step; SQLite allows 64 tables
_MAX_OPERANDS = 8  # in a chain; each adds a level, which slows planning and may not pass 1,000
# SQLite reads 'Infinity' as 0, and the others refuse 9e999.
INFINITY = (
    f"CAST(CASE WHEN CAST('Infinity' AS {DOUBLE}) > 0 THEN 'Infinity' ELSE '9e999' END AS {DOUBLE})"
)
_SPARE_ZEROS = re.compile(r"\.?0*e(?:\+|(-))0?")
# Drivers take % and :name for placeholders, even inside quotes.
_PLACEHOLDERS = re.compile(r"(%)|(?<=:)(?=\w)")


@dataclass(frozen=True)
class Dialect:
    """Templates that read a column, and limits. The defaults work in all three databases."""

    title: str = "SQLite 3.35, DuckDB or PostgreSQL 12, or later ones"
    # SQLite takes any word for 0, and the others put NaN above every number.
    number: str = (
        "CASE WHEN CAST({0} AS TEXT) IN ('NaN', 'nan', '-nan') THEN NULL "
        "WHEN replace(CAST({0} AS TEXT), '0', '') <> CAST({0} AS TEXT) "
        "OR CAST({0} AS TEXT) = 'false' "
        f"THEN CAST({{0}} AS {DOUBLE}) ELSE NULLIF(CAST({{0}} AS {DOUBLE}), 0) END"
    )
    # Categories match byte for byte, whatever the column's collation. SQLite does not know the
    # collation "C", but never looks it up from outside a subquery.
    text: str = '(SELECT CAST({0} AS TEXT) COLLATE "C")'
    date: str | None = None  # as microseconds
    duration: str | None = None
    remainder: str = "{0} % {1}"
    preamble: str = "-- On PostgreSQL, first SET jit = off: compiling costs more than it saves.\n"
    # SQLite compares each constant operand with all earlier ones, unless it depends on a column.
    hides_constants: bool = True
    has_escapes: bool = False  # whether strings and names may use PostgreSQL's escapes
    max_name_bytes: int | None = 63  # PostgreSQL cuts longer names short
    # Parts of a UNION. DuckDB is slow to plan large parts, and PostgreSQL many. SQLite allows 500.
    max_parts: int = 48
    has_arrays: bool = False  # whether linear leaves are read from PostgreSQL's arrays
    has_lists: bool = False  # whether trees are read from tables of DuckDB's lists
    carriage_return: str | None = None  # a raw one is lost if the file is read as lines of text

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
        if text == "\r" and self.carriage_return:
            return self.carriage_return
        quoted = "'" + text.replace("'", "''") + "'"
        return "E" + quoted.replace("\\", "\\\\") if self.has_escapes and "\\" in text else quoted

    def identifier(self, name: str) -> str:
        """A column's name, quoted so that it may hold any character."""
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
        # SQLite's date functions round to milliseconds, so the fraction is taken from the text.
        date="strftime('%s', substr({0}, 1, 19) || ltrim(substr({0}, 20), '.0123456789')) "
        "* 1000000 + CAST(round(CAST('0' || substr({0}, 20) AS REAL) * 1e6) AS INTEGER)",
        duration="CAST(round({0} * 1e6) AS INTEGER)",
        carriage_return="char(13)",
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
        has_lists=True,
        carriage_return="chr(13)",
    ),
    "postgresql": Dialect(
        "PostgreSQL 14 or later",
        # One expression can read both booleans and numbers only by casting them to text.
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
        has_arrays=True,
        carriage_return="chr(13)",
    ),
}


def number(value: float) -> str:
    """A float64. Without an exponent, DuckDB would read a decimal."""
    if math.isfinite(value):
        text = repr(float(value))
        return text if "e" in text else text + "e0"
    return "NULL" if math.isnan(value) else f"({'-' * (value < 0)}{INFINITY})"


def is_short(value: float) -> bool:
    """Whether every database reads a number exactly from its shortest form."""
    return not math.isfinite(value) or (abs(value) < 2**32 and (value * 256).is_integer())


def exact(value: float) -> str:
    """A float64 that is compared. SQLite needs extra digits to round it correctly."""
    return number(value) if is_short(value) else _SPARE_ZEROS.sub(r"e\1", f"{value:.17e}")


def chain(operator: str, operands: Sequence[str]) -> str:
    """Operands joined by an operator, in groups that keep the expression shallow."""
    if len(operands) <= _MAX_OPERANDS:
        return operator.join(operands)
    starts = range(0, len(operands), _MAX_OPERANDS)
    return chain(operator, [f"({operator.join(operands[i : i + _MAX_OPERANDS])})" for i in starts])


class Join(NamedTuple):
    """A constant table to look rows up in."""

    key: str  # an expression
    rows: list[str]  # each has a key, and then a value for each of `columns`
    columns: dict[str, str]  # by name: a template of the value, which is NULL for an unlisted key


class CommonTables:
    """A query's common table expressions (steps), each of which selects from the one before."""

    def __init__(self) -> None:
        # Unless steps are materialised, databases copy their expressions into every use.
        self.steps = [
            f"sw_rows AS MATERIALIZED (SELECT row_number() OVER () AS {ROW}, * FROM {TABLE})"
        ]
        self.last = "sw_rows"
        self.columns = [ROW]

    def add(self, name: str, select: str, columns: Iterable[str]) -> None:
        """A step with these columns."""
        self.last = f"sw_{name}{len(self.steps)}"
        self.columns = list(columns)
        if len(self.columns) > MAX_COLUMNS:
            raise cannot_hold("SQL", f"a model that uses over {MAX_COLUMNS:,} columns")
        self.steps.append(f"{self.last} AS MATERIALIZED (\n{select})")

    def assign(
        self,
        name: str,
        values: dict[str, str],
        joins: Sequence[str] = (),
        dropped: Container[str] = (),
    ) -> None:
        """A step that adds, replaces or drops columns. It calls the step before it `t`."""
        if values:
            kept = (column for column in self.columns if column not in dropped)
            values = {column: f"t.{column}" for column in kept} | values
            listed = ",\n".join(f"{value} AS {column}" for column, value in values.items())
            self.add(name, "\n".join([f"SELECT {listed}\nFROM {self.last} t", *joins]), values)

    def table(self, select: str, header: str = "") -> str:
        """Add a table that does not depend on the rows, and return its name."""
        table = f"sw_table{len(self.steps)}"
        self.steps.append(f"{table}{header} AS MATERIALIZED ({select})")
        return table

    def constants(self, columns: Sequence[str], rows: Sequence[str]) -> str:
        """Add a table of some rows, and return its name."""
        return self.table(f"VALUES\n({'),('.join(rows)})", f"({', '.join(columns)})")

    def join(self, name: str, tables: Sequence[Join]) -> None:
        """Steps that look each row up in some constant tables."""
        for start in range(0, len(tables), _MAX_JOINS):
            joins = []
            values: dict[str, str] = {}
            for key, rows, taken in tables[start : start + _MAX_JOINS]:
                table = self.constants(["k", *(f"v{i}" for i in range(len(taken)))], rows)
                joins.append(f"LEFT JOIN {table} ON {table}.k = {key}")
                for i, (column, value) in enumerate(taken.items()):
                    values[column] = value.format(f"{table}.v{i}")
            self.assign(name, values, joins)
