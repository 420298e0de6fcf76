"""What every boosting estimator does: fit, predict margins, show and edit its trees, and save."""

import os
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from slopewood.arrays import Array, Floats
from slopewood.boosting.callbacks import Scores
from slopewood.data.table import Table, open_source
from slopewood.errors import ParameterError
from slopewood.estimators.reading import Reader, read_start_margin
from slopewood.estimators.saved import describe_params
from slopewood.formats import native
from slopewood.losses.links import apply_link
from slopewood.losses.user import by_row
from slopewood.metrics.catalogue import bind_metrics, list_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.model.view import Node, link_nodes
from slopewood.params.conflicts import check_conflicts, stops_early
from slopewood.params.declare import Interval, check_names, check_values, is_set
from slopewood.predict.predictor import Predictor
from slopewood.recipes import plain
from slopewood.training.columns import with_roles


class Booster(Reader, BaseEstimator):  # type: ignore[misc]
    """The base of the boosting estimators."""

    model_: Model
    evals_result_: list[Scores]

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        if "__dataclass_fields__" in vars(cls):  # a user's subclass may take other arguments
            check_names(cls, settings)
        return super().__new__(cls)

    def set_params(self, **settings: Any) -> Self:
        """Change parameters, for the next fit."""
        if "__dataclass_fields__" in vars(type(self)):
            check_names(type(self), settings)
        return super().set_params(**settings)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        start_margin: Any = None,
        group: Any = None,
        eval_group: Any = None,
    ) -> Self:
        """Fit to a table. If this fails, the estimator keeps the model it had.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_rows, n_columns)
        y : array of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : array of shape (n_rows,), optional
            Only the ratios matter. A row of weight 0 has no effect.
        eval_set : tuple or list of tuples, optional
            Each is `(X, y)`, `(X, y, sample_weight)` or `(X, y, sample_weight, start_margin)`,
            and is scored after every round. The last one decides early stopping.
        start_margin : number or array of shape (n_rows,) or (n_rows, n_outputs), optional
            Replaces the baseline. Predictions then need a start margin too.
        group : array of shape (n_rows,), optional
            A label for each row, in any order: a ranker's queries, or what a holdout and
            `sampling="group"` keep whole.
        eval_group : list of arrays, optional
            A ranker's `group` for each evaluation set.
        """
        self._check_fit(eval_set is not None, group is not None)
        earlier = self.model_ if self.warm_start and hasattr(self, "model_") else None
        if earlier:
            self._check_warm_start(earlier)
            model, (loss, train) = (
                earlier,
                self._match(earlier, None, X, y, sample_weight, start_margin, group),
            )
        else:
            model, loss, train = self._learn(X, y, sample_weight, start_margin, group)
        list_metrics(self.metric, loss)
        sets = [train, *self._eval_sets(model, loss, eval_set, eval_group)]
        with plain.open_session(train, loss, self) as session:
            fitted = plain.fit_plainly(session, sets, self, earlier.ensemble if earlier else None)
        self.model_ = replace(model, schema=fitted.schema, ensemble=fitted.ensemble)
        self.evals_result_ = fitted.scores
        return self

    def _uses_group(self, has_eval_set: bool) -> bool:
        holds_out = stops_early(self) and not has_eval_set and self.validation_group is None
        return holds_out or self.sampling == "group"

    def _check_fit(self, has_eval_set: bool, has_group: bool) -> None:
        check_values(self)
        check_conflicts(self)
        for name in ("validation_time", "validation_group") if has_eval_set else ():
            if is_set(self, name):
                raise ParameterError(
                    f"{name} chooses a holdout, which eval_set replaces; give only one."
                )
        if has_group and not self._uses_group(has_eval_set):
            raise ParameterError(
                "group needs sampling='group', or a holdout to keep its groups whole."
            )

    def _check_warm_start(self, earlier: Model) -> None:
        n_rounds, schema = earlier.ensemble.n_rounds, earlier.schema
        if not isinstance(self.n_estimators, str) and self.n_estimators < n_rounds:
            raise ParameterError(
                f"with warm_start, n_estimators must be at least the {n_rounds} rounds already "
                f"fitted; got {self.n_estimators}."
            )
        asked = with_roles(schema, self.offset, getattr(self, "exposure", None))
        if (asked.offset, asked.exposure) != (schema.offset, schema.exposure):
            raise ParameterError("with warm_start, offset and exposure must stay as they were.")

    def predict_margin(self, X: Any, start_margin: Any = None) -> Floats:
        """Raw scores of shape (n_rows,), or (n_rows, n_outputs) if there are several outputs."""
        return by_row(self._margins(X, start_margin))

    def staged_predict_margin(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_margin` after each round's trees."""
        return map(by_row, self._staged_margins(X, start_margin))

    def _predictions(self, margin: Floats) -> Floats:
        model = self.model_
        predictions = by_row(apply_link(model.link, model.n_levels, margin))
        is_grid = 1 < model.n_levels < len(margin)
        return (
            predictions.reshape(len(predictions), len(margin) // model.n_levels, model.n_levels)
            if is_grid
            else predictions
        )

    def _open(self, X: Any, start_margin: Any) -> tuple[Model, Table, Floats]:
        model = self._fitted()
        table = Table.match(open_source(X), model.schema, type(self).__name__)
        start = read_start_margin(model, table, start_margin)
        return model, table, model.ensemble.starting_margins(table.n_rows, start, table.offsets())

    def _margins(self, X: Any, start_margin: Any) -> Floats:
        model, table, margin = self._open(X, start_margin)
        Predictor.of(model.ensemble).add_to(margin, table, self.n_jobs)
        return margin

    def _staged_margins(self, X: Any, start_margin: Any) -> Iterator[Floats]:
        model, table, margin = self._open(X, start_margin)

        def stages(ensemble: Ensemble) -> Iterator[Floats]:
            for trees in ensemble.rounds():
                Predictor(Ensemble.of(ensemble.baseline, [trees])).add_to(
                    margin, table, self.n_jobs
                )
                yield margin.copy()

        return stages(model.ensemble)

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        start_margin: Any = None,
        group: Any = None,
        metric: Any = None,
    ) -> dict[str, float]:
        """Scores by name, for `metric` or else the estimator's own."""
        model = self._fitted()
        loss, rows = self._match(model, None, X, y, sample_weight, start_margin, group)
        margin = model.ensemble.starting_margins(len(rows.truth), rows.start_margin, rows.offset)
        scorers = bind_metrics(self.metric if metric is None else metric, loss, rows.truth)
        for scorer in scorers:
            if scorer.name == "loss-change":  # which is measured from here
                scorer.score(margin)
        Predictor.of(model.ensemble).add_to(margin, rows.table, self.n_jobs)
        return {name: score(margin) for name, _, score in scorers}

    def _tree_index(self, index: int) -> int:
        n_trees = self._fitted().ensemble.n_trees
        if not -n_trees <= index < n_trees:
            raise IndexError(f"there is no tree {index}; the model has {n_trees}.")
        return index % n_trees

    def tree(self, index: int) -> Node:
        """The root of a tree. With several outputs, trees serve each in turn."""
        model = self._fitted()
        return link_nodes(model.ensemble.tree(self._tree_index(index)), model.schema)

    def _with(self, model: Model) -> Self:
        edited = copy(self)
        edited.model_, edited.evals_result_ = model, []
        return edited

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
        factors = np.where(
            np.arange(model.ensemble.n_trees) == self._tree_index(index), factor, 1.0
        )
        return self._with(replace(model, ensemble=model.ensemble.scaled(factors)))

    def refresh(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None, group: Any = None
    ) -> Self:
        """A copy with the same splits, whose baseline and leaves are fitted to other rows."""
        model = self._fitted()
        check_values(self)
        loss, train = self._match(model, None, X, y, sample_weight, start_margin, group)
        with plain.open_session(train, loss, self) as session:
            fitted = plain.refresh(session, [train], self, model.ensemble)
        return self._with(replace(model, schema=fitted.schema, ensemble=fitted.ensemble))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for `slopewood.load`. An old file is replaced whole."""
        model = self._fitted()
        check_values(self)
        kind = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("slopewood."))
        description = {
            "class": kind.__name__,
            "params": describe_params(self),
            "evals_result": self.evals_result_,
        }
        native.write(path, native.to_bytes(model, description))

    def _fitted(self) -> Model:
        try:
            return self.model_
        except AttributeError:
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit.") from None

    @property
    def n_estimators_(self) -> int:
        """Rounds in the fitted model."""
        return self._fitted().ensemble.n_rounds

    @property
    def n_features_in_(self) -> int:
        """Columns seen in training."""
        return self._fitted().schema.n_columns

    @property
    def feature_names_in_(self) -> Array:
        """Names of the columns seen in training, if they had any."""
        if (names := self._fitted().schema.names) is None:
            raise AttributeError("the training table had no column names.")
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags


class NumericBooster(Booster):
    """An estimator whose predictions are numbers."""

    def predict(self, X: Any, start_margin: Any = None) -> Floats:
        """Predictions of shape (n_rows,), with a further axis for several targets or levels."""
        return self._predictions(self._margins(X, start_margin))

    def staged_predict(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict` after each round's trees."""
        return map(self._predictions, self._staged_margins(X, start_margin))
