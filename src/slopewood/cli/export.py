"""`slopewood export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slopewood.cli import terminal
from slopewood.cli.files import Job, OpenJob, check_outputs, load_model
from slopewood.cli.messages import naming_rows
from slopewood.errors import UsageError
from slopewood.formats.export import choose_format
from slopewood.tables.options import Conventions, Reading


@contextmanager
def _naming_missing_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:  # each format's library is optional
        package = ".[onnx]" if "onnx" in str(error.name) else error.name
        raise UsageError(f'this export needs {error.name}: pip install "{package}"') from None


def _input_notes(trained: Conventions) -> Iterator[str]:
    """An export takes values, not cells, so its user must do what the reader did."""
    if trained.missing:
        words = ", ".join(map(repr, trained.missing))
        yield f"Training took {words} as missing; give the export missing values in their place."
    if percents := [name for name, symbol in trained.symbols.items() if symbol == "%"]:
        yield f"Give the export fractions for {', '.join(map(repr, percents))}: 0.12 for 12%."


def run(
    model: Path,
    output: Path,
    format: str | None,
    verify: Path | None,
    connection: str | None,
    reading: Reading,
    as_json: bool,
) -> None:
    """Write a model in another format, if it passes any verification."""
    check_outputs([output], [model, verify])
    format = choose_format(output, format)
    if (connection is not None) != (format == "postgresql" and verify is not None):
        raise UsageError(
            "--connection is needed to verify --format postgresql, and has no other use."
        )
    result: dict[str, object] = {"output": output, "format": format}
    if verify is None:
        if reading != Reading():
            raise UsageError("the flags for reading a table need --verify.")
        estimator = load_model(model, None)
        with _naming_missing_packages():
            estimator.export(output, format)
        summary = f"Wrote {output}"
    else:
        opened = OpenJob(Job(model, verify, reading))
        estimator = opened.estimator
        whole = opened.whole()
        with _naming_missing_packages(), naming_rows(verify, whole.rows):
            worst = estimator.export(output, format, whole.frame, connection)
        opened.log_notes()
        result |= {"verified_rows": len(whole.rows), "largest_error": worst}
        summary = (
            f"Wrote {output}. On {len(whole.rows):,} rows, it differs from the model by at most "
            f"{worst:.1e} of the raw scores' standard deviation."
        )
    terminal.log(*_input_notes(Conventions.from_json(estimator.model_.reading)))
    if as_json:
        terminal.show_json(result)
    else:
        terminal.show(summary)
