"""`slopewood explain`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from slopewood.cli import terminal
from slopewood.cli.files import Job, OpenJob
from slopewood.cli.messages import naming_rows
from slopewood.cli.writers import Frames, choose_writer
from slopewood.errors import UsageError
from slopewood.model.inspect import margin_name
from slopewood.tables.cells import sampled

_SAMPLE_ROWS = 2000


def _write_all(opened: OpenJob, write: Callable[[Frames], None]) -> dict[str, float]:
    """Write every row's values, and return their mean sizes."""
    totals: dict[str, float] = defaultdict(float)

    def compute(X: pl.DataFrame) -> dict[str, Any]:
        explanation = opened.estimator.explain(X)
        for name, size in explanation.importance().items():
            totals[name] += size * len(X)
        values = np.atleast_3d(explanation.values)
        ends = (
            [f":{output}" for output in explanation.output_names]
            if explanation.values.ndim == 3
            else [""]
        )
        columns = {}
        for output, end in enumerate(ends):
            columns[f"base{end}"] = explanation.base.reshape(len(X), -1)[:, output]
            for place, name in enumerate(explanation.feature_names):
                columns[f"shap_{name}{end}"] = values[:, place, output]
        return columns

    write(opened.results(compute, "Explaining", is_printed=False))
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)
    return {name: totals[name] / opened.n_rows for name in ranked}


def _row_lines(explanation: Any, cells: pl.DataFrame) -> list[tuple[str, ...]]:
    """A table from the base to the raw score, with the columns that add the most first."""
    values = np.atleast_3d(explanation.values)[0]
    base = np.ravel(explanation.base)
    order = np.argsort(-np.abs(values).sum(axis=1), kind="stable")
    is_reason = np.isin(order, explanation.reasons)
    shown, rest = np.split(order[is_reason], [terminal.MAX_RANKED])
    lines = [("base", "", base)]
    for place in order[~is_reason]:  # an exposure is part of the base
        name, amount = explanation.feature_names[place], explanation.cell_text(0, place)
        lines = [(f"base for {name}", amount, base + values[place])]
    for place in shown:
        name = explanation.feature_names[place]
        cell = cells[name][0]
        text = cell if isinstance(cell, str) else explanation.cell_text(0, place)
        lines.append((name, text, values[place]))
    if len(rest):
        lines.append((f"{len(rest):,} more", "", values[rest].sum(axis=0)))
    lines.append(("total", "", base + values.sum(axis=0)))
    return [(name, text, *map(terminal.format_number, amounts)) for name, text, amounts in lines]


def _show_row(opened: OpenJob, job: Job, row: int, as_json: bool) -> None:
    whole = opened.whole()
    chosen = whole.where(whole.rows == row)
    if chosen.rows.is_empty():
        raise UsageError(
            f"{job.table} has no data in row {row}; its rows are numbered as a spreadsheet would, "
            f"from {whole.rows[0]} to {whole.rows[-1]}."
        )
    with naming_rows(job.table, chosen.rows):
        explanation = opened.estimator.explain(chosen.frame)
    opened.log_notes()
    output = int(np.ravel(explanation.base + explanation.values.sum(axis=1)).argmax())
    words = explanation.words(0, output=output) if explanation.texts.size else {}
    if as_json:
        by_name = dict(zip(explanation.feature_names, explanation.values[0].tolist(), strict=True))
        result = {
            "row": row,
            "outputs": explanation.output_names,
            "base": explanation.base[0].tolist(),
        }
        terminal.show_json(result | {"values": by_name} | ({"words": words} if words else {}))
        return
    heads = explanation.output_names if explanation.base.size > 1 else ["contribution"]
    margin = margin_name(opened.estimator.model_.link)
    if explanation.base.size == 1 and hasattr(opened.estimator, "classes_"):
        margin += f" of {explanation.output_names[0]}"
    lines = _row_lines(explanation, chosen.frame)
    align = "ll" + "r" * len(heads)
    terminal.show_table(f"The {margin} in row {row}", ["column", "value", *heads], lines, align)
    if words:
        shown = [(word, terminal.format_number(effect)) for word, effect in words.items()]
        title = "The words that move its text score" + f" for {heads[output]}" * (len(heads) > 1)
        terminal.show_table(title, ["word", "adds"], shown[: terminal.MAX_RANKED], "lr")


def run(row: int | None, as_json: bool, **flags: Any) -> None:
    """Rank the columns by their Shapley values, or give those of one row."""
    job = Job(**flags)
    if job.output and row is not None:
        raise UsageError("--row prints one row, and -o writes them all; give only one.")
    if job.keep and not job.output:
        raise UsageError("--keep needs -o.")
    write = choose_writer(job.output)
    opened = OpenJob(job)
    if row is not None:
        _show_row(opened, job, row, as_json)
        return
    if job.output:
        sizes = _write_all(opened, write)
        n_rows = n_explained = opened.n_rows
    else:
        whole = opened.whole()
        n_rows = len(whole.rows)
        sample = whole.where(sampled(n_rows, _SAMPLE_ROWS))
        n_explained = len(sample.rows)
        with naming_rows(job.table, sample.rows):
            sizes = opened.estimator.explain(sample.frame).importance()
    opened.log_notes()
    if as_json:
        terminal.show_json({"rows": n_rows, "explained_rows": n_explained, "importance": sizes})
        return
    among = f"{n_explained:,} of the " if n_explained < n_rows else ""
    margin = margin_name(opened.estimator.model_.link)
    title = f"How far each column moves the {margin}, in {among}{n_rows:,} rows"
    terminal.show_ranking(title, "mean |SHAP value|", sizes, terminal.format_number)
