"""`slopewood predict`."""

from functools import partial
from typing import Any

import polars as pl

from slopewood._runtime.arrays import Array
from slopewood.cli import terminal
from slopewood.cli.files import Job, OpenJob, has_intervals
from slopewood.cli.writers import choose_writer
from slopewood.errors import UsageError


def label_text(label: object) -> str:
    """A class as a table shows it."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def _columns(
    estimator: Any, name: str, values: Array, n_levels: int | None = None
) -> dict[str, Any]:
    flat = values.reshape(len(values), -1)
    if flat.shape[1] == 1:
        return {name: flat[:, 0].tolist() if flat.dtype == object else flat[:, 0]}
    model = estimator.model_
    outputs = model.target_names(flat.shape[1], n_levels or model.n_levels)
    return {f"{name}_{output}": column for output, column in zip(outputs, flat.T, strict=True)}


def _classify(estimator: Any, X: pl.DataFrame) -> dict[str, Any]:
    proba = estimator.predict_proba(X)
    model = estimator.model_
    labels = model.classes.tolist()
    classes = pl.Series(labels, strict=False)
    if len(labels) == 2 and model.ensemble.n_outputs > 1:
        predicted = model.classes.take(proba > 0.5)
        columns = _columns(estimator, "prediction", predicted)
        return columns | _columns(estimator, "probability", proba)
    names = [f"probability_{label_text(label)}" for label in labels]
    return {
        "prediction": classes.gather(proba.argmax(axis=1)),
        **dict(zip(names, proba.T, strict=True)),
    }


def _bounds(estimator: Any, level: float, X: pl.DataFrame) -> dict[str, Any]:
    if hasattr(estimator, "predict_set"):
        names = [f"possible_{label_text(label)}" for label in estimator.classes_.tolist()]
        return dict(zip(names, estimator.predict_set(X, level).T, strict=True))
    lower, upper = estimator.predict_interval(X, level)
    return _columns(estimator, "lower", lower, 1) | _columns(estimator, "upper", upper, 1)


def _predict(estimator: Any, level: float | None, X: pl.DataFrame) -> dict[str, Any]:
    if hasattr(estimator, "predict_proba"):
        columns = _classify(estimator, X)
    else:
        columns = _columns(estimator, "prediction", estimator.predict(X))
    return columns if level is None else columns | _bounds(estimator, level, X)


def run(level: float | None, as_json: bool, **flags: Any) -> None:
    """Write a prediction for each row."""
    if level is not None and not 0 < level < 1:
        raise UsageError(f"--interval must be above 0 and below 1, such as 0.9; got {level}.")
    job = Job(**flags)
    write = choose_writer(job.output, as_json)
    opened = OpenJob(job)
    if level is not None and not has_intervals(opened.estimator):
        raise UsageError(
            f"--interval needs a model that was fitted with --intervals; {job.model} was not."
        )
    compute = partial(_predict, opened.estimator, level)
    write(opened.results(compute, "Predicting", is_printed=not job.output))
    opened.log_notes()
    if as_json and job.output:
        terminal.show_json({"output": job.output, "rows": opened.n_rows, "columns": opened.columns})
