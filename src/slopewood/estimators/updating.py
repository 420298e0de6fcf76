"""The method `update`, for the estimators that have the parameter `updatable`."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

from slopewood.data.arguments import FitArgs
from slopewood.errors import ParameterError
from slopewood.estimators.base import BaseBoostEstimator
from slopewood.training.updating import with_updated_leaves


def _fit_args(name: str, given: Any) -> FitArgs:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ParameterError.of(
            "{parameter} must be a tuple (X, y) or (X, y, sample_weight).", parameter=name
        )
    return FitArgs(*given)


class UpdateMixin(BaseBoostEstimator):
    """For the estimators that have the parameter `updatable`."""

    def update(self, *, add: Any = None, remove: Any = None) -> Self:
        """Add and remove training rows, and return the estimator. If this fails, nothing changes.

        It needs a fit with `updatable`, and uses that fit's parameters. With `updatable=True`, it
        moves the leaves, and fits again only if the change is large or calls for other splits.
        With `updatable="exact"` it always fits again, and only then are removed rows forgotten.

        Parameters
        ----------
        add : tuple (X, y) or (X, y, sample_weight), optional
            New rows, which go after the others.
        remove : tuple (X, y) or (X, y, sample_weight), optional
            Training rows, which are found by their values. Of equal rows, the earliest goes.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> X, y = np.arange(100.0).reshape(-1, 1), np.arange(100.0) % 7
        >>> model = sw.BoostRegressor(n_estimators=5, updatable="exact").fit(X[:90], y[:90])
        >>> model = model.update(add=(X[90:], y[90:]), remove=(X[:10], y[:10]))
        >>> refit = sw.BoostRegressor(n_estimators=5).fit(X[10:], y[10:])
        >>> np.array_equal(model.predict(X), refit.predict(X))
        True
        """
        current, last = self.model_, self._last_fit
        if not hasattr(self, "updatable"):
            raise ParameterError("update has no meaning for an additive model; fit it again.")
        if last is None or last.current is not current.ensemble:
            raise ParameterError.of(
                "update needs the training rows, which only a fit with {updatable} keeps. A model "
                "that was loaded, unpickled or edited does not have them; fit it again."
            )
        rows = last.rows
        if remove is not None:
            rows = rows.without(current, _fit_args("remove", remove))
        if add is not None:
            rows = rows.with_added(current, _fit_args("add", add))
        if rows is last.rows:
            return self
        updated = copy(self)
        if (model := with_updated_leaves(rows, last.model, self.n_jobs)) is None:
            updated.__dict__.update(last.params, n_jobs=self.n_jobs, verbose=self.verbose)
            BaseBoostEstimator.fit(updated, *rows.arguments()[:3], rows.eval_sets or None)
        else:
            # Such a small change leaves the errors, and so the calibration, as they were.
            if rows.config.intervals and (calibration := current.calibration):
                model = replace(model, calibration=replace(calibration, ensemble=model.ensemble))
            changes = {"added": len(rows.added), "removed": len(rows.removed)}
            updated.model_, updated.evals_result_ = model, []
            updated.recipe_ = self.recipe_ | {"n_trees": model.ensemble.n_trees, "updated": changes}
            updated._last_fit = replace(last, rows=rows, current=model.ensemble)
        self.__dict__.update(vars(updated) | self.get_params(deep=False))
        return self
