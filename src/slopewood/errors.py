"""The errors that slopewood raises, and messages that know what they refer to.

The command line calls a parameter by its flag, and a cluster's worker sees only some of the rows.
So a message keeps the rows, columns and parameters that it mentions, and can be worded again.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from string import Formatter
from typing import Any, NamedTuple, Self


class Reference(NamedTuple):
    """Something that a message mentions."""

    kind: str  # "row", "column", "parameter" or "eval_set"
    value: Any  # its position or name
    setting: str = ""  # for a parameter, a value as it is written in Python

    def __str__(self) -> str:
        if self.kind == "column":
            return repr(self.value)
        return f"{self.value}={self.setting}" if self.setting else str(self.value)


class Message(str):
    """Text that is joined from `parts`, each of which is a string or a `Reference`."""

    parts: tuple[str | Reference, ...]

    @classmethod
    def joined(cls, *parts: object) -> "Message":
        """Join some parts. Messages and errors among them keep their references."""
        flat = tuple(piece for part in parts for piece in _parts_of(part))
        text = cls("".join(map(str, flat)))
        text.parts = flat
        return text

    def first(self, kind: str) -> Any:
        """The first row, column, parameter or evaluation set that is mentioned, or None."""
        return next(
            (p.value for p in self.parts if not isinstance(p, str) and p.kind == kind), None
        )

    def replacing(self, change: Callable[[Reference], str | Reference]) -> "Message":
        """The same message, with each reference replaced by what `change` returns for it."""
        return self.joined(
            *(part if isinstance(part, str) else change(part) for part in self.parts)
        )


def _parts_of(part: object) -> tuple[str | Reference, ...]:
    if isinstance(part, Exception) and len(part.args) == 1 and isinstance(part.args[0], Message):
        part = part.args[0]
    if isinstance(part, Message):
        return part.parts
    return (part if isinstance(part, Reference) else str(part),)


def message(template: str, /, *values: object, **references: Any) -> Message:
    """Fill in a template as `str.format` does, and remember what it mentions.

    `{}` takes the next of `values`. `{row}`, `{column}`, `{parameter}` and `{eval_set}` take the
    keyword argument of that name. Any other name is that of a parameter, and may have a value.

    Examples
    --------
    >>> text = message("{loss:'gamma'} needs {}, but row {row} is {}.", "a positive y", -1, row=7)
    >>> text, text.first("parameter"), text.first("row")
    ("loss='gamma' needs a positive y, but row 7 is -1.", 'loss', 7)
    """
    formatter, positions = Formatter(), count()

    def parts(template: str) -> Iterator[object]:
        for text, name, spec, conversion in formatter.parse(template):
            yield text
            if name == "":
                value = formatter.convert_field(values[next(positions)], conversion)
                yield format(value, spec) if spec else value
            elif name is not None:
                setting = "".join(map(str, parts(spec or "")))
                kind, value = (
                    (name, references[name]) if name in references else ("parameter", name)
                )
                yield Reference(kind, int(value) if kind == "row" else value, setting)

    return Message.joined(*parts(template))


def parameter_text(name: str, setting: str = "") -> Message:
    """A parameter or argument as a message calls it, perhaps with its value."""
    return Message.joined(Reference("parameter", name, setting))


@lru_cache(maxsize=4096)  # every read of a column prepares this, in case of an error
def column_text(name: str) -> Message:
    """A column as a message calls it."""
    return Message.joined("column ", Reference("column", name))


class InputError(ValueError):
    """Bad input. `row`, `column` and `parameter` say where it is, or are None."""

    @classmethod
    def of(cls, template: str, /, *values: object, **references: Any) -> Self:
        """The error with a `message`. A user's text goes in `values`, never in the template."""
        return cls(message(template, *values, **references))

    def renumbered(self, rows: Any) -> Self:
        """The same error, in which row `i` is called `rows[i]`."""

        def renumber(reference: Reference) -> Reference:
            is_row = reference.kind == "row" and reference.value < len(rows)
            return reference._replace(value=int(rows[reference.value])) if is_row else reference

        return type(self)(self.message.replacing(renumber))

    @property
    def message(self) -> Message:
        """The text, with what it mentions."""
        return Message.joined(self)

    @property
    def row(self) -> int | None:
        """The position of the row at fault, counted from 0."""
        return self.message.first("row")

    @property
    def column(self) -> str | None:
        """The name of the column at fault."""
        return self.message.first("column")

    @property
    def parameter(self) -> str | None:
        """The name of the parameter or argument at fault, such as "max_depth" or "y"."""
        return self.message.first("parameter")


class ParameterError(InputError, TypeError):
    """A parameter is unknown, out of range or in conflict with another."""


class DataError(InputError):
    """A table, target or weight holds something that cannot be used."""


class ColumnTypeError(InputError, TypeError):
    """A column is of a type that cannot be used, or not the type it had in training."""


class ModelFileError(InputError):
    """A model file is damaged, foreign or too new, or a model cannot be saved or exported."""


class UsageError(InputError):
    """Something in a command or its files that the user can correct."""


class ClusterError(RuntimeError):
    """There is no cluster, or it lost a worker."""


class DeviceError(RuntimeError):
    """There is no usable GPU, or it has too little memory."""
