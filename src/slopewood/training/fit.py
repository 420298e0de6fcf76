"""The entry points of training.

`fit_model` goes from raw tables to a fitted model, wherever the rows are. `train` is its core, and
goes from datasets and a loss to an ensemble.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.automl.aft_scale import learn_scale
from slopewood.automl.pilot import margins_of
from slopewood.automl.safeguards import fit_with_safeguards
from slopewood.automl.search import fit_auto_ensemble
from slopewood.boosting import devices, refit
from slopewood.boosting.checkpoint import Store
from slopewood.boosting.constraints import FeatureConstraints, with_roles
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.early_stopping import EvalHistory
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.resolve import Config, check_conflicts, require_cpu
from slopewood.data.arguments import FitArgs
from slopewood.data.readers import DASK, lazy_kind
from slopewood.ebm.fit import fit_additive
from slopewood.errors import ParameterError
from slopewood.fitted import FittedModel
from slopewood.losses.base import Loss
from slopewood.losses.likelihood import Likelihood
from slopewood.losses.survival import Cox, FailureTime
from slopewood.metrics.registry import list_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.pruning import without_unused_features
from slopewood.training.reading import read_eval_sets, read_further_training_set, read_training_set
from slopewood.training.size_budget import SizeBudget
from slopewood.training.tasks import task_of
from slopewood.training.text import with_out_of_fold_scores, with_text_features
from slopewood.uncertainty.boulevard import fit_boulevard
from slopewood.uncertainty.distributional import fit_distribution
from slopewood.uncertainty.survival import breslow


class Outcome(NamedTuple):
    """What an estimator keeps as `model_`, `evals_result_` and `recipe_`."""

    model: FittedModel
    scores: list[EvalHistory]
    recipe: dict[str, Any]


class Holdout(NamedTuple):
    """The rows to keep from a fit, so that it can be scored on them."""

    model: FittedModel  # it has the table's columns and classes, and no trees
    is_held_out: Array  # by row
    reason: str  # how the rows were chosen, for people to read


def check_fit(config: Config, has_eval_set: bool, has_group: bool) -> None:
    """Refuse the settings that cannot work, before any row is read."""
    check_conflicts(config, has_eval_set, has_group)
    task_of(config).check_config()


def plan_holdout(config: Config, given: FitArgs, fraction: float) -> Holdout:
    """Check the settings and rows as a fit would, and hold out a fraction of them, perhaps 0."""
    check_fit(config, has_eval_set=False, has_group=False)
    model, loss, dataset = read_training_set(config, given)
    list_metrics(config.metric, loss)
    FeatureConstraints.of(config, model.schema, loss)
    is_held_out = np.zeros(len(dataset.labels), bool)
    if not fraction:
        return Holdout(model, is_held_out, "")
    for fold in dataset.collective_splitter().folds(1, fraction, config.draw_seed()):
        if model.classes is not None and len(dataset.labels.y) == 1:
            fold = fold.leaving_every_class(dataset.labels.y[0])
        is_held_out[fold.test] = True
    return Holdout(model, is_held_out, dataset.collective_splitter().reason)


def fit_model(
    config: Config, sets: Sequence[FitArgs], earlier: FittedModel | None = None
) -> Outcome:
    """Fit to the first set of rows and score the others. A warm start adds to `earlier`."""
    if lazy_kind(sets[0].X) == DASK:
        from slopewood.distributed.fit import fit_on_cluster

        return fit_on_cluster(config, sets, partial(_fit_here, earlier=earlier))
    with ExitStack() as stack:
        return _fit_here(config, [_opened(given, stack) for given in sets], None, earlier)


def train(
    config: Config,
    sets: Sequence[Dataset],
    loss: Loss,
    earlier: Ensemble | None = None,
    store: Store | None = None,
) -> FitResult:
    """Fit to the first dataset, and score the others after each round.

    Examples
    --------
    >>> from slopewood.data.table import Table, open_source
    >>> from slopewood.losses.base import Labels
    >>> from slopewood.losses.regression import Squared
    >>> x = np.arange(100.0)
    >>> dataset = Dataset(Table.learn(open_source(x[:, None]), None), Labels(x[None]))
    >>> train(Config.of(n_estimators=5, max_depth=2), [dataset], Squared()).ensemble.n_rounds
    5
    """
    devices.check_fit(config, loss, [dataset.table for dataset in sets])
    with refit.open_context(sets[0], loss, config, store) as context:
        fit = partial(_boost, config, context, earlier)
        if earlier is not None:
            return fit([with_out_of_fold_scores(context, sets[0]), *sets[1:]])
        sets, note = with_text_features(context, sets, config)
        fitted = (
            fit_with_safeguards(fit, context, sets, config) if config.is_automatic else fit(sets)
        )
        return replace(fitted, recipe=fitted.recipe | note)


def refresh(config: Config, model: FittedModel, given: FitArgs) -> FittedModel:
    """A model with the same splits, whose baseline and leaves are fitted to other rows."""
    if config.booster == "additive":  # the cells of its tables are too small to fit one by one
        raise ParameterError("refresh has no meaning for an additive model; fit it again.")
    if config.booster == "boulevard":  # its leaves must not be fitted to the rows of its splits
        raise ParameterError.of("refresh has no meaning with {booster:'boulevard'}; fit it again.")
    require_cpu(config.device, "refresh")
    model.refuse_flow("refresh")
    _, loss, dataset = read_further_training_set(config, model, given)
    with refit.open_context(dataset, loss, config) as context:
        scored = with_out_of_fold_scores(context, dataset)
        fitted = refit.refresh(context, [scored], config, model.ensemble)
    model = replace(model, schema=fitted.schema, ensemble=fitted.ensemble)
    return with_baseline_hazard(config, model, loss, dataset)


def with_baseline_hazard(
    config: Config, model: FittedModel, loss: Loss, dataset: Dataset
) -> FittedModel:
    """Give a Cox model what its survival curves need, from the rows that it was fitted to."""
    if not isinstance(loss, Cox):
        return model
    rows = replace(dataset, table=dataset.table.with_schema(model.schema))
    margin = margins_of(rows, model.predictor, config.n_jobs, config.device)
    return replace(model, baseline_hazard=breslow(model.ensemble, dataset.labels, margin[0]))


def _opened(given: FitArgs, stack: ExitStack) -> FitArgs:
    """Open a table that is streamed from disk, for as long as the stack lasts."""
    if lazy_kind(given.X) in ("", DASK):
        return given
    from slopewood.data.streaming import open_streamed

    return open_streamed(given, stack)


def _fit_here(
    config: Config, given: Sequence[FitArgs], store: Store | None, earlier: FittedModel | None
) -> Outcome:
    """Fit in this process, which may be one worker of a cluster with a part of the rows."""
    if earlier is None:
        model, loss, dataset = read_training_set(config, given[0])
    else:
        _check_warm_start(config, earlier)
        model, loss, dataset = read_further_training_set(config, earlier, given[0])
    budget = SizeBudget(config) if config.max_bytes else None
    if budget:
        budget.check(replace(model, schema=replace(model.schema, profile=None)))
    list_metrics(config.metric, loss)  # refuses a bad metric, even if no rows will be scored
    sets = [dataset, *read_eval_sets(config, model, loss, given[1:])]
    fitted = train(config, sets, loss, earlier.ensemble if earlier else None, store)
    schema, ensemble = without_unused_features(fitted.schema, fitted.ensemble)
    recipe = fitted.recipe
    if config.stops_early and len(sets) == 1:
        recipe = {"held_out": dataset.collective_splitter().reason} | recipe
    recipe = recipe and recipe | {"n_trees": ensemble.n_trees}
    model = replace(
        model, schema=schema, ensemble=ensemble, inference=fitted.inference, flow=fitted.flow
    )
    model = FittedModel.of(model, config.owner, config.quantile, recipe)
    outcome = Outcome(with_baseline_hazard(config, model, loss, dataset), fitted.scores, recipe)
    return Outcome(*budget.collective_fit(*outcome, dataset, loss)) if budget else outcome


def _check_warm_start(config: Config, earlier: FittedModel) -> None:
    n_rounds, schema = earlier.ensemble.n_rounds, earlier.schema
    if "effort" in config.fixed:
        raise ParameterError.of(
            "{effort} needs a new fit; {warm_start} only adds rounds to the fitted model."
        )
    if not config.is_automatic and int(config.n_estimators) < n_rounds:
        raise ParameterError.of(
            "with {warm_start}, {n_estimators} must be at least the {} rounds already fitted; got "
            "{}.",
            n_rounds,
            config.n_estimators,
        )
    asked = with_roles(schema, config.offset, config.exposure)
    if (asked.offset, asked.exposure) != (schema.offset, schema.exposure):
        raise ParameterError.of(
            "with {warm_start}, {offset} and {exposure} must stay as they were."
        )


def _boost(
    config: Config, context: FitContext, earlier: Ensemble | None, sets: Sequence[Dataset]
) -> FitResult:
    """Run the kind of fit that the configuration and the loss call for."""
    loss = context.loss
    if config.booster == "additive":
        return fit_additive(context, sets, config)
    if config.booster == "boulevard":
        return fit_boulevard(context, sets[0], config)
    if isinstance(loss, Likelihood):
        return fit_distribution(context, sets, config, earlier)
    if isinstance(loss, FailureTime) and config.aft_scale == "auto" and earlier is None:
        loss = learn_scale(context, sets[0], config, loss.distribution)
        context = replace(context, loss=loss)
    if config.uses_auto_ensemble and earlier is None:
        fitted = fit_auto_ensemble(context, sets, config)
    else:
        fitted = refit.fit_single(context, sets, config, earlier)
    if isinstance(loss, FailureTime):
        return replace(fitted, recipe=fitted.recipe | {"aft_scale": loss.scale})
    return fitted
