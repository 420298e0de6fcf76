"""Honest Boulevard boosting, and the standard errors of its predictions.

The rows are divided into halves. Each half fits the leaves of trees whose splits the other half
chose, and the two models are averaged. The standard errors come from a wild bootstrap of that
refit (Wu, 1986). Unlike the limiting variance of Fang, Tan and Hooker (2025), this includes the
bias, allows unequal noise, and needs no matrix of rows by rows.
"""

from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood.automl.pilot import margins_of, take_rows
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Splitter, make_splitter
from slopewood.boosting.refit import blended
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec, Trainer
from slopewood.config.resolve import Config
from slopewood.data.copies import find_copies
from slopewood.data.table import Table
from slopewood.errors import DataError, ParameterError
from slopewood.losses.base import Labels
from slopewood.losses.regression import Gamma, Squared
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Inference

_MIN_UNITS = 20
_LEAF_POWER = 0.6  # of a half's rows; the best of those tried on 400 to 16,000 simulated rows
_N_REPLICATES = 7  # few are enough, as trees then smooth the rows' estimates
_SMOOTHING = Config.of(n_estimators=30, max_depth=3, learning_rate=0.2, min_samples_leaf=20)
_MIN_SQUARE = 1e-12  # of the largest error's square
_TINY = 1e-300
# A target of pure noise gives a squared bias of 0.13 to 0.53 of the variance, in 1 to 5 features.
_NOISE_IN_BIAS = 0.35
_MAX_SLOPE = 10.0  # a steeper one means that the bootstrap found next to no bias


def _random_splitter(context: FitContext, train: Dataset, config: Config) -> Splitter:
    """The halves must be alike, even in a table in date order. Groups and copies stay together."""
    table, labels = train.table, train.labels
    copies = find_copies(table, labels.y, labels.weight)
    at_random = config.with_settings(validation_time=False)
    splitter = make_splitter(table, labels, context.loss, at_random, copies)
    if (n_units := len(np.unique(splitter.units[splitter.rows]))) < _MIN_UNITS:
        raise DataError.of(
            "{booster:'boulevard'} needs {} distinct rows or groups; got {}.", _MIN_UNITS, n_units
        )
    return splitter


def _bootstrap(
    context: FitContext, config: Config, splits: Ensemble, rows: Dataset, mean: Floats
) -> Ensemble:
    """Refits to `mean`, and to `mean` plus residuals with random signs, as one model's outputs."""
    units = rows.collective_splitter().units
    signs = np.zeros((1 + _N_REPLICATES, 1, len(units)))
    for index in range(1, len(signs)):
        is_flipped = uniform(draw_key(context.seed, RandomStream.LOSS, index), units) < 0.5
        signs[index] = np.where(is_flipped, -1.0, 1.0)
    y = np.concatenate(mean + signs * (rows.labels.y - mean))
    tiled = Ensemble.of(np.zeros(len(y)), [trees * len(signs) for trees in splits.rounds()])
    replicates = Dataset(rows.table, replace(rows.labels, y=y))
    trainer = Trainer(replace(context, loss=Squared(n_targets=len(y))), [replicates], config)
    return trainer.fit(config, RunSpec(splits.n_rounds, refreshed=tiled)).ensemble


