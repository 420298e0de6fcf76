"""Distributional boosting: predicted distributions, their uncertainty, and how they are fitted.

Trees learn the scale from training residuals, which shrink faster than those of new rows. Plain
early stopping would end the fit as soon as that shows, long before the mean is learned. So the
automatic fit scores validation rows after a constant correction of the scale, and keeps that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.boosting.constraints import with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import MAX_TIMED_FOLDS
from slopewood.boosting.refit import (
    FoldFitter,
    choose_folds,
    fit_single,
    scored_rows,
    stop_and_refit,
)
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec
from slopewood.config.declaration import COUNT
from slopewood.config.resolve import Config
from slopewood.data.table import Table
from slopewood.errors import DataError, ParameterError
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.model.ensemble import Ensemble
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty.flow import fit_flow

_MAX_ROUNDS = 2000
_PATIENCE = 30
_ROUNDS_WITHOUT_HOLDOUT = 10
_PRIOR_ROWS = 100  # a correction that does not widen is halved if it rests on this many rows
# These, and symmetric trees, were chosen by the held-out likelihood on seven real tables.
_TREE_SETTINGS = {"reg_lambda": 8.0, "subsample": 0.5}
_AUTOMATIC_SETTINGS = {"linear_leaves": True, "max_bins": 100, "target_statistics": True}
_N_FLOW_FOLDS, MIN_FLOW_ROWS = 4, 8
_PLAIN_DEPTH = 4
_PLAIN_RATE = 0.1
_PLAIN_TOTAL_RATE = 7.0  # rounds times their rate; much more makes a small table's scale collapse


class Distribution:
    """One distribution for each row.

    A method's argument is one number or one for each row, and gives shape (n_rows,). A list of
    levels, or values of shape (1, k) or (n_rows, k), gives shape (n_rows, k).
    """

    def __init__(self, family: Likelihood, margin: Floats) -> None:
        self._family = family
        self._margin = margin

    def __len__(self) -> int:
        return self._margin.shape[1]

    def __repr__(self) -> str:
        return f"Distribution({self._family.name!r}, {len(self)} rows)"

    @cached_property
    def _law(self) -> Any:
        return self._family.scipy_distribution(self._margin)

    @property
    def parameters(self) -> dict[str, Floats]:
        """Each row's parameters, by name."""
        return self._family.parameters(self._margin)

    def mean(self) -> Floats:
        """Each row's mean."""
        return self._family.predictions(self._margin)[0].copy()

    def variance(self) -> Floats:
        """Each row's variance. Student's t has an infinite one up to 2 degrees of freedom."""
        return self._law.var()

    def quantile(self, level: Any) -> Floats:
        """The smallest value that the target stays at or below with a probability of `level`."""
        levels = np.asarray(level)
        if levels.ndim > 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
            raise ParameterError.of(
                "{level} must be a number above 0 and below 1, or a list of those; got {!r}.", level
            )
        return self._law.ppf(levels[..., None]).T

    def _values(self, y: Any) -> Floats:
        """`y` with its rows on the last axis, so that it broadcasts against the parameters."""
        try:
            values = np.asarray(y, np.float64)
        except (TypeError, ValueError) as error:
            raise DataError.of("{y} must hold numbers: {}.", error) from None
        if values.ndim > 2 or (values.ndim and len(values) not in (1, len(self))):
            raise DataError.of(
                "{y} must be one number, or have {} rows; got shape {}. For several values in "
                "every row, pass a list in a list.",
                len(self),
                values.shape,
            )
        return values.T

    def cdf(self, y: Any) -> Floats:
        """The cumulative distribution function: the probability that the target is at most `y`."""
        return self._law.cdf(self._values(y)).T

    def log_density(self, y: Any) -> Floats:
        """The logarithm of the density at `y` or, for counts, of its probability."""
        law = self._law
        return (law.logpmf if self._family.is_discrete else law.logpdf)(self._values(y)).T

    def crps(self, y: Any) -> Floats:
        """The continuous ranked probability score, in the target's unit. Lower is better."""
        return self._family.crps(self._values(y), self._margin).T

    def sample(self, n_samples: int = 1, random_state: Any = 0) -> Floats:
        """Draws of shape (n_rows, n_samples). `random_state=None` gives new ones each time."""
        if n_samples not in COUNT:
            raise ParameterError.of("{n_samples} must be {}; got {!r}.", COUNT, n_samples)
        return self._law.rvs((n_samples, len(self)), np.random.default_rng(random_state)).T


