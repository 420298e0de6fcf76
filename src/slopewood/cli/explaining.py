"""`slopewood explain`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from slopewood.cli import terminal
from slopewood.cli.mistakes import Mistake, in_rows
from slopewood.cli.streaming import Job, Stream
from slopewood.cli.tables.writing import Frames, choose_writer
from slopewood.model.model import Link

_SAMPLE_ROWS = 2000
_SCALES = {
    Link.LOG: "log of the prediction",
    Link.LOG_1P: "log of 1 + the prediction",
    Link.LOGIT: "log-odds",
    Link.SOFTMAX: "log-odds",
}


def scale_of(estimator: Any) -> str:
    """What Shapley values add up to."""
    model = estimator.model_
    if model.distribution is not None:
        return "margin"
    return _SCALES.get(model.link, "prediction" if model.classes is None else "margin")


def _write_all(stream: Stream, write: Callable[[Frames], None]) -> dict[str, float]:
    """Write every row's values, and return their mean sizes."""
    totals: dict[str, float] = defaultdict(float)

    def compute(X: pl.DataFrame) -> dict[str, Any]:
        why = stream.estimator.explain(X)
        for name, size in why.importance().items():
            totals[name] += size * len(X)
        values = np.atleast_3d(why.values)
        ends = [f":{output}" for output in why.output_names] if why.values.ndim == 3 else [""]
        columns = {}
        for output, end in enumerate(ends):
            columns[f"base{end}"] = why.base.reshape(len(X), -1)[:, output]
            for place, name in enumerate(why.feature_names):
                columns[f"shap_{name}{end}"] = values[:, place, output]
        return columns

    write(stream.results(compute, "Explaining", is_printed=False))
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)
    return {name: totals[name] / stream.n_rows for name in ranked}


def _show_row(stream: Stream, job: Job, row: int, as_json: bool) -> None:
    whole = stream.whole()
    chosen = whole.where(whole.rows == row)
    if chosen.rows.is_empty():
        raise Mistake(
            f"{job.table} has no data in row {row}; its rows are numbered as a spreadsheet would, "
            f"from {whole.rows[0]} to {whole.rows[-1]}."
        )
    with in_rows(job.table, chosen.rows):
        why = stream.estimator.explain(chosen.frame)
    stream.conclude()
    values, base = np.atleast_3d(why.values)[0], np.ravel(why.base)
    if as_json:
        by_name = dict(zip(why.feature_names, why.values[0].tolist(), strict=True))
        result = {"row": row, "outputs": why.output_names, "base": why.base[0].tolist()}
        terminal.show_json(result | {"values": by_name})
        return
    order = np.argsort(-np.abs(values).sum(axis=1), kind="stable")
    shown, rest = order[: terminal.MOST_RANKED], order[terminal.MOST_RANKED :]
    lines = [("base", "", base)]
    for place in shown:
        name = why.feature_names[place]
        cell = chosen.frame[name][0]
        lines.append(
            (name, cell if isinstance(cell, str) else why.cell_text(0, place), values[place])
        )
    if len(rest):
        lines.append((f"{len(rest):,} more", "", values[rest].sum(axis=0)))
    lines.append(("total", "", base + values.sum(axis=0)))
    heads = why.output_names if len(base) > 1 else ["adds"]
    rows = [(name, cell, *map(terminal.figure, amounts)) for name, cell, amounts in lines]
    of_class = (
        f" of {why.output_names[0]}"
        if len(base) == 1 and hasattr(stream.estimator, "classes_")
        else ""
    )
    title = f"The {scale_of(stream.estimator)}{of_class} in row {row}"
    terminal.show_table(title, ["column", "value", *heads], rows, "ll" + "r" * len(base))


def run(job: Job, row: int | None, as_json: bool) -> None:
    """Rank the columns by their Shapley values, or give those of one row."""
    if job.output and row is not None:
        raise Mistake("--row prints one row, and -o writes them all; give only one.")
    if job.keep and not job.output:
        raise Mistake("--keep needs -o.")
    write = choose_writer(job.output)
    stream = Stream(job)
    if row is not None:
        _show_row(stream, job, row, as_json)
        return
    if job.output:
        sizes = _write_all(stream, write)
        n_rows = n_explained = stream.n_rows
    else:
        whole = stream.whole()
        n_rows = len(whole.rows)
        sample = whole.where(sampled(n_rows, _SAMPLE_ROWS))
        n_explained = len(sample.rows)
        with in_rows(job.table, sample.rows):
            sizes = stream.estimator.explain(sample.frame).importance()
    stream.conclude()
    if as_json:
        terminal.show_json({"rows": n_rows, "explained_rows": n_explained, "importance": sizes})
        return
    among = f"{n_explained:,} of the " if n_explained < n_rows else ""
    title = f"How far each column moves the {scale_of(stream.estimator)}, in {among}{n_rows:,} rows"
    terminal.show_ranking(title, "mean |Shapley value|", sizes, terminal.figure)


def sampled(n_rows: int, most: int) -> pl.Series:
    """Which rows are in a fixed random sample."""
    return pl.Series(np.random.default_rng(0).permutation(n_rows) < most)
