"""`slopewood fit`."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from slopewood._runtime.arrays import Array
from slopewood.boosting.holdout import MIN_HELD_OUT
from slopewood.cli import cluster, scoring, terminal
from slopewood.cli.examples import LabelledRows, read_for, read_training
from slopewood.cli.files import check_outputs
from slopewood.cli.roles import Inputs, Roles
from slopewood.cli.settings import speaking_of_flags
from slopewood.cli.tasks import TASKS, Task, choose_task, make_estimator, with_whole_classes
from slopewood.config.parameters import VALIDATION_FRACTION
from slopewood.data.arguments import FitArgs
from slopewood.data.streaming import BATCH_CELLS, batches_of
from slopewood.data.table import Table, open_source
from slopewood.errors import UsageError
from slopewood.estimators.base import config_of, with_model
from slopewood.model.schema import Schema
from slopewood.tables.options import Reading
from slopewood.training.fit import Holdout, plan_holdout

_MAX_STREAMED_SCORES = 100_000
_NAMES_SHOWN = 8
_TRIAL_TIME_SHARE = 0.4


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
    def share(self) -> float:
        """How much of the table is held out of a trial fit."""
        if self.holdout is None:
            return 0.0 if self.test or self.scheduler else VALIDATION_FRACTION
        return self.holdout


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


def _prepare(estimator: Any, examples: LabelledRows, share: float) -> Holdout:
    """Have the library check everything, and choose the rows that a trial fit may not see."""
    given = FitArgs(**examples.arguments())
    if examples.stream is not None:
        given = given._replace(X=examples.X.source())
        share = min(share, _MAX_STREAMED_SCORES / len(examples))
    with examples.pointing_at_rows():
        return plan_holdout(config_of(estimator), given, share)


def _fit(
    estimator: Any, examples: LabelledRows, client: Any, time_share: float, is_trial: bool
) -> Any:
    config = config_of(estimator)
    is_shown = bool(config.verbose)
    fitted = clone(estimator).set_params(verbose=False)
    if config.time_limit:
        fitted.set_params(time_limit=config.time_limit * time_share)
    if is_trial and config.checkpoint is not None:
        fitted.set_params(checkpoint=Path(config.checkpoint, "trial"))
    if is_shown:
        terminal.tell(f"Fitting {'a trial to' if is_trial else 'to all'} {len(examples):,} rows")
    with terminal.progress("Boosting", "rounds", is_shown) as advance, examples.pointing_at_rows():
        if is_shown and sys.stderr.isatty():
            fitted.set_params(callbacks=lambda _: advance(1))
        given = cluster.arguments_on(client, examples) if client else examples.arguments()
        # A plain fit has no use for groups, which then only keep the trial's rows apart.
        fitted.fit(**given | ({} if config.uses_group(False) else {"group": None}))
    model = replace(fitted.model_, roles=examples.roles, reading=examples.reading)
    return with_model(fitted, model)


def _describe_columns(schema: Schema) -> Iterator[str]:
    kinds = [schema.column(index).kind for index in range(schema.n_columns)]
    for kind, count in Counter(kinds).items():
        names = [schema.name(index) for index, own in enumerate(kinds) if own is kind]
        more = f" and {count - _NAMES_SHOWN:,} more" if count > _NAMES_SHOWN else ""
        yield f"  {kind}: {', '.join(names[:_NAMES_SHOWN])}{more}"


def _announce(examples: LabelledRows, task: Task, schema: Schema) -> None:
    terminal.tell(
        f"Read {len(examples):,} rows and {schema.n_columns:,} inputs from {examples.path}"
    )
    terminal.tell(*_describe_columns(schema), *examples.notes)
    why = f", because {task.reason}; --task chooses another" if task.reason else ""
    terminal.tell(f"Task: {task.name}{why}.")


def _show(fitted: Any, scores: scoring.Scores | None, facts: dict[str, Any], as_json: bool) -> None:
    shares = scoring.importance_shares(fitted)
    if as_json:
        terminal.show_json(facts | (scores.to_json() if scores else {}) | {"importance": shares})
        return
    if scores:
        scores.show(f"Scores on {scores.n_rows:,} held-out rows")
    terminal.show_ranking("Top columns", "importance", shares, "{:.1%}".format)


def _plan(
    request: Request, estimator: Any, examples: LabelledRows
) -> tuple[Schema, Array, str, LabelledRows | None]:
    """The columns as the library reads them, the rows to hold out and why, and any test table."""
    if examples.stream is not None and not (request.share or request.test):
        # The fit will check every row, and a cluster's are not to be read here.
        head = open_source(next(batches_of(examples.X, BATCH_CELLS)))
        return Table.learn(head, None).schema, np.zeros(0, bool), "", None
    blank, is_held, reason = _prepare(estimator, examples, request.share)
    tested = None
    if request.test:
        may_drop = request.roles.drop_unlabelled
        blank = replace(blank, reading=examples.reading)
        tested = read_for(blank, request.test, examples.roles, request.reading, may_drop)
    return blank.schema, is_held, reason, tested


def _fit_and_score(
    request: Request, task: Task, estimator: Any, examples: LabelledRows, output: Path, client: Any
) -> tuple[Any, scoring.Scores | None]:
    """The saved estimator, and its trial's scores or its own on the test table."""
    schema, is_held, reason, tested = _plan(request, estimator, examples)
    _announce(examples, task, schema)
    start = time.perf_counter()
    trial = None
    if is_held.sum() >= MIN_HELD_OUT:
        tested = examples.where(is_held).loaded()
        trial = _fit(estimator, examples.where(~is_held), client, _TRIAL_TIME_SHARE, is_trial=True)
    elif request.share:
        terminal.tell("There are too few rows to hold some out, so there are no scores.")
    time_share = 1 - _TRIAL_TIME_SHARE if trial else 1
    fitted = _fit(estimator, examples, client, time_share, is_trial=False)
    fitted.save(output)
    n_trees = fitted.model_.ensemble.n_trees
    terminal.tell(f"Saved {output}: {n_trees:,} trees, in {time.perf_counter() - start:.1f} s")
    # Held-out rows may have categories that the trial, but not the saved model, has not seen.
    with warnings.catch_warnings(action="ignore") if trial else nullcontext():
        scores = None if tested is None else scoring.score(trial or fitted, tested)
        if scores and trial:
            scores = replace(scores, held_out=reason)
        if request.report:
            from slopewood.cli import report as sections

            sections.write(request.report, output, fitted, examples, scores)
    return fitted, scores


def run(request: Request, settings: Mapping[str, Any], as_json: bool) -> None:
    """Fit to every row and save; the scores are of a trial fit that did not see its test rows."""
    output = _check(request)
    examples = read_training(request.table, request.roles, request.inputs, request.reading)
    task = choose_task(examples, request.task, request.is_additive, settings)
    if task.name == "classification":
        examples = with_whole_classes(examples)
    joined = cluster.connected(request.scheduler) if request.scheduler else nullcontext()
    with speaking_of_flags(), joined as client:
        estimator = make_estimator(task, examples, settings)
        fitted, scores = _fit_and_score(request, task, estimator, examples, output, client)
    schema = fitted.model_.schema
    facts = {
        "model": output,
        "task": task.name,
        "target": examples.roles["target"],
        "rows": len(examples),
        "columns": {name: schema.column(i).kind for i, name in enumerate(examples.inputs)},
    }
    _show(fitted, scores, facts, as_json)