@dataclass(frozen=True)
class Uncertainty:
    """Each row's uncertainty, by a virtual ensemble (Malinin, Prokhorenkova and Ustimenko, 2021).

    Its `members` are the distributions that several stages of one model predict, the latest first.
    Model (epistemic) uncertainty is the variance of their means, which more data would reduce. Data
    (aleatoric) uncertainty is the mean of their variances: the noise.
    """

    members: tuple[Distribution, ...]

    @cached_property
    def model(self) -> Floats:
        """The variance that is due to the model."""
        return np.var([member.mean() for member in self.members], axis=0)

    @cached_property
    def data(self) -> Floats:
        """The variance that is due to noise."""
        return np.mean([member.variance() for member in self.members], axis=0)

    @property
    def total(self) -> Floats:
        """The variance of the members' mixture."""
        return self.model + self.data


def virtual_ensemble(
    family: Likelihood,
    ensemble: Ensemble,
    margin: Floats,
    table: Table,
    n_members: int,
    n_jobs: int | None,
) -> Uncertainty:
    """Predict with evenly spaced stages from the second half of a fit, from starting margins."""
    members: list[Distribution] = []
    first = 0
    for n_later in reversed(range(n_members)):
        stop = ensemble.n_rounds - n_later * (ensemble.n_rounds // (2 * n_members))
        Predictor(ensemble.sliced(first, stop)).add_to(margin, table, n_jobs)
        members.insert(0, Distribution(family, margin.copy()))
        first = stop
    return Uncertainty(tuple(members))


def _with_tree_defaults(config: Config, **settings: object) -> Config:
    if config.booster == "linear":
        return config
    can_be_symmetric = config.max_depth is not None and "max_leaves" not in config.fixed
    growth = "symmetric" if can_be_symmetric else "depthwise"
    return config.with_defaults(growth=growth, **_TREE_SETTINGS, **settings)


def _plain_config(config: Config) -> Config:
    """Nothing corrects a plain fit's scale, so the settings that the user leaves are cautious."""
    settings: dict[str, object] = {}
    if config.growth != "leafwise" and "max_leaves" not in config.fixed:
        settings["max_depth"] = _PLAIN_DEPTH
    if not config.stops_early:
        settings["learning_rate"] = min(_PLAIN_RATE, _PLAIN_TOTAL_RATE / int(config.n_estimators))
    return _with_tree_defaults(config, **settings)


def _correction(
    context: FitContext, fitter: FoldFitter, sets: Sequence[Dataset], trial: Ensemble
) -> Floats:
    """The shift of the baseline that best suits the validation rows."""
    loss, scored, rows = context.loss, sets[-1], scored_rows(sets, fitter.folds[0])
    assert isinstance(loss, Likelihood)
    margin = trial.starting_margins(len(scored.labels), None, scored.offset).take(rows, axis=1)
    margin += fitter.output(context, 0, trial)
    shift = Rescaler(loss, scored.labels.take(rows), tolerance=1e-4)(margin)
    # Overfitting calls for a wider scale. Any other change may be noise, so it is shrunk.
    is_widening = (np.arange(len(shift)) == 1) & (shift * loss.widening > 0)
    return np.where(is_widening, shift, shift * len(rows) / (len(rows) + _PRIOR_ROWS))


def _fit_corrected(context: FitContext, sets: Sequence[Dataset], config: Config) -> FitResult:
    """Find the rounds and the correction on the last set or a holdout, and fit to all rows."""
    train, loss = sets[0], context.loss
    is_corrected = train.start_margin is None  # a start margin would replace the baseline
    config = _with_tree_defaults(config, **_AUTOMATIC_SETTINGS)
    if is_corrected:
        config = config.with_defaults(metric="rescaled-nloglik")
    schema = with_target_encoding(train.table.schema, config, loss.n_encodings)
    folds = choose_folds(sets, 1, config.holdout_fraction(), context.seed)
    fitter = FoldFitter(sets, config, schema, folds)
    if not folds:
        return fitter.fit(context, None, config, RunSpec(_ROUNDS_WITHOUT_HOLDOUT))
    run = RunSpec(_MAX_ROUNDS, patience=config.early_stopping_rounds or _PATIENCE)
    fitted, trial = stop_and_refit(context, fitter, config, run)
    if not is_corrected:
        return fitted
    baseline = fitted.ensemble.baseline + _correction(context, fitter, sets, trial)
    return replace(fitted, ensemble=replace(fitted.ensemble, baseline=baseline))


def _fit_with_flow(context: FitContext, sets: Sequence[Dataset], config: Config) -> FitResult:
    """Cross-validate a normal model, and fit a flow to its out-of-fold residuals.

    The folds' models are averaged, which lowered the CRPS by 2% compared with a refit.
    """
    train, splitter = sets[0], sets[0].collective_splitter()
    if len(sets) > 1:
        raise ParameterError.of("{distribution:'flow'} cross-validates, and takes no {eval_set}.")
    n_folds = _N_FLOW_FOLDS if splitter.times is None else MAX_TIMED_FOLDS
    folds = splitter.folds(n_folds, 1 / _N_FLOW_FOLDS, context.seed)
    if (n_held := sum(len(fold.test) for fold in folds)) < MIN_FLOW_ROWS:
        raise DataError.of(
            "{distribution:'flow'} needs {} rows to cross-validate on, but only {} of the {} "
            "sample(s) can be held out.",
            MIN_FLOW_ROWS,
            n_held,
            len(splitter.rows),
        )
    if config.is_automatic:
        config = _with_tree_defaults(config, **_AUTOMATIC_SETTINGS, metric="rescaled-nloglik")
        run = RunSpec(_MAX_ROUNDS, patience=config.early_stopping_rounds or _PATIENCE)
    else:
        config = _plain_config(config)
        run = RunSpec(int(config.n_estimators), patience=config.early_stopping_rounds)
    schema = with_target_encoding(train.table.schema, config, context.loss.n_encodings)
    fitter = FoldFitter(sets, config, schema, folds)
    trials = [fitter.fit_and_predict(context, k, config, run) for k in range(len(folds))]
    margins = [
        train.starting_margins(trial.ensemble)[:, fold.test] + trial.output
        for trial, fold in zip(trials, folds, strict=True)
    ]
    # No fold by time has learned from the latest rows, so those need a refit.
    refit = None if splitter.times is None else RunSpec(trials[0].ensemble.n_rounds)
    ensemble = fitter.refit(context, config, refit, [trial.ensemble for trial in trials])
    rows = np.concatenate([fold.test for fold in folds])
    flow = fit_flow(context, train, ensemble, rows, np.hstack(margins))
    return FitResult(fitter.learned_schema(context), ensemble, trials[0].scores, flow=flow)


def fit_distribution(
    context: FitContext, sets: Sequence[Dataset], config: Config, earlier: Ensemble | None
) -> FitResult:
    """Fit with a corrected scale if the rounds are automatic, and otherwise plainly."""
    if config.distribution == "flow":
        return _fit_with_flow(context, sets, config)
    if config.is_automatic and earlier is None:
        return _fit_corrected(context, sets, config)
    return fit_single(context, sets, _plain_config(config), earlier)
