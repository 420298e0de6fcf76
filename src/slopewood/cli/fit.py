"""`slopewood fit`: a trial fit for the scores, then the fit to all rows, here or on Dask."""

import json
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import clone

from slopewood._runtime.arrays import Array
from slopewood.boosting.holdout import MIN_HELD_OUT
from slopewood.cli import evaluate, terminal
from slopewood.cli.dataset import Dataset, read_for, read_training
from slopewood.cli.files import check_outputs
from slopewood.cli.roles import Inputs, Roles
from slopewood.cli.settings import parse_settings
from slopewood.cli.tasks import TASKS, Task, choose_task, make_estimator, with_whole_classes
from slopewood.config.parameters import VALIDATION_FRACTION
from slopewood.data.arguments import FitArgs
from slopewood.data.streaming import BATCH_CELLS, Stream, batches_of
from slopewood.data.table import Table, open_source
from slopewood.errors import UsageError
from slopewood.estimators.base import config_of, with_model
from slopewood.model.schema import Schema
from slopewood.tables.options import Reading
from slopewood.training.fit import Holdout, plan_holdout

_MAX_STREAMED_SCORES = 100_000
_NAMES_SHOWN = 8
_TRIAL_TIME_SHARE = 0.4
_PARTITION_CELLS = 2**24
_PARTITIONS_PER_WORKER = 4


@dataclass(frozen=True)
class Request:
    """The flags that are not the estimator's."""

    table: Path
    output: Path | None
    report: Path | None
    task: str | None
    is_additive: bool
    holdout: float | None
    test: Path | None
    scheduler: str | None
    roles: Roles
    inputs: Inputs
    reading: Reading

    @property
    def holdout_fraction(self) -> float:
        """The fraction of the rows that is held out of a trial fit."""
        if self.holdout is None:
            return 0.0 if self.test or self.scheduler else VALIDATION_FRACTION
        return self.holdout


@dataclass(frozen=True)
class _DaskStream:
    """A Dask collection of a stream's rows. The workers read the files themselves."""

    stream: Stream
    n_cells: int

    @property
    def columns(self) -> list[str]:
        """The names."""
        return self.stream.columns

    def to_delayed(self, optimize_graph: bool) -> list[Any]:
        """The partitions."""
        import dask

        return [
            dask.delayed(pl.LazyFrame.collect)(part) for part in self.stream.slices(self.n_cells)
        ]

    def __dask_graph__(self) -> None:
        """The mark of a Dask collection."""


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    """A client, with the security that Dask's own configuration gives."""
    try:
        from distributed import Client

        client = Client(address)
    except ImportError:
        raise UsageError("--scheduler needs the extra `dask`.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot use the scheduler at {address}: {error}") from None
    with client:
        yield client


