"""The library's errors and warnings, in terms of flags and of a file's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from slopewood.errors import ColumnTypeError, DataError, Message, Reference, UsageError
from slopewood.tables.options import flag_of

# The arguments of Python's methods that have no flag of the same name.
_ARGUMENTS = {
    "X": "the table",
    "y": "the target",
    "sample_weight": "the weight",
    "start_margin": "start_margin (only in Python)",
    "eval_set": "eval_set (only in Python)",
    "eval_group": "eval_group",
    "level": "--interval",
}


def printable(text: str) -> str:
    """Text that cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def flag_text(name: str, setting: str = "") -> str:
    """A parameter as it is typed, perhaps with a value that is written as in Python."""
    if setting == "False":
        return flag_of(f"no_{name}")
    value = "" if setting == "True" else "none" if setting == "None" else setting.strip("'")
    return f"{_ARGUMENTS.get(name) or flag_of(name)} {value}".rstrip()


def _as_flag(reference: Reference) -> str | Reference:
    is_parameter = reference.kind == "parameter"
    return flag_text(reference.value, reference.setting) if is_parameter else reference


def describe(problem: Exception | str) -> str:
    """An error or warning as one line."""
    if isinstance(problem, OSError) and problem.filename:
        return printable(f"{problem.filename}: {problem.strerror}.")
    return printable(Message.joined(problem).replacing(_as_flag).replace("\n", " "))


@contextmanager
def naming_rows(path: object, rows: Any, targets: Sequence[str] = ()) -> Iterator[None]:
    """Make errors about data name the file, its `targets`, and its own numbers of the `rows`."""

    def name_target(reference: Reference) -> str | Reference:
        is_target = targets and reference == Reference("parameter", "y")
        return f"the target {' and '.join(map(repr, targets))}" if is_target else reference

    try:
        yield
    except (DataError, ColumnTypeError) as error:
        text = error.renumbered(rows).message.replacing(name_target)
        raise UsageError.of("{}: {}", path, text) from None
