"""What every boosting estimator does: fit, predict margins, show its trees and save itself."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from slopewood.arrays import Array, Floats
from slopewood.data import targets
from slopewood.data.table import Table, check_trainable, open_source
from slopewood.errors import DataError, ParameterError
from slopewood.formats import native
from slopewood.losses import Loss
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.model.view import Node, link_nodes
from slopewood.params import Params, check_names, check_values
from slopewood.predict.predictor import Predictor
from slopewood.recipes import fit_ensemble
from slopewood.training import Examples

# These describe a machine or a moment, not a model.
_UNSAVED = ("n_jobs", "verbose")


class Booster(Params, BaseEstimator):  # type: ignore[misc]
    """Subclasses say how targets are read and which loss is meant."""

    model_: Model
    evals_result_: list[list[float]]

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        if "__dataclass_fields__" in vars(cls):  # a user's subclass may take other arguments
            check_names(cls, settings)
        return super().__new__(cls)

    def _read_target(
        self, y: Any, n_rows: int, weight: Floats | None
    ) -> tuple[Array | None, Floats]:
        """The classes, if any, and the target as numbers."""
        raise NotImplementedError

    def _make_loss(self, classes: Array | None) -> Loss:
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        start_margin: Any = None,
    ) -> Self:
        """Fit to a table. If this fails, the estimator keeps the model it had.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_rows, n_columns)
        y : array of shape (n_rows,)
        sample_weight : array of shape (n_rows,), optional
            Only the ratios matter. A row of weight 0 has no effect.
        eval_set : tuple or list of tuples, optional
            Each is `(X, y)`, `(X, y, sample_weight)` or `(X, y, sample_weight, start_margin)`,
            and is scored after every round. The last one decides early stopping.
        start_margin : number or array of shape (n_rows,) or (n_rows, n_classes), optional
            Replaces the baseline. Predictions then need a start margin too.
        """
        self._check_params()
        source = open_source(X)
        check_trainable(source)
        weight = targets.read_weight(sample_weight, source.n_rows)
        earlier = self.model_ if self.warm_start and hasattr(self, "model_") else None
        if earlier:
            self._check_warm_start(earlier)
            model = earlier
            train = self._examples(model, source, y, sample_weight, start_margin, "y")
            loss = self._make_loss(model.classes)
        else:
            classes, numbers = self._read_target(y, source.n_rows, weight)
            table, loss = Table.learn(source, weight), self._make_loss(classes)
            blank = Ensemble.of(np.zeros(loss.n_outputs), [])
            model = Model(table.schema, blank, classes, start_margin is not None)
            train = Examples(table, numbers, weight, _start_margin(model, table, start_margin))
        sets = [train, *self._eval_sets(model, eval_set)]
        by_class = model.classes is not None
        fitted = fit_ensemble(sets, loss, self, by_class, earlier.ensemble if earlier else None)
        self.model_, self.evals_result_ = replace(model, ensemble=fitted.ensemble), fitted.losses
        return self

    def _check_params(self) -> None:
        check_values(self)
        idle = []
        if self.linear_leaves == "auto" or not self.linear_leaves:
            idle += [(name, "linear_leaves=True") for name in ("linear_guard", "linear_lambda")]
        if self.splits == "exact":
            idle.append(("max_bins", "splits='histogram'"))
        if self.n_estimators != "auto" and self.early_stopping_rounds is None:
            idle.append(("validation_fraction", "early stopping"))
        for name, needed in idle:
            if getattr(self, name) != getattr(Params, name):
                warnings.warn(f"{name} has no effect without {needed}.", stacklevel=3)

    def _check_warm_start(self, earlier: Model) -> None:
        n_rounds = earlier.ensemble.n_rounds
        if not isinstance(self.n_estimators, str) and self.n_estimators < n_rounds:
            raise ParameterError(
                f"with warm_start, n_estimators must be at least the {n_rounds} rounds already "
                f"fitted; got {self.n_estimators}."
            )

    def _examples(
        self, model: Model, source: Any, y: Any, weight: Any, start_margin: Any, what: str
    ) -> Examples:
        """Read rows for a model whose columns and classes are settled."""
        table, n_rows = Table.match(source, model.schema, type(self).__name__), source.n_rows
        if model.classes is None:
            numbers = targets.read_numbers(y, n_rows, what)
        else:
            numbers = targets.match_classes(y, n_rows, model.classes, what)
        start = _start_margin(model, table, start_margin)
        return Examples(table, numbers, targets.read_weight(weight, n_rows), start)

    def _eval_sets(self, model: Model, eval_set: Any) -> Iterator[Examples]:
        is_single = isinstance(eval_set, tuple) and eval_set and not isinstance(eval_set[0], tuple)
        listed = [] if eval_set is None else [eval_set] if is_single else eval_set
        if not isinstance(listed, list | tuple) or not all(
            isinstance(entry, tuple | list) and 2 <= len(entry) <= 4 for entry in listed
        ):
            raise ParameterError("eval_set must be a tuple (X, y), or a list of such tuples.")
        for index, entry in enumerate(listed):
            X, y, weight, start_margin = (*entry, None, None)[:4]
            try:
                source = open_source(X)
                check_trainable(source)
                yield self._examples(model, source, y, weight, start_margin, "y")
            except DataError as error:
                raise DataError(f"in eval_set {index}, {error}") from None

    def predict_margin(self, X: Any, start_margin: Any = None) -> Floats:
        """Raw scores of shape (n_rows,), or (n_rows, n_classes) for three classes or more."""
        return _by_row(self._margins(X, start_margin))

    def staged_predict_margin(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_margin` as it stood after each round."""
        return map(_by_row, self._staged_margins(X, start_margin))

    def _open(self, X: Any, start_margin: Any) -> tuple[Model, Table, Floats]:
        model = self._fitted()
        table = Table.match(open_source(X), model.schema, type(self).__name__)
        start = _start_margin(model, table, start_margin)
        return model, table, model.ensemble.starting_margins(table.n_rows, start)

    def _margins(self, X: Any, start_margin: Any) -> Floats:
        model, table, margin = self._open(X, start_margin)
        Predictor.of(model.ensemble).add_to(margin, table, self.n_jobs)
        return margin

    def _staged_margins(self, X: Any, start_margin: Any) -> Iterator[Floats]:
        model, table, margin = self._open(X, start_margin)

        def stages(ensemble: Ensemble) -> Iterator[Floats]:
            for round_ in range(ensemble.n_rounds):
                stage = Ensemble.of(ensemble.baseline, ensemble.trees(round_, round_ + 1))
                Predictor(stage).add_to(margin, table, self.n_jobs)
                yield margin.copy()

        return stages(model.ensemble)

    def tree(self, index: int) -> Node:
        """The root of a tree. With three classes or more, each round has a tree for each class."""
        model = self._fitted()
        n_trees = model.ensemble.n_trees
        if not -n_trees <= index < n_trees:
            raise IndexError(f"there is no tree {index}; the model has {n_trees}.")
        return link_nodes(model.ensemble.tree(index % n_trees), model.schema)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for `slopewood.load`. An old file is replaced whole."""
        model = self._fitted()
        check_values(self)
        names = (field.name for field in fields(self) if field.name not in _UNSAVED)
        params = {name: _plain(getattr(self, name)) for name in names}
        kind = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("slopewood."))
        description = {"class": kind.__name__, "params": params, "evals_result": self.evals_result_}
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
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _start_margin(model: Model, table: Table, given: Any) -> Floats | None:
    if (given is not None) != model.needs_start_margin:
        was = "with one" if model.needs_start_margin else "without one"
        now = "is needed" if model.needs_start_margin else "cannot be used"
        raise DataError(f"start_margin {now}, as the model is fitted {was}.")
    if given is None:
        return None
    return targets.read_start_margin(given, table.n_rows, model.ensemble.n_outputs)


def _by_row(margin: Floats) -> Floats:
    return margin[0] if len(margin) == 1 else margin.T


def _plain(value: Any) -> Any:
    """A parameter's value as JSON can hold it."""
    if isinstance(value, np.random.RandomState):
        return None
    if callable(value):
        return UNSAVED_FUNCTION
    if isinstance(value, np.generic):
        return value.item()
    return value if value is None or isinstance(value, str | int) else float(value)


UNSAVED_FUNCTION = "<a function, which is not saved>"
