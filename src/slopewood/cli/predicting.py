"""`slopewood predict`."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from slopewood.arrays import Array
from slopewood.cli import terminal
from slopewood.cli.mistakes import Mistake
from slopewood.cli.settings import speaking_of_flags
from slopewood.cli.streaming import Job, Stream
from slopewood.cli.tables.writing import choose_writer


def label_text(label: object) -> str:
    """A class as a table shows it."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def output_names(estimator: Any, n_outputs: int) -> list[str]:
    """What tells a model's outputs apart: classes, or targets and levels."""
    model = estimator.model_
    if model.classes is not None and len(model.classes) > 2:
        return [*map(label_text, model.classes.tolist())]
    n_targets = n_outputs // model.n_levels
    targets = model.roles.get("target", ())
    if len(targets) != n_targets:
        targets = [*map(str, range(n_targets))]
    if model.n_levels == 1:
        return list(targets)
    levels = np.ravel(getattr(estimator, "quantile", ())).tolist()
    levels = levels if len(levels) == model.n_levels else range(model.n_levels)
    return [
        f"{target}_{level}" if n_targets > 1 else str(level)
        for target in targets
        for level in levels
    ]


def _columns(estimator: Any, name: str, values: Array) -> dict[str, Any]:
    flat = values.reshape(len(values), -1)
    if flat.shape[1] == 1:
        return {name: flat[:, 0].tolist() if flat.dtype == object else flat[:, 0]}
    outputs = output_names(estimator, flat.shape[1])
    return {f"{name}_{output}": column for output, column in zip(outputs, flat.T, strict=True)}


def _classify(estimator: Any, X: pl.DataFrame) -> dict[str, Any]:
    chances, model = estimator.predict_proba(X), estimator.model_
    labels = model.classes.tolist()
    classes = pl.Series(labels, strict=False)
    if len(labels) == 2 and model.ensemble.n_outputs > 1:
        guesses = model.classes.take(chances > 0.5)
        return _columns(estimator, "prediction", guesses) | _columns(
            estimator, "probability", chances
        )
    names = [f"probability_{label_text(label)}" for label in labels]
    return {
        "prediction": classes.gather(chances.argmax(axis=1)),
        **dict(zip(names, chances.T, strict=True)),
    }


def _predict(estimator: Any, level: float | None, X: pl.DataFrame) -> dict[str, Any]:
    if hasattr(estimator, "predict_proba"):
        columns = _classify(estimator, X)
    else:
        columns = _columns(estimator, "prediction", estimator.predict(X))
    return columns


def run(job: Job, level: float | None, as_json: bool) -> None:
    """Write a prediction for each row."""
    if level is not None and not 0 < level < 1:
        raise Mistake(f"--interval must be above 0 and below 1, such as 0.9; got {level}.")
    write = choose_writer(job.output, as_json)
    stream = Stream(job)
    with speaking_of_flags():
        write(
            stream.results(partial(_predict, stream.estimator, level), "Predicting", not job.output)
        )
    stream.conclude()
    if as_json and job.output:
        terminal.show_json({"output": job.output, "rows": stream.n_rows, "columns": stream.columns})
