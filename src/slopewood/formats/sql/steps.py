"""A query's common table expressions."""

from collections.abc import Iterable, Sequence

from slopewood.formats.inputs import cannot_hold

TABLE = "input"
ROW = "sw_row"
MOST_COLUMNS = 1600  # in a step; PostgreSQL allows 1,664 and SQLite 2,000
_MOST_JOINS = 32  # in a step; SQLite allows 64 tables


class Steps:
    """Steps, each a table that follows from the one before. Its columns have fixed names."""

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
        if len(self.columns) > MOST_COLUMNS:
            raise cannot_hold("SQL", f"a model that uses over {MOST_COLUMNS:,} columns")
        self.steps.append(f"{self.last} AS MATERIALIZED (\n{select})")

    def assign(self, name: str, values: dict[str, str], joins: Sequence[str] = ()) -> None:
        """A step that adds or replaces some columns. The table before is `t`."""
        if values:
            values = {column: f"t.{column}" for column in self.columns} | values
            listed = ",\n".join(f"{value} AS {column}" for column, value in values.items())
            self.add(name, "\n".join([f"SELECT {listed}\nFROM {self.last} t", *joins]), values)

    def join(self, name: str, tables: list[tuple[str, list[str], dict[str, str]]]) -> None:
        """Steps that look rows up: a key, rows that begin with one, and columns from `{0}`."""
        for start in range(0, len(tables), _MOST_JOINS):
            joins = []
            values: dict[str, str] = {}
            for key, rows, taken in tables[start : start + _MOST_JOINS]:
                table = f"sw_table{len(self.steps)}"
                names = ", ".join(["k", *(f"v{i}" for i in range(len(taken)))])
                self.steps.append(
                    f"{table}({names}) AS MATERIALIZED (VALUES\n({'),('.join(rows)}))"
                )
                joins.append(f"LEFT JOIN {table} ON {table}.k = {key}")
                for i, (column, value) in enumerate(taken.items()):
                    values[column] = value.format(f"{table}.v{i}")
            self.assign(name, values, joins)
