"""Copies of a fitted estimator with other trees."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from slopewood.boosting import refit
from slopewood.config.declaration import Interval, check_values
from slopewood.config.resolve import require_cpu
from slopewood.data.arguments import FitArgs
from slopewood.errors import ParameterError
from slopewood.estimators.predicting import Predicting


class Editing(Predicting):
    """None of these methods changes the estimator that it is called on."""

    def slice(self, start: int | None = None, stop: int | None = None) -> Self:
        """A copy with the baseline and a range of rounds, counted as in a Python slice."""
        model = self._fitted()
        rounds = range(model.ensemble.n_rounds)[start:stop]
        return self._with(replace(model, ensemble=model.ensemble.sliced(rounds.start, rounds.stop)))

    def reweight(self, index: int, factor: float) -> Self:
        """A copy in which one tree's outputs are multiplied by a factor."""
        if factor not in Interval():
            raise ParameterError(f"factor must be a finite number; got {factor!r}.")
        model = self._fitted()
        factors = np.ones(model.ensemble.n_trees)
        factors[self._tree_index(index)] = factor
        return self._with(replace(model, ensemble=model.ensemble.scaled(factors)))

    def refresh(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None, group: Any = None
    ) -> Self:
        """A copy with the same splits, whose baseline and leaves are fitted to other rows."""
        model = self._fitted()
        check_values(self)
        require_cpu(self, "refresh")
        loss, train = self._learn_more(model, FitArgs(X, y, sample_weight, start_margin, group))
        with refit.open_context(train, loss, self) as context:
            fitted = refit.refresh(context, [train], self, model.ensemble)
        return self._with(replace(model, schema=fitted.schema, ensemble=fitted.ensemble))
