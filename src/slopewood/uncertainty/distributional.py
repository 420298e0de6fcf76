"""Predicted distributions, and how much of their spread is the model's own doubt.

Fitting a distribution without becoming overconfident.

Trees learn the spread from training residuals, which shrink faster than those of new rows. Plain
early stopping would end the fit as soon as that shows, long before the centre is learned. So the
automatic fit scores held-out rows after a constant correction of the spread, which the model keeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.boosting.constraints import with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import validation_fraction
from slopewood.boosting.refit import (
    FoldFitter,
    choose_folds,
    fit_single,
    scored_rows,
    stop_and_refit,
)
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec
from slopewood.config.declaration import COUNT
from slopewood.config.parameters import Params
from slopewood.config.resolve import settled, stops_early
from slopewood.errors import DataError, ParameterError
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.model.ensemble import Ensemble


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
        return self._family.law(self._margin)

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
        """The least value that the target stays at or below with a chance of `level`."""
        levels = np.asarray(level)
        if levels.ndim > 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
            raise ParameterError(
                f"level must be a number above 0 and below 1, or a list of those; got {level!r}."
            )
        return self._law.ppf(levels[..., None]).T

    def _values(self, y: Any) -> Floats:
        """With the rows last, where they meet the parameters."""
        try:
            values = np.asarray(y, np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(f"y must hold numbers: {error}.") from None
        if values.ndim > 2 or (values.ndim and len(values) not in (1, len(self))):
            raise DataError(
                f"y must be one number, or have {len(self)} rows; got shape {values.shape}. For "
                "several values in every row, pass a list in a list."
            )
        return values.T

    def cdf(self, y: Any) -> Floats:
        """The chance that the target is at most `y`."""
        return self._law.cdf(self._values(y)).T

    def log_density(self, y: Any) -> Floats:
        """The logarithm of the density at `y` or, for counts, of its chance."""
        law = self._law
        return (law.logpmf if self._family.is_discrete else law.logpdf)(self._values(y)).T

    def crps(self, y: Any) -> Floats:
        """The continuous ranked probability score, in the target's unit. Lower is better."""
        return self._family.crps(self._values(y), self._margin).T

    def sample(self, n_samples: int = 1, random_state: Any = 0) -> Floats:
        """Draws of shape (n_rows, n_samples). `random_state=None` gives new ones each time."""
        if n_samples not in COUNT:
            raise ParameterError(f"n_samples must be {COUNT}; got {n_samples!r}.")
        return self._law.rvs((n_samples, len(self)), np.random.default_rng(random_state)).T


@dataclass(frozen=True)
class Uncertainty:
    """A virtual ensemble's verdict on each row (Malinin, Prokhorenkova and Ustimenko, 2021).

    `model` is the variance of the members' means, which more data would reduce. `data` is the
    mean of their variances: the noise. `members` holds their distributions, the latest first.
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


_MAX_ROUNDS = 2000
_PATIENCE = 30
_ROUNDS_WITHOUT_HOLDOUT = 10
_DOUBT_ROWS = 100
# Chosen by the held-out likelihood on seven real tables.
_TREES = {"growth": "symmetric", "reg_lambda": 8.0, "subsample": 0.5}
_RECIPE_TREES = {"linear_leaves": True, "max_bins": 100, "target_statistics": True}
_PLAIN_DEPTH = 4
_PLAIN_RATE = 0.1
_PLAIN_DISTANCE = 7.0  # rounds times their rate; much further, small tables' spreads collapse


def _settings(params: Params, **choices: object) -> Params:
    if params.booster == "linear":
        return settled(params)
    if params.max_depth is not None and params.max_leaves == "auto":
        return settled(params, **_TREES | choices)
    return settled(params, **_TREES | choices | {"growth": "depthwise"})


def _plain_settings(params: Params) -> Params:
    """Nothing corrects a plain fit's spread, so whatever the user leaves open is cautious."""
    choices: dict[str, object] = {}
    if params.growth != "leafwise" and params.max_leaves == "auto":
        choices["max_depth"] = _PLAIN_DEPTH
    if not stops_early(params):
        choices["learning_rate"] = min(_PLAIN_RATE, _PLAIN_DISTANCE / int(params.n_estimators))
    return _settings(params, **choices)


def _correction(
    context: FitContext, fitter: FoldFitter, sets: Sequence[Dataset], trial: Ensemble
) -> Floats:
    loss, scored, rows = context.loss, sets[-1], scored_rows(sets, fitter.folds[0])
    assert isinstance(loss, Likelihood)
    margin = trial.starting_margins(len(scored.labels), None, scored.offset).take(rows, axis=1)
    margin += fitter.output(context, 0, trial)
    shift = Rescaler(loss, scored.labels.take(rows), tolerance=1e-4)(margin)
    # Overfitting calls for a wider spread. Any other change is luck, unless many rows agree.
    is_widening = (np.arange(len(shift)) == 1) & (shift * loss.widening > 0)
    return np.where(is_widening, shift, shift * len(rows) / (len(rows) + _DOUBT_ROWS))


def _fit_corrected(context: FitContext, sets: Sequence[Dataset], params: Params) -> FitResult:
    """Find the rounds and the correction on the last set or a holdout, and fit to all rows."""
    train, loss = sets[0], context.loss
    is_corrected = train.start_margin is None  # which would replace the corrected baseline
    params = _settings(params, **_RECIPE_TREES)
    if is_corrected:
        params = settled(params, metric="rescaled-nloglik")
    schema = with_target_encoding(train.table.schema, params, loss.n_encodings)
    folds = choose_folds(sets, 1, validation_fraction(params), context.seed)
    fitter = FoldFitter(sets, params, schema, folds)
    if not folds:
        return fitter.fit(context, None, params, RunSpec(_ROUNDS_WITHOUT_HOLDOUT))
    run = RunSpec(_MAX_ROUNDS, patience=params.early_stopping_rounds or _PATIENCE)
    fitted, trial = stop_and_refit(context, fitter, params, run)
    if not is_corrected:
        return fitted
    baseline = fitted.ensemble.baseline + _correction(context, fitter, sets, trial)
    return replace(fitted, ensemble=replace(fitted.ensemble, baseline=baseline))


def fit_distribution(
    context: FitContext, sets: Sequence[Dataset], params: Params, earlier: Ensemble | None
) -> FitResult:
    """The automatic fit, or a plain one."""
    if params.n_estimators == "auto" and earlier is None:
        return _fit_corrected(context, sets, params)
    return fit_single(context, sets, _plain_settings(params), earlier)