def _errors(
    context: FitContext,
    config: Config,
    splits: Ensemble,
    truth: Ensemble,
    own: Dataset,
    other: Dataset,
) -> Floats:
    """The averaged model's root mean squared error in the `other` rows, from refits to `own`."""
    mean = margins_of(own, truth, context.thread_pool)
    refits = _bootstrap(context, config, splits, own, mean)
    refitted = margins_of(other, refits, context.thread_pool)
    noiseless, *noisy = refitted.reshape(1 + _N_REPLICATES, len(mean), -1)
    bias = noiseless - margins_of(other, truth, context.thread_pool)
    unit = np.abs(own.labels.y - mean).max(axis=1, keepdims=True).clip(_TINY)  # for finite squares
    variance, squared_bias = (((noisy - noiseless) / unit) ** 2).mean(axis=0), (bias / unit) ** 2
    # The trees have smoothed `truth` once already, so the bootstrap finds only a part of the bias.
    # What the noise in `truth` cannot explain is counted twice. If the residuals show that more is
    # missing, as after a low learning rate, they give the factor.
    noise_shares = _NOISE_IN_BIAS * variance.sum(axis=1) / squared_bias.sum(axis=1).clip(_TINY)
    is_noiseless = np.arange(refits.n_trees) % refits.n_outputs < len(mean)
    first = replace(refits.only(is_noiseless), baseline=refits.baseline[: len(mean)])
    missed = (mean - margins_of(own, first, context.thread_pool)) / unit
    products = own.labels.allreduce_mean(missed * (own.labels.y - mean) / unit)
    slopes = products / own.labels.allreduce_mean(missed**2).clip(_TINY)
    factors = (2 - noise_shares).clip(1) * slopes.clip(1, _MAX_SLOPE) ** 2
    # Averaging the two models halves the variance, but not the bias.
    return unit * np.sqrt(variance / 2 + factors[:, None] * squared_bias)


def _log_errors(context: FitContext, table: Table, errors: Floats) -> Ensemble:
    """Trees that smooth the rows' errors, and predict their logarithm."""
    unit = errors.max(axis=1, keepdims=True).clip(_TINY)
    squares = Labels(np.ascontiguousarray((errors / unit) ** 2).clip(_MIN_SQUARE))
    context = replace(context, loss=Gamma(n_targets=len(unit)))
    trainer = Trainer(context, [Dataset(table, squares)], _SMOOTHING)
    trees = trainer.fit(_SMOOTHING, RunSpec(int(_SMOOTHING.n_estimators))).ensemble
    return replace(trees.scaled(0.5), baseline=trees.baseline / 2 + np.log(unit.ravel()))


def fit_boulevard(context: FitContext, train: Dataset, config: Config) -> FitResult:
    """Fit the two honest models, and the trees that give their average's standard error."""
    if train.start_margin is not None:
        raise ParameterError.of("{booster:'boulevard'} takes an {offset}, but no {start_margin}.")
    if train.table.is_on_disk:
        raise ParameterError.of("{booster:'boulevard'} needs a table in memory.")
    splitter = _random_splitter(context, train, config)
    y = train.labels.y if train.offset is None else train.labels.y - train.offset
    train = Dataset(train.table, replace(train.labels, y=y), find_splitter=lambda: splitter)
    parts = splitter.partition(2, context.seed)
    rows = [splitter.rows[parts == part] for part in range(2)]
    halves = [take_rows(train, chosen) for chosen in rows]
    n_rows = len(splitter.rows)
    mean_weight = 1.0 if train.labels.weight is None else train.labels.weight.sum() / n_rows
    config = config.with_defaults(min_child_weight=mean_weight * (n_rows / 2) ** _LEAF_POWER)
    trainers = [Trainer(context, [half], config) for half in halves]
    run = RunSpec(int(config.n_estimators))
    splits = [trainer.fit(config, run).ensemble for trainer in trainers][::-1]
    models = [trainers[i].fit(config, replace(run, refreshed=splits[i])).ensemble for i in (0, 1)]
    # Each half's bootstrap takes the other half's model for the truth. Its own model would hide the
    # bias, as the splits can reproduce that one almost exactly.
    errors = [
        _errors(context, config, splits[i], models[1 - i], halves[i], halves[1 - i]) for i in (1, 0)
    ]
    in_order = np.concatenate(errors, axis=1)[:, np.argsort(np.concatenate(rows))]
    table = take_rows(train, splitter.rows).table
    log_errors = _log_errors(context, table, in_order)
    ensemble = blended(models, np.full(2, 0.5), 1.0)
    return FitResult(table.schema, ensemble, [], inference=Inference(ensemble, log_errors))
