"""The commands and their flags. A command's module is imported only when it runs."""

import argparse
import difflib
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, get_args

import slopewood as sw
from slopewood.cli.roles import Inputs, Roles
from slopewood.errors import UsageError
from slopewood.formats.names import FORMATS, SUFFIXES
from slopewood.tables.options import Reading, flag_of

_EXTRA = ("rich", "polars", "fastexcel", "xlsxwriter", "matplotlib", "charset_normalizer")
# The flags of a dataclass are gathered into one argument of the command.
_GROUPS: dict[str, tuple[Any, str]] = {
    "roles": (Roles, "columns that are not inputs"),
    "inputs": (Inputs, "input columns"),
    "reading": (Reading, "reading the table"),
}


class _Parser(argparse.ArgumentParser):
    """Raises errors rather than exiting, and lets a value begin with a dash."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # For each flag, whether it takes the word that follows as its value.
        self.takes: dict[str, Callable[[str], bool]] = {}
        self.switches: set[str] = set()  # the flags whose value may be left out

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def file(self, name: str, meaning: str) -> None:
        """Add a path that is given by position."""
        self.add_argument(name, metavar=name.upper(), type=Path, help=meaning)
        self.usage = f"{self.usage or '%(prog)s [options]'} {name.upper()}"

    def flag(self, names: str, metavar: str, meaning: str, to: Any = None, **options: Any) -> None:
        """Add a flag, perhaps `to` a section of the help. One without a `metavar` has no value."""
        options |= {"metavar": metavar} if metavar else {"action": "store_true"}
        (to or self).add_argument(*names.split(), help=meaning.replace("%", "%%"), **options)
        self.takes |= dict.fromkeys(names.split(), lambda _: bool(metavar))

    def attach_values(self, arguments: Sequence[str]) -> Iterator[str]:
        """Join each flag to its value, as argparse would take a value like -1,0,1 for a flag."""
        words = deque(arguments)
        while words and words[0] != "--":
            word = words.popleft()
            if word in self.takes and words and self.takes[word](words[0]):
                word += f"={words.popleft()}"
            elif word in self.switches:  # or it would take the table's name for its value
                word += "=true"
            elif word.startswith("--") and word.partition("=")[0] not in {*self.takes, "--help"}:
                raise UsageError(self._unknown(word.partition("=")[0], " ".join(arguments)))
            yield word
        yield from words

    def _unknown(self, flag: str, command: str) -> str:
        from slopewood.config.names import counterpart

        loss = re.search(r"--loss[= ](\w+)", command)
        ours = flag_of(counterpart(flag[2:].replace("-", "_"), loss and loss[1]).partition("=")[0])
        if ours in self.takes:
            return f"{flag} is another library's parameter; use {ours}."
        close = difflib.get_close_matches(flag, self.takes, n=1)
        return f"unknown flag {flag}." + (f" Did you mean {close[0]}?" if close else "")


def _add_group(parser: _Parser, name: str) -> None:
    group, title = _GROUPS[name]
    section = parser.add_argument_group(title)
    for field in (field for field in fields(group) if field.metadata):
        meaning = field.metadata["meaning"]
        options: dict[str, Any] = {"default": argparse.SUPPRESS}
        options |= {"type": int} if int in get_args(field.type) else {}
        if field.default == ():
            meaning, options = f"{meaning} Repeatable.", options | {"action": "append"}
        parser.flag(flag_of(field.name), field.metadata["metavar"], meaning, section, **options)
    parser.set_defaults(**{name: group})


def _add_shared(parser: _Parser, *names: str) -> None:
    """Add the arguments that several commands have."""
    for name in names:
        if name == "model":
            parser.file(name, "A slopewood, XGBoost or LightGBM model.")
        elif name == "table":
            parser.file(name, "A CSV, TSV, Parquet or xlsx file, or a folder of Parquet files.")
        elif name == "output":
            parser.flag(
                "-o --output",
                "FILE",
                "A .csv, .tsv, .parquet, .xlsx or .json file to write.",
                type=Path,
            )
            parser.flag(
                "--keep",
                "COLUMN",
                "A column to copy to the output. Repeatable.",
                action="append",
                default=[],
            )
        elif name == "report":
            parser.flag("--report", "FILE", "Write a self-contained HTML report.", type=Path)
        elif name == "n_jobs":
            parser.flag("--n-jobs", "N", "Number of threads. Default: all usable cores.", type=int)
        elif name == "json":
            parser.flag("--json", "", "Print the result as JSON.", dest="as_json")
        else:
            _add_group(parser, name)


def _fit(parser: _Parser) -> None:
    """Fit a model, score it on held-out rows and save it."""
    from slopewood.cli import settings  # which imports NumPy

    parser.flag("-o --output", "FILE", "The model file. Default: TABLE.slope.", type=Path)
    tasks = "regression, classification, ranking, survival or distribution"
    parser.flag("--task", "NAME", f"{tasks}. Default: inferred from the target.")
    meaning = "Fit an explainable boosting machine: a sum of curves, one for each column."
    parser.flag("--additive", "", meaning, dest="is_additive")
    meaning = "The fraction of rows that scores a trial fit; 0 skips the trial. Default: 0.2."
    parser.flag("--holdout", "FRACTION", meaning, type=float)
    parser.flag("--test", "TABLE", "Score on this table, and make no trial fit.", type=Path)
    meaning = "Fit on this Dask cluster, with no trial fit unless --holdout is given."
    parser.flag("--scheduler", "ADDRESS", meaning)
    _add_shared(parser, "table", "report", "json", "roles", "inputs", "reading")
    section = parser.add_argument_group(
        "model parameters (--NAME alone is true, and --no-NAME is false)"
    )
    for name, setting in settings.SETTINGS.items():
        flag = flag_of(name)
        options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        metavar = "[VALUE]" if setting.is_switch else "VALUE"
        parser.flag(flag, metavar, setting.describe(), section, action="append", **options)
        if setting.is_switch:
            negative = flag_of(f"no_{name}")
            parser.add_argument(
                negative, action="append_const", const="false", help=argparse.SUPPRESS, **options
            )
            parser.switches.add(flag)
            parser.takes |= {flag: setting.is_value, negative: lambda _: False}


def _predict(parser: _Parser) -> None:
    """Predict every row of a table, however large, in order."""
    meaning = "Add prediction intervals or sets with this coverage, such as 0.9."
    parser.flag("--interval", "LEVEL", meaning, type=float, dest="level")
    _add_shared(parser, "model", "table", "output", "n_jobs", "json", "reading")


def _evaluate(parser: _Parser) -> None:
    """Score a model on a table that has the target."""
    parser.flag(
        "--metric",
        "NAME",
        "Another metric to report. Repeatable.",
        action="append",
        default=[],
        dest="metrics",
    )
    _add_shared(parser, "model", "table", "report", "n_jobs", "json", "roles", "reading")


def _explain(parser: _Parser) -> None:
    """Show which columns drive the predictions; with -o, for every row."""
    parser.flag("--row", "N", "Explain only the row with this number in the file.", type=int)
    _add_shared(parser, "model", "table", "output", "n_jobs", "json", "reading")


def _check(parser: _Parser) -> None:
    """List the values in a table that lie outside the training data."""
    parser.flag("--strict", "", "Exit with status 1 if anything is found.", dest="is_strict")
    _add_shared(parser, "model", "table", "json", "reading")


def _export(parser: _Parser) -> None:
    """Write a model as ONNX, SQL, C, or an XGBoost or LightGBM file."""
    _add_shared(parser, "model", "json", "reading")
    parser.file("output", f"A file that ends in {', '.join(SUFFIXES)}.")
    parser.flag("--format", "NAME", f"{', '.join(FORMATS)}. Default: by the file's suffix.")
    meaning = "First run the export on these rows, and compare it with the model."
    parser.flag("--verify", "TABLE", meaning, type=Path)
    parser.flag("--connection", "URI", "The server on which postgresql is verified.")


def _rating(parser: _Parser) -> None:
    """Write an additive model's rating table: every cell, with its value and band."""
    _add_shared(parser, "model", "json")
    meaning = "An .xlsx, .csv, .tsv, .parquet or .json file to write."
    parser.flag("-o --output", "FILE", meaning, type=Path)
    meaning = "The confidence level of the bands. Default: 0.95."
    parser.flag("--interval", "LEVEL", meaning, type=float, dest="level")


