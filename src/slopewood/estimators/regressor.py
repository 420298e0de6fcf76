"""Boosting for numeric targets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from slopewood._runtime.arrays import Array, Floats
from slopewood.automl.dates import time_columns
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.tree_params import seed_of
from slopewood.config.declaration import documented
from slopewood.config.parameters import RegressorParams
from slopewood.config.resolve import require_cpu
from slopewood.errors import ParameterError
from slopewood.estimators.base import BaseNumericEstimator
from slopewood.estimators.batches import by_batches
from slopewood.estimators.calibrating import Calibrating, OutOfFold
from slopewood.losses import regression
from slopewood.losses.base import Labels, Loss, apply_link
from slopewood.losses.classification import Logistic, Softmax
from slopewood.losses.custom import by_row, user_loss
from slopewood.model.model import Calibration, ConformalScores, Link, Model
from slopewood.model.schema import find_column
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty import conformal

_LOSSES: dict[str, Any] = {
    kind.name: kind
    for kind in (
        regression.Squared,
        regression.Absolute,
        regression.Huber,
        regression.SquaredLog,
        regression.Quantile,
        regression.Expectile,
        regression.Poisson,
        regression.Gamma,
        regression.Tweedie,
        Logistic,
        Softmax,
    )
}
_LIMITS = {Link.LOG_1P: (-1.0, np.inf), Link.LOGIT: (0.0, 1.0)}


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostRegressor(
    MultiOutputMixin,  # type: ignore[misc]
    RegressorMixin,  # type: ignore[misc]
    Calibrating,
    BaseNumericEstimator,
    RegressorParams,
):
    """Gradient-boosted trees for one numeric target or several.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostRegressor(linear_leaves=True).fit(X, 2 * X[:, 0])
    >>> model.predict([[0.25]]).round(2)
    array([0.5])
    """

    def _make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        n_targets = len(labels.y)
        options: dict[str, Any] = {}
        if callable(self.loss):
            return user_loss(self.loss, n_targets)
        if self.loss in ("quantile", "expectile"):
            options["levels"] = levels = tuple(np.ravel(self.quantile).astype(float).tolist())
            if (np.diff(levels) <= 0).any():
                raise ParameterError(f"quantile must be a rising list; got {list(levels)}.")
        if self.loss in ("absolute", "quantile"):
            options["refits_leaves"] = bool(self.leaf_refit) and self.booster != "linear"
        elif self.loss == "huber":
            if self.huber_delta == "auto":
                options["deltas"] = regression.typical_deviations(labels)
            else:
                options["deltas"] = (float(self.huber_delta),) * n_targets
        elif self.loss == "tweedie":
            options["power"] = float(self.tweedie_power)
        return _LOSSES[self.loss](n_targets=n_targets, **options)

    def _check_calibration(self, loss: Loss, labels: Labels) -> None:
        if loss.link is Link.SOFTMAX or loss.n_outputs != len(labels.y) * loss.n_levels:
            raise ParameterError(
                f"intervals needs a prediction for each target alone; loss={loss.name!r} has none."
            )

    def _outputs(self, margin: Floats, model: Model) -> Floats:
        return apply_link(model.link, model.n_levels, margin)

    def _even_bands(self, unseen: OutOfFold) -> Iterator[ConformalScores]:
        labels = unseen.examples.labels.take(unseen.rows)
        for y, predicted in zip(labels.y, np.split(unseen.outputs, len(labels.y)), strict=True):
            yield conformal.even_band(predicted, replace(labels, y=y[None]))

    def _varying_bands(self, unseen: OutOfFold, constrained: set[int]) -> Iterator[ConformalScores]:
        rows = np.append(unseen.rows, unseen.seen_rows)
        labels = unseen.examples.labels.take(rows)
        examples, seed = unseen.examples, seed_of(self.random_state)
        # Errors of one time or group go together, but say nothing about those of the next.
        hidden = constrained | {*time_columns(examples)}
        if self.validation_group is not None:
            hidden.add(
                find_column(examples.table.schema, self.validation_group, "validation_group")
            )
        table = conformal.noise_table(examples.table, rows, hidden)
        outputs = np.hstack([unseen.outputs, unseen.seen_outputs])
        splitter = replace(examples.splitter, rows=unseen.rows)
        for y, predicted in zip(labels.y, outputs, strict=True):
            own = replace(labels, y=y[None])
            errors = conformal.Residuals(
                table, own, predicted[None], len(unseen.rows), bool(constrained)
            )
            yield errors.band(splitter, seed, self.n_jobs)

    def _bands(self, unseen: OutOfFold, calibration: Calibration) -> tuple[ConformalScores, ...]:
        labels, bands = unseen.examples.labels.take(unseen.rows), []
        predictions = np.split(unseen.outputs, len(labels.y))
        for y, predicted, band in zip(labels.y, predictions, calibration.bands, strict=True):
            factor = conformal.factors(band.width, unseen.examples.table, self.n_jobs)[unseen.rows]
            scores = conformal.interval_scores(
                band.width, factor, predicted, y, calibration.is_monotone
            )
            bands.append(ConformalScores.of(scores, labels.weight))
        return tuple(bands)

    def _calibration(self, unseen: OutOfFold) -> Calibration:
        model = self.model_
        labels = unseen.examples.labels
        signs = FeatureConstraints.of(self, model.schema, unseen.loss).signs[
            : model.schema.n_columns
        ]
        if self.intervals == "split" or model.n_levels > 1:
            found = self._even_bands(unseen)
        else:
            found = self._varying_bands(unseen, set(np.flatnonzero(signs).tolist()))
        bands = []
        for y, band in zip(labels.y, found, strict=True):
            limits = np.array(_LIMITS.get(model.link, (-np.inf, np.inf)))
            if not labels.mean(y < 0):
                limits[0] = 0.0
            bands.append(replace(band, width=replace(band.width, limits=limits)))
        return Calibration(model.ensemble, tuple(bands), bool(signs.any()))

    @by_batches
    def predict_interval(
        self, X: Any, level: float = 0.9, start_margin: Any = None
    ) -> tuple[Floats, Floats]:
        """Lower and upper bounds that hold about `level` of new targets, each shaped like y.

        This needs `intervals=True`, or `calibrate`.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(size=(2000, 1))
        >>> y = rng.normal(0, X[:, 0])
        >>> model = sw.BoostRegressor(n_estimators=20, intervals=True).fit(X, y)
        >>> lower, upper = model.predict_interval([[0.2], [0.9]], level=0.9)
        >>> bool(upper[1] - lower[1] > 2 * (upper[0] - lower[0]))
        True
        """
        require_cpu(self, "predict_interval")
        model, table, margin = self._open(X, start_margin)
        calibration, cutoffs = self._cutoffs(level, table)
        Predictor.of(model.ensemble).add_to(margin, table, self.n_jobs)
        predictions = np.split(self._outputs(margin, model), len(cutoffs))
        bounds = np.empty((2, len(cutoffs), table.n_rows))
        for target, band in enumerate(calibration.bands):
            reach = cutoffs[target] * conformal.factors(band.width, table, self.n_jobs)
            bounds[:, target] = conformal.interval(
                band.width, reach, predictions[target], calibration.is_monotone
            )
        return by_row(bounds[0]), by_row(bounds[1])
