"""What a fitted estimator knows, and its margins for new rows."""

from collections.abc import Iterator
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from slopewood._runtime.arrays import Array, Floats
from slopewood.boosting.callbacks import EvalHistory
from slopewood.boosting.devices import add_trees, open_table
from slopewood.config.declaration import Interval
from slopewood.data.table import Table
from slopewood.errors import ParameterError
from slopewood.estimators.batches import by_batches
from slopewood.estimators.reading import Reader, read_start_margin
from slopewood.explain.drift import warn_of_changes, warn_of_lost_names
from slopewood.losses.base import apply_link
from slopewood.losses.custom import by_row
from slopewood.metrics.registry import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.inspect import Node, link_nodes
from slopewood.model.model import Link, Model

_IDENTITY = Link.IDENTITY  # a global is found faster than an enum's member


class Predicting(Reader):
    """The base of everything that needs a fitted model."""

    model_: Model
    evals_result_: list[EvalHistory]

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

    def _with(self, model: Model) -> Self:
        edited = copy(self)
        edited.model_ = model
        edited.evals_result_ = []
        return edited

    def _tree_index(self, index: int) -> int:
        n_trees = self._fitted().ensemble.n_trees
        if index not in Interval(whole=True):
            raise ParameterError(f"index must be an integer; got {index!r}.")
        if not -n_trees <= index < n_trees:
            raise IndexError(f"there is no tree {index}; the model has {n_trees}.")
        return index % n_trees

    def tree(self, index: int) -> Node:
        """The root of a tree. With several outputs, trees serve each in turn."""
        model = self._fitted()
        return link_nodes(model.ensemble.tree(self._tree_index(index)), model.schema)

    @by_batches
    def predict_margin(self, X: Any, start_margin: Any = None) -> Floats:
        """Raw scores of shape (n_rows,), or (n_rows, n_outputs) if there are several outputs."""
        return by_row(self._margins(X, start_margin))

    def staged_predict_margin(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_margin` after each round's trees."""
        return map(by_row, self._staged_margins(X, start_margin))

    def _predictions(self, margin: Floats) -> Floats:
        model = self.model_
        if len(margin) == 1 and model.link is _IDENTITY:  # the usual case, in a third of the time
            return margin[0]
        predictions = by_row(apply_link(model.link, model.n_levels, margin))
        if 1 < model.n_levels < len(margin):
            n_targets = len(margin) // model.n_levels
            return predictions.reshape(len(predictions), n_targets, model.n_levels)
        return predictions

    def _table(self, X: Any) -> Table:
        schema = self._fitted().schema
        source = open_table(X, self)
        table = Table.match(source, schema, type(self).__name__)
        if source.names is None:
            warn_of_lost_names(schema)
        return table

    def _open(self, X: Any, start_margin: Any) -> tuple[Model, Table, Floats]:
        model = self._fitted()
        table = self._table(X)
        start = read_start_margin(model, table, start_margin)
        warn_of_changes(model, table)
        return model, table, model.ensemble.starting_margins(table.n_rows, start, table.offsets())

    def _margins(self, X: Any, start_margin: Any) -> Floats:
        model, table, margin = self._open(X, start_margin)
        add_trees(self, model.ensemble, margin, table)
        return margin

    def _staged_margins(self, X: Any, start_margin: Any) -> Iterator[Floats]:
        model, table, margin = self._open(X, start_margin)

        def stages(ensemble: Ensemble) -> Iterator[Floats]:
            for trees in ensemble.rounds():
                add_trees(self, Ensemble.of(ensemble.baseline, [trees]), margin, table)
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
        """Scores by name, for `metric` or else the estimator's own.

        Rows count by `sample_weight` alone: `class_weight` is for fitting.
        """
        model = self._fitted()
        loss, rows = self._read_examples(model, None, X, y, sample_weight, start_margin, group)
        margin = model.ensemble.starting_margins(len(rows.labels), rows.start_margin, rows.offset)
        scorers = bind_metrics(self.metric if metric is None else metric, loss, rows.labels)
        for scorer in scorers:
            if scorer.name == "loss-change":  # which is measured from here
                scorer.score(margin)
        add_trees(self, model.ensemble, margin, rows.table)
        return {name: score(margin) for name, _, score in scorers}
