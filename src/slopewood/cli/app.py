"""The commands and their flags. Each imports its work only when it runs, to keep help quick."""

import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import slopewood as sw
from slopewood.cli import basic
from slopewood.cli.options import Group, Sectioned, with_groups
from slopewood.cli.roles import Inputs, Roles
from slopewood.errors import UsageError
from slopewood.formats.names import FORMATS, SUFFIXES
from slopewood.tables.options import Reading

ModelFile = Annotated[
    Path, Argument(metavar="MODEL", help="A slopewood, XGBoost or LightGBM model file.")
]
TableFile = Annotated[
    Path,
    Argument(metavar="TABLE", help="A CSV, TSV, Parquet or xlsx file, or a folder of Parquet."),
]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .parquet or .xlsx file to write."),
]
Keep = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A column to copy as it is. Repeatable.")
]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Threads. [default: all usable cores]")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def fit(
    table: TableFile,
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The model file. [default: TABLE.slope]"),
    ] = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="regression, classification, ranking, survival or distribution. "
            "[default: inferred]",
        ),
    ] = None,
    additive: Annotated[
        bool, Option("--additive", help="Fit a sum of one curve a column, and some pairs.")
    ] = False,
    holdout: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Rows that score a trial fit, before the fit to all rows; 0 skips it. "
            "[default: 0.2]",
        ),
    ] = None,
    test: Annotated[
        Path | None, Option(metavar="TABLE", help="Score on this table, and make no trial fit.")
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Fit on this Dask cluster, with no trial unless --holdout is given.",
        ),
    ] = None,
    report: Report = None,
    as_json: Json = False,
    roles: Roles,
    inputs: Inputs,
    reading: Reading,
    settings: dict[str, Any],
) -> None:
    """Fit a model, score it on held-out rows and save it."""
    from slopewood.cli import fitting

    request = fitting.Request(
        table, output, report, task, additive, holdout, test, scheduler, roles, inputs, reading
    )
    fitting.run(request, settings, as_json)


def predict(
    model: ModelFile,
    table: TableFile,
    *,
    output: Output = None,
    keep: Keep = None,
    interval: Annotated[
        float | None,
        Option(metavar="LEVEL", help="Add bounds that hold this share of the truths, such as 0.9."),
    ] = None,
    n_jobs: Jobs = None,
    as_json: Json = False,
    reading: Reading,
) -> None:
    """Predict every row of a table, however large, in order."""
    from slopewood.cli import predicting, streaming

    job = streaming.Job(model, table, output, keep or [], n_jobs, reading)
    predicting.run(job, interval, as_json)


def evaluate(
    model: ModelFile,
    table: TableFile,
    *,
    metric: Annotated[
        list[str] | None, Option(metavar="NAME", help="A further metric. Repeatable.")
    ] = None,
    report: Report = None,
    n_jobs: Jobs = None,
    as_json: Json = False,
    roles: Roles,
    reading: Reading,
) -> None:
    """Score a model on a table that has the target."""
    from slopewood.cli import evaluating

    evaluating.run(model, table, roles, reading, metric or [], report, n_jobs, as_json)


def explain(
    model: ModelFile,
    table: TableFile,
    *,
    output: Output = None,
    keep: Keep = None,
    row: Annotated[
        int | None, Option(metavar="N", help="Explain only the row with this number in the file.")
    ] = None,
    n_jobs: Jobs = None,
    as_json: Json = False,
    reading: Reading,
) -> None:
    """Show which columns drive the predictions; with -o, for every row."""
    from slopewood.cli import explaining, streaming

    explaining.run(streaming.Job(model, table, output, keep or [], n_jobs, reading), row, as_json)


def check(
    model: ModelFile,
    table: TableFile,
    *,
    strict: Annotated[
        bool, Option("--strict", help="Exit with status 1 if anything is found.")
    ] = False,
    as_json: Json = False,
    reading: Reading,
) -> int:
    """List what in a table lies outside the training data."""
    from slopewood.cli import checking, streaming

    is_ok = checking.run(streaming.Job(model, table, None, [], None, reading), as_json)
    return int(strict and not is_ok)


def export(
    model: ModelFile,
    output: Annotated[Path, Argument(metavar="FILE", help=f"Ends in {', '.join(SUFFIXES)}.")],
    *,
    format: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(FORMATS)}. [default: by suffix]")
    ] = None,
    verify: Annotated[
        Path | None,
        Option(metavar="TABLE", help="First run the export on these rows, and compare."),
    ] = None,
    connection: Annotated[
        str | None, Option(metavar="URI", help="The server on which postgresql is verified.")
    ] = None,
    as_json: Json = False,
    reading: Reading,
) -> None:
    """Write a model as ONNX, SQL, C, or an XGBoost or LightGBM file."""
    from slopewood.cli import exporting

    exporting.run(model, output, format, verify, connection, reading, as_json)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(sw.__version__)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Gradient boosting for any table as it is: from a file to predictions."""


def _build(settings: Group) -> typer.Typer:
    groups = {
        "roles": Group.of(Roles, "Columns"),
        "inputs": Group.of(Inputs, "Columns"),
        "reading": Group.of(Reading, "Reading the table"),
        "settings": settings,
    }
    context = {"help_option_names": ["--help", "-h"], "max_content_width": 100}
    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=context)
    app.callback()(_options)
    for function in (fit, predict, evaluate, explain, check, export):
        app.command(cls=Sectioned)(with_groups(function, groups))
    for name, meaning in basic.COMMANDS.items():  # only listed here; `main` runs them
        app.command(name, help=meaning)(lambda: None)
    return app


@contextmanager
def _tidy_process() -> Iterator[None]:
    """Being terminated removes half-written files, and warnings come last, a line each."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        from slopewood.cli import settings, terminal

        message = message.replace("X holds", "the table holds").replace("check(X)", "`check`")
        message = message.removesuffix(" This warning comes once for each column.")
        terminal.tell(f"Warning: {settings.as_flags(message)}")


def _hint(message: str) -> str:
    from slopewood.config.declaration import RENAMED

    flag = message.partition("No such option: --")[2].split(" ")[0].replace("-", "_")
    for ours, theirs in RENAMED.items():
        if flag in theirs.split():
            return f"--{flag} is another library's parameter; use --{ours}.".replace("_", "-")
    return message


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    arguments = arguments or ["--help"]
    flags = Group([], dict)
    if arguments[0] == "fit":
        from slopewood.cli import settings  # which imports NumPy

        flags = settings.flags()
        arguments = settings.spell_out_switches(arguments)
    command = typer.main.get_command(_build(flags))
    try:
        with _tidy_process():
            return command.main(arguments, "slopewood", standalone_mode=False) or 0
    except typer.TyperException as error:
        raise UsageError(_hint(error.format_message())) from None