def _dask_arguments(client: Any, dataset: Dataset) -> dict[str, Any]:
    """The arguments of `fit`, as one collection and names of its columns."""
    roles = dataset.roles
    stream = dataset.stream
    n_parts = _PARTITIONS_PER_WORKER * max(len(client.nthreads()), 1)
    if stream is None:  # each slice is sent on its own
        frame = dataset.frame
        runs = [part.rechunk() for part in frame.iter_slices(-(-len(frame) // n_parts))]
        stream = Stream(
            str(dataset.path), frame.columns, [part.lazy() for part in runs], [*map(len, runs)]
        )
    for target in dataset.targets:
        if target.dtype != stream.parts[0].collect_schema()[target.name]:
            stream = stream.holding(target)
    stream = stream.select([*dataset.inputs, *(name for names in roles.values() for name in names)])
    n_cells = min(len(stream) * len(stream.columns) // n_parts, _PARTITION_CELLS)
    weight, group = (roles.get(role, [None])[0] for role in ("weight", "group"))
    return {
        "X": _DaskStream(stream, n_cells),
        "y": [*roles["target"]],
        "sample_weight": weight,
        "group": group,
    }


def _check(request: Request) -> Path:
    """Refuse what is wrong with the flags alone, and return where the model goes."""
    if not request.roles.target:
        raise UsageError("pass --target with the name of the column to predict.")
    if request.task not in (None, *TASKS):
        raise UsageError(f"--task must be one of {', '.join(TASKS)}; got {request.task!r}.")
    if request.holdout is not None and request.test:
        raise UsageError("--test replaces --holdout; give only one.")
    if not 0 <= (request.holdout or 0) < 1:
        raise UsageError(f"--holdout must be at least 0 and below 1; got {request.holdout}.")
    if request.test and request.reading.skip_row:
        raise UsageError("--skip-row cannot apply to both tables; score with `slopewood evaluate`.")
    output = request.output or Path(f"{request.table.stem}.slope")
    if request.output is None and output.exists():
        raise UsageError(
            f"{output} exists. Pass -o with another name, or with this one to replace it."
        )
    check_outputs([output, request.report], [request.table, request.test])
    return output


def _choose_holdout(estimator: Any, dataset: Dataset, fraction: float) -> Holdout:
    """Have the library check everything, and choose the rows that a trial fit may not see."""
    given = FitArgs(**dataset.arguments())
    if dataset.stream is not None:
        given = given._replace(X=dataset.X.source())
        fraction = min(fraction, _MAX_STREAMED_SCORES / len(dataset))
    with dataset.naming_rows():
        return plan_holdout(config_of(estimator), given, fraction)


def _fit(estimator: Any, dataset: Dataset, client: Any, time_share: float, is_trial: bool) -> Any:
    config = config_of(estimator)
    is_shown = bool(config.verbose)
    fitted = clone(estimator).set_params(verbose=False)
    if config.time_limit:
        fitted.set_params(time_limit=config.time_limit * time_share)
    if config.max_bytes:  # the file also says how the table was read
        n_reserved = len(
            json.dumps({"roles": dataset.roles, "reading": {"options": dataset.reading}})
        )
        fitted.set_params(max_bytes=max(config.max_bytes - n_reserved, 1))
    if is_trial and config.checkpoint is not None:
        fitted.set_params(checkpoint=Path(config.checkpoint, "trial"))
    if is_shown:
        terminal.log(f"Fitting {'a trial to' if is_trial else 'to all'} {len(dataset):,} rows")
    with terminal.progress("Boosting", "rounds", is_shown) as advance, dataset.naming_rows():
        if is_shown and sys.stderr.isatty():
            fitted.set_params(callbacks=lambda _: advance(1))
        given = _dask_arguments(client, dataset) if client else dataset.arguments()
        # A plain fit has no use for groups, which then only keep the trial's rows apart.
        fitted.fit(**given | ({} if config.uses_group(False) else {"group": None}))
    model = replace(fitted.model_, roles=dataset.roles, reading=dataset.reading)
    if config.max_bytes:
        fitted.set_params(max_bytes=config.max_bytes)
    return with_model(fitted, model)


def _describe_columns(schema: Schema) -> Iterator[str]:
    kinds = [schema.column(index).kind for index in range(schema.n_columns)]
    for kind, count in Counter(kinds).items():
        names = [schema.name(index) for index, found in enumerate(kinds) if found == kind]
        more = f" and {count - _NAMES_SHOWN:,} more" if count > _NAMES_SHOWN else ""
        yield f"  {kind}: {', '.join(names[:_NAMES_SHOWN])}{more}"


def _announce(dataset: Dataset, task: Task, schema: Schema) -> None:
    terminal.log(f"Read {len(dataset):,} rows and {schema.n_columns:,} inputs from {dataset.path}")
    terminal.log(*_describe_columns(schema), *dataset.notes)
    why = f", because {task.reason}; --task chooses another" if task.reason else ""
    terminal.log(f"Task: {task.name}{why}.")


def _show(
    fitted: Any, scores: evaluate.Scores | None, facts: dict[str, Any], as_json: bool
) -> None:
    shares = evaluate.importance_shares(fitted)
    if as_json:
        terminal.show_json(facts | (scores.to_json() if scores else {}) | {"importance": shares})
        return
    if scores:
        scores.show(f"Scores on {scores.n_rows:,} held-out rows")
    terminal.show_ranking("Top columns", "importance", shares, "{:.1%}".format)


def _prepare(
    request: Request, estimator: Any, dataset: Dataset
) -> tuple[Schema, Array, str, Dataset | None]:
    """The columns as the library reads them, the rows to hold out and why, and any test table."""
    if dataset.stream is not None and not (request.holdout_fraction or request.test):
        # The fit will check every row, and a cluster's are not to be read here.
        head = open_source(next(batches_of(dataset.X, BATCH_CELLS)))
        return Table.learn(head, None).schema, np.zeros(0, bool), "", None
    unfitted, is_held, reason = _choose_holdout(estimator, dataset, request.holdout_fraction)
    test_set = None
    if request.test:
        may_drop = request.roles.drop_unlabelled
        unfitted = replace(unfitted, reading=dataset.reading)
        test_set = read_for(unfitted, request.test, dataset.roles, request.reading, may_drop)
    return unfitted.schema, is_held, reason, test_set


def _fit_and_score(
    request: Request, task: Task, estimator: Any, dataset: Dataset, output: Path, client: Any
) -> tuple[Any, evaluate.Scores | None]:
    """The saved estimator, and its trial's scores or its own on the test table."""
    schema, is_held, reason, test_set = _prepare(request, estimator, dataset)
    _announce(dataset, task, schema)
    start = time.perf_counter()
    trial = None
    if is_held.sum() >= MIN_HELD_OUT:
        test_set = dataset.where(is_held).loaded()
        trial = _fit(estimator, dataset.where(~is_held), client, _TRIAL_TIME_SHARE, is_trial=True)
    elif request.holdout_fraction:
        terminal.log("There are too few rows to hold some out, so there are no scores.")
    time_share = 1 - _TRIAL_TIME_SHARE if trial else 1
    fitted = _fit(estimator, dataset, client, time_share, is_trial=False)
    fitted.save(output)
    n_trees = fitted.model_.ensemble.n_trees
    if text := [*map(schema.name, fitted.model_.schema.text_columns)]:
        terminal.log(f"Read as text, as their words help: {', '.join(text)}")
    terminal.log(f"Saved {output}: {n_trees:,} trees, in {time.perf_counter() - start:.1f} s")
    # Held-out rows may have categories that the trial, but not the saved model, has not seen.
    with warnings.catch_warnings(action="ignore") if trial else nullcontext():
        scores = None if test_set is None else evaluate.score(trial or fitted, test_set)
        if scores and trial:
            scores = replace(scores, held_out=reason)
        if request.report:
            from slopewood.cli import report

            report.write(request.report, output, fitted, dataset, scores)
    return fitted, scores


def run(as_json: bool, **flags: Any) -> None:
    """Fit to every row and save; the scores are of a trial fit that did not see its test rows."""
    request = Request(**{field.name: flags.pop(field.name) for field in fields(Request)})
    settings = parse_settings(flags)
    output = _check(request)
    dataset = read_training(request.table, request.roles, request.inputs, request.reading)
    task = choose_task(dataset, request.task, request.is_additive, settings)
    if task.name == "classification":
        dataset = with_whole_classes(dataset)
    connection = _connect(request.scheduler) if request.scheduler else nullcontext()
    with connection as client:
        estimator = make_estimator(task, dataset, settings)
        fitted, scores = _fit_and_score(request, task, estimator, dataset, output, client)
    schema = fitted.model_.schema
    facts = {
        "model": output,
        "task": task.name,
        "target": dataset.roles["target"],
        "rows": len(dataset),
        "columns": {
            name: "text" if i in schema.text_columns else schema.column(i).kind
            for i, name in enumerate(dataset.inputs)
        },
    }
    _show(fitted, scores, facts, as_json)
