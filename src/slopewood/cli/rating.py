"""`slopewood rating`."""

from pathlib import Path

from slopewood.cli import terminal
from slopewood.cli.files import check_outputs, load_model
from slopewood.cli.writers import choose_writer
from slopewood.errors import UsageError


def run(model: Path, output: Path | None, level: float | None, as_json: bool) -> None:
    """Write an additive model's rating table."""
    check_outputs([output], [model])
    write = choose_writer(output, as_json)
    estimator = load_model(model, None)
    if not hasattr(estimator, "rating_table"):
        raise UsageError(f"{model} has no rating table; fit it with --additive.")
    table = estimator.rating_table(level, backend="polars").fill_nan(None)
    write([table])
    if output and as_json:
        terminal.show_json({"output": output, "rows": len(table)})
    elif output:
        terminal.show(f"Wrote {len(table):,} cells to {output}")
