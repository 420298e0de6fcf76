"""Looking into strings in SQL, with only the functions that all three databases share."""

from collections.abc import Mapping

from slopewood._runtime.arrays import Floats
from slopewood.formats.sql.dialects import DOUBLE, CommonTables, Dialect, exact
from slopewood.model.date_strings import MARKS, N_RUNS
from slopewood.model.text import Substrings

_REPLACEMENTS_PER_STEP = 12  # SQLite's parser may take only about 30 nested calls
_DIGITS = "'0123456789'"
# All that a date may have between its digits. The databases have no way to trim all but digits.
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_BETWEEN_DIGITS = f" ,/{MARKS}年月日{_LETTERS}{_LETTERS.upper()}"


class SqlStrings:
    """Adds steps to a query whose column `x3` holds the raw strings of the model's column 3."""

    def __init__(self, query: CommonTables, dialect: Dialect) -> None:
        self._query, self._literal = query, dialect.literal

    def normalise(self, columns: list[int], replacements: Mapping[str, str]) -> None:
        """Add each column's normalised text."""
        texts = {f"text{column}": f"' ' || x{column} || ' '" for column in columns}
        # The last three leave one space of each run. No < or > is left by then.
        pairs = [*replacements.items(), (" ", "<>"), ("><", ""), ("<>", " ")]
        for start in range(0, len(pairs), _REPLACEMENTS_PER_STEP):
            for old, new in pairs[start : start + _REPLACEMENTS_PER_STEP]:
                arguments = f"{self._literal(old)}, {self._literal(new)}"
                texts = {name: f"replace({text}, {arguments})" for name, text in texts.items()}
            self._query.assign("normalised", texts)
            texts = {name: name for name in texts}

    def length(self, column: int) -> str:
        """The length of a normalised text."""
        return f"CAST(length(text{column}) AS {DOUBLE})"

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> str:
        """The total weight of the substrings that a normalised text has."""
        pairs = zip(map(self._literal, substrings), map(exact, weights.tolist()), strict=True)
        table = self._query.constants(["k", "v"], [*map(",".join, pairs)])
        has_it = f"replace(t.text{column}, {table}.k, '') <> t.text{column}"
        return f"(SELECT coalesce(sum(CAST({table}.v AS {DOUBLE})), 0) FROM {table} WHERE {has_it})"

    def digit_runs(self, column: int) -> list[tuple[str, str, str]]:
        """Peel the runs of digits off a raw string, one in each step. See `DigitRun`."""
        before, runs = f"x{column}", []
        for run in range(N_RUNS):
            digits, mark = f"digits{run}", f"mark{run}"
            start = f"ltrim({before}, {self._literal(_BETWEEN_DIGITS)})"
            rest = f"ltrim({start}, {_DIGITS})"
            previous = f"substr(' ' || {before}, length({before}) - length({start}) + 1, 1)"
            whens = (f"WHEN {self._literal(text)} THEN {n}" for n, text in enumerate(MARKS, 1))
            self._query.assign(
                "digits",
                {
                    digits: f"substr({start}, 1, length({start}) - length({rest}))",
                    mark: f"CASE {previous} {' '.join(whens)} ELSE 0 END",
                    "rest": rest,
                },
            )
            before = "t.rest"
            value = f"CAST('0' || {digits} AS {DOUBLE})"
            runs.append((value, f"(CAST('1' || {digits} AS {DOUBLE}) - {value})", mark))
        return runs
