"""The options for reading a file, the questions that they answer, and what a model remembers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from slopewood.errors import UsageError


def is_encoding(name: str) -> bool:
    """Whether Python knows a text encoding of this name."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def is_separator(text: str) -> bool:
    """Whether a character can stand between cells."""
    return len(text) == 1 and text.isascii() and text not in '"\r\n'


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


_IS_VALID = {
    "missing": _is_text_list,
    "unit": _is_text_list,
    "keep_totals": lambda value: value is True,
    "symbols": lambda value: isinstance(value, dict) and _is_text_list([*value.values()]),
    "separator": lambda value: isinstance(value, str) and is_separator(value),
    "decimal": lambda value: value in (".", ","),
    "dates": lambda value: value in ("dmy", "mdy", "ymd"),
    "encoding": lambda value: isinstance(value, str) and is_encoding(value),
}


def flag_of(name: str) -> str:
    """How a parameter is spelled on the command line."""
    return "--" + name.replace("_", "-")


def option(metavar: str, meaning: str, default: Any = None) -> Any:
    """Declare a field as a flag. A sequence may be given several times."""
    return field(default=default, metadata={"metavar": metavar, "meaning": meaning})


class Choice(NamedTuple):
    """One answer to a `Question`: it sets the field `option` of `Reading` to `value`."""

    label: str
    option: str
    value: Any


class Question(NamedTuple):
    """What is unclear about a file, in words that name no flag, and the possible answers."""

    text: str
    choices: Sequence[Choice]


class AmbiguityError(UsageError):
    """A file cannot be read until a question is answered.

    The message is `text` followed by `advice`, which names the command line's flags.
    """

    def __init__(self, text: str, advice: str, choices: Sequence[Choice] = ()) -> None:
        super().__init__(text + advice)
        self.question = Question(text + ".", choices)


class Assumption(str):
    """A note that the reader answered a question itself. It is built like `AmbiguityError`."""

    question: Question

    def __new__(cls, text: str, advice: str = "", choices: Sequence[Choice] = ()) -> Self:
        note = super().__new__(cls, text + advice)
        note.question = Question(text + ".", choices)
        return note


@dataclass(frozen=True)
class Conventions:
    """How a model's training table was written. `Model.reading` holds it as JSON."""

    # These describe the data, so they apply to every later file.
    missing: Sequence[str] = ()
    unit: Sequence[str] = ()
    keep_totals: bool = False
    symbols: Mapping[str, str] = field(default_factory=dict)  # currency or percent, by column
    # These describe the program that wrote the file, so they apply only where a later file is
    # ambiguous.
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None
    # Version 1 models were trained without currency, percent or error cells, and with `missing`
    # matched as text only. They keep reading files that way.
    is_version_1: bool = False

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> "Conventions":
        """Check and read what a model file holds."""
        if saved is None:
            return cls(is_version_1=True)
        for name, value in saved.items():
            if name not in _IS_VALID or not _IS_VALID[name](value):
                raise UsageError(
                    f"the model has a bad reading option, {name!r:.60}: {value!r:.60}. It is "
                    "damaged, or from a newer slopewood."
                )
        return cls(**saved)

    def to_json(self) -> dict[str, Any]:
        """The entries that are set."""
        return {name: value for name, value in asdict(self).items() if value}


@dataclass(frozen=True)
class Reading:
    """Options for reading a file. Each is needed only where the file is ambiguous."""

    separator: str | None = option("CHAR", "What stands between cells, such as ';' or tab.")
    decimal: str | None = option("point|comma", "The decimal mark, for numbers such as 1,234.")
    dates: str | None = option("dmy|mdy|ymd", "The order of day, month and year in 01/02/03.")
    encoding: str | None = option("NAME", "Such as cp1250, if not UTF-8, UTF-16 or Windows-1252.")
    sheet: str | None = option("NAME", "The workbook's sheet that holds the table.")
    header: int | None = option("ROW", "The row of column names. 0 is none: x0, x1 and so on.")
    skip_row: Sequence[int] = option("ROW", "A row to leave out, such as units or totals.", ())
    missing: Sequence[str] = option("TEXT", "A further spelling of a missing value.", ())
    unit: Sequence[str] = option("TEXT", "Text to remove from numbers, such as kg.", ())
    pad_rows: bool = option("", "Take the cells that a short row lacks as missing.", False)
    keep_totals: bool = option("", "Take rows that look like totals as data.", False)
    trained: Conventions = field(default_factory=Conventions)

    def following(self, trained: Conventions) -> "Reading":
        """These options, together with the conventions of a model's training table."""
        return replace(
            self,
            missing=[*dict.fromkeys([*trained.missing, *self.missing])],
            unit=[*dict.fromkeys([*trained.unit, *self.unit])],
            keep_totals=self.keep_totals or trained.keep_totals,
            trained=trained,
        )

    def answering(self, choices: Iterable[Choice]) -> "Reading":
        """These options with some choices applied. A choice that is a tuple adds to its option."""
        reading = self
        for _, name, value in choices:
            if isinstance(value, tuple):
                value = [*getattr(reading, name), *value]
            reading = replace(reading, **{name: value})
        return reading
