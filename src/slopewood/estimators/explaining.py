"""The methods that say why a model predicts what it does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Floats
from slopewood.boosting import devices
from slopewood.config.declaration import Interval
from slopewood.config.resolve import require_cpu
from slopewood.data.table import Table
from slopewood.errors import ColumnTypeError, DataError, ParameterError
from slopewood.estimators.batches import by_batches
from slopewood.estimators.predicting import Predicting
from slopewood.estimators.reading import read_start_margin
from slopewood.explain.drift import Report, check
from slopewood.explain.explanation import Explanation, ranked
from slopewood.model import inspect
from slopewood.model.schema import find_column


class Explaining(Predicting):
    """Methods of every estimator. Kernels are imported on first use, as a fit needs none."""

    @by_batches
    def explain(
        self,
        X: Any,
        background: Any = None,
        *,
        interactions: bool = False,
        start_margin: Any = None,
        used_only: bool = False,
    ) -> Explanation:
        """Split each row's margin among its columns: exact Shapley values, for any leaves.

        The values are those of the table's columns, whatever features were derived from them.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
        background : table, optional
            Rows whose values stand in for those of unknown columns; the time grows with their
            number. Without them, an unknown column follows the training rows down each tree,
            or takes the values of synthetic rows if a derived feature combines columns.
        interactions : bool
            Whether to also split each value among pairs of columns.
        start_margin : number or array, optional
            As for `predict`. It becomes part of `base`.
        used_only : bool
            Whether to leave out the columns that the model does not use, whose values are 0.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> X = np.random.default_rng(0).random((200, 3))
        >>> model = sw.BoostRegressor(n_estimators=20).fit(X, 5 * X[:, 1])
        >>> why = model.explain(X)
        >>> np.allclose(why.values.sum(axis=1) + why.base, model.predict_margin(X))
        True
        >>> next(iter(why.importance()))
        'x1'
        """
        from slopewood.explain.explainer import Engine, explain

        model = self._fitted()
        table = self._table(X)
        start = read_start_margin(model, table, start_margin)
        others = None if background is None else self._background(background)
        is_on_gpu = devices.uses_gpu(self, [table] if others is None else [table, others])
        sweeper = devices.gpu_sweeper if is_on_gpu else None
        engine = Engine(self.n_jobs, partial(devices.add_trees, self), sweeper)
        names = self._output_names()
        return explain(
            model, table, start, others, bool(interactions), bool(used_only), names, engine
        )

    def _background(self, rows: Any) -> Table:
        try:
            table = self._table(rows)
            next(table.chunks(np.empty(0, np.int64)), None)  # reports a retyped column
            table.offsets()
        except (DataError, ColumnTypeError) as error:
            raise type(error)(f"in background, {error}") from None
        if not table.n_rows:
            raise DataError("background has no rows.")
        return table

    def _output_names(self) -> list[str]:
        model = self._fitted()
        n_outputs = model.ensemble.n_outputs
        if model.distribution is not None:
            from slopewood.losses.likelihood import FAMILIES

            named = FAMILIES[model.distribution].parameters(np.zeros((n_outputs, 1)))
            return sorted(named, key=lambda name: name == "df")  # whose margin is the last
        if model.classes is not None and len(model.classes) > 2:
            return [*map(str, model.classes)]
        if model.classes is not None and n_outputs == 1:
            return [str(model.classes[1])]
        return self._target_names(n_outputs, model.n_levels)

    def _target_names(self, n_outputs: int, n_levels: int) -> list[str]:
        """Each output's target, its quantile, or both. What has no name is numbered."""
        n_targets = n_outputs // n_levels
        targets = self._fitted().roles.get("target", ())
        if len(targets) != n_targets or n_targets == 1:
            targets = tuple(map(str, range(n_targets)))
        if n_levels == 1:
            return list(targets)
        quantiles = np.ravel(getattr(self, "quantile", ())).tolist()
        levels = quantiles if len(quantiles) == n_levels else range(n_levels)
        return [
            f"{target}_{level}" if n_targets > 1 else str(level)
            for target in targets
            for level in levels
        ]

    @by_batches
    def slopes(
        self, X: Any, window: Mapping[Any, float] | None = None, *, used_only: bool = False
    ) -> Floats:
        """The margin's derivative by each column, shaped like an explanation's values.

        It comes from linear leaves and lines alone: a step between leaves has no derivative.
        It is 0 for categories, missing values and clamped ones, and per second for dates.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
        window : dict, optional
            A width for some columns, in their own units. Their slope is then the margin's change
            across a window of that width around each value, which counts the steps too.
        used_only : bool
            As for `explain`.
        """
        from slopewood.explain.explainer import Explainer, by_column
        from slopewood.explain.slopes import find_slopes

        require_cpu(self, "slopes")
        model = self._fitted()
        table = self._table(X)
        if not isinstance(window, Mapping | None):
            raise ParameterError(f"window must be a dict of widths by column; got {window!r}.")
        widths = {}
        for reference, width in (window or {}).items():
            index = find_column(model.schema, reference, "window", is_ordered=True)
            if width not in Interval(above=0):
                raise ParameterError(f"window must be above 0; got {width!r} for {reference!r}.")
            if index == model.schema.exposure:
                raise ParameterError(f"window names {reference!r}, which is the exposure.")
            widths[index] = float(width)
        sources = Explainer.of(model).inputs.sources
        n_columns = len(sources) if used_only else model.schema.n_columns
        slopes = find_slopes(model, table, widths, self.n_jobs)
        return by_column(slopes, sources, n_columns, "slopes")

    def check(self, X: Any) -> Report:
        """By column: values outside the training range, new categories and new missingness.

        Examples
        --------
        >>> import slopewood as sw
        >>> model = sw.BoostRegressor(n_estimators=1).fit([[1.0], [2.0], [3.0]], [1, 2, 3])
        >>> model.check([[2.5], [7.0]])
        Rows outside the training data: 1 of 2.
          x0  1 row   above 3, where the training data ends; as far as 7
        """
        return check(self._table(X))

    def importance(self, kind: str | None = None) -> dict[str, float]:
        """How much each column matters, largest first.

        Parameters
        ----------
        kind : "effect", "gain", "cover" or "count", optional
            "effect" is the mean size of a column's Shapley values, on synthetic rows like the
            training data. The others are totals over its splits. The default is "effect" for a
            model with derived features, and otherwise "gain".
        """
        from slopewood.explain.importance import importance

        schema = self._fitted().schema
        amounts = importance(self.model_, kind, self.n_jobs)
        return ranked([*map(schema.name, range(schema.n_columns))], amounts)

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of `importance()`, in the order of the training table."""
        from slopewood.explain.importance import importance

        amounts = importance(self._fitted(), None, self.n_jobs)
        return amounts / (amounts.sum() or 1.0)

    @by_batches
    def apply(self, X: Any) -> NDArray[np.int32]:
        """The leaf (n_rows, n_trees) that each row reaches, as its `node` in `tree_table`."""
        from slopewood.explain.explainer import Explainer

        require_cpu(self, "apply")
        return Explainer.of(self._fitted()).leaves(self._table(X), self.n_jobs)

    def tree_text(self, index: int | None = None) -> str:
        """One tree, or all, as indented conditions with each leaf's constant or equation."""
        model = self._fitted()
        names = self._output_names()
        lines = []
        for own in range(model.ensemble.n_trees) if index is None else [self._tree_index(index)]:
            output = f", output {names[own % len(names)]}" if len(names) > 1 else ""
            lines.append(f"tree {own}{output}")
            lines += inspect.tree_lines(model.ensemble.tree(own), model.schema)
        return "\n".join(lines)

    def tree_table(self) -> dict[str, Any]:
        """A row for each node of each tree, as a dict of columns for pandas, polars or Arrow."""
        model = self._fitted()
        return inspect.node_table(model.ensemble, model.schema)