def _demo(parser: _Parser) -> None:
    """Fit, score and save a model on a real table."""
    parser.flag("-o --output", "FILE", "The model file.", type=Path, default="slopewood-demo.slope")


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"must be a number from 1 to 65535; got {text!r}")
    return int(text)


def _playground(parser: _Parser) -> None:
    """Open an interactive lecture on boosting."""
    parser.flag("--port", "N", "The port to listen on. Default: 8000.", type=_port, default=8000)
    parser.flag("--no-browser", "", "Only print the address.")
    parser.flag("--edit", "", "Edit a copy of the lesson's code.")


def _warmup(parser: _Parser) -> None:
    """Compile every kernel now, as when building an image."""


_NEED_EXTRA = (_fit, _predict, _evaluate, _explain, _check, _export, _rating)
_COMMANDS = {add.__name__[1:]: add for add in (*_NEED_EXTRA, _demo, _playground, _warmup)}


def _run(command: str, values: dict[str, Any]) -> int | None:
    if command == "playground":
        from slopewood.playground.launch import launch

        return launch(values["port"], not values["no_browser"], values["edit"])
    for name in _GROUPS.keys() & values.keys():
        given = [field.name for field in fields(values[name]) if field.name in values]
        values[name] = values[name](**{field: values.pop(field) for field in given})
    return import_module(f"slopewood.cli.{command}").run(**values)


def parse(arguments: Sequence[str]) -> Callable[[], int | None]:
    """The command that some arguments ask for. It returns its exit status, or None for 0."""
    name, *rest = arguments or ["--help"]
    parser = _Parser(prog="slopewood", description=sw.__doc__)
    parser.add_argument("--version", action="version", version=sw.__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    parsers = {
        command: commands.add_parser(command, help=add.__doc__, description=add.__doc__)
        for command, add in _COMMANDS.items()
    }
    if name in _COMMANDS:
        if _COMMANDS[name] in _NEED_EXTRA and not all(map(find_spec, _EXTRA)):
            raise UsageError(f'{name} needs the cli extra: pip install ".[cli]"')
        # Only this command's flags are declared, which keeps the others' help quick.
        _COMMANDS[name](parsers[name])
        rest = [*parsers[name].attach_values(rest)]
    return partial(_run, name, vars(parser.parse_args([name, *rest])))
