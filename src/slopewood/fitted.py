"""The fitted model: prediction, explanation and export, and the caches that make them fast.

Margins (raw scores) have the shape (outputs, rows) throughout. A method that runs the trees takes
the estimator's `device` and `n_jobs`, as those may change after the fit.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray
from scipy.special import ndtri

from slopewood._runtime.arrays import FLOATS, Array, Floats
from slopewood.boosting import devices
from slopewood.boosting.dataset import Dataset
from slopewood.config.declaration import Interval
from slopewood.config.resolve import require_cpu
from slopewood.data import arguments, readers
from slopewood.data.table import Table, open_source
from slopewood.errors import ColumnTypeError, DataError, ParameterError
from slopewood.explain.drift import DriftMonitor, warn_of_lost_names
from slopewood.explain.explanation import Explanation
from slopewood.formats import export, files
from slopewood.losses.base import Loss, apply_link, binary_probabilities
from slopewood.losses.custom import by_row
from slopewood.losses.likelihood import Likelihood
from slopewood.metrics.registry import bind_metrics
from slopewood.model import inspect
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link, Model
from slopewood.model.schema import Schema, find_column
from slopewood.predict.predictor import Predictor
from slopewood.predict.records import RecordPredictor, Unusual
from slopewood.uncertainty import conformal
from slopewood.uncertainty.flow import transport
from slopewood.uncertainty.quantiles import NORMAL_SCORES, family_of

if TYPE_CHECKING:
    from slopewood.explain.explainer import Explainer

_IDENTITY = Link.IDENTITY  # a global is found faster than an enum's member
_MAX_RECORDS = 24  # more rows than this take longer one by one than as a table
_AS_COLUMN = np.s_[:, None]


def _as_table(record: Mapping[str, Any], schema: Schema) -> Array:
    """A record as a structured array of one row."""
    table = np.empty(1, [(str(name), object) for name in record])
    for name, cell in zip(table.dtype.names or (), record.values(), strict=True):
        table[name][0] = cell
    if schema.names:
        return table
    # A table would be matched by position, but the order of a record's keys means nothing.
    wanted = tuple(map(schema.name, range(schema.n_columns)))
    Table.match(open_source(table), replace(schema, names=wanted), "")
    return table[[*wanted]]


@dataclass(frozen=True)
class FittedModel(Model):
    """A model's data, with its behaviour. Any number of threads may share one.

    Each cache is built on first use. A copy, a pickle or `dataclasses.replace` starts without any.
    """

    owner: str = "the model"  # what error messages call the estimator
    levels: tuple[float, ...] = ()  # of a quantile or expectile loss, to name the outputs
    aft_scale: float | None = None  # the scale that an AFT loss was fitted with

    @classmethod
    def of(
        cls, model: Model, owner: str, quantile: Any, recipe: Mapping[str, Any]
    ) -> "FittedModel":
        """A model's data, with what it needs to know of its estimator's parameters and recipe."""
        data = {part.name: getattr(model, part.name) for part in fields(Model)}
        scale = recipe.get("aft_scale")
        aft_scale = scale if scale in Interval(above=0) else None
        levels = tuple(np.ravel(quantile).tolist())
        return cls(**data, owner=owner, levels=levels, aft_scale=aft_scale)

    def __getstate__(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    # Caches

    @cached_property
    def predictor(self) -> Predictor:
        """What runs the trees on a table."""
        return Predictor(self.ensemble)

    @cached_property
    def explainer(self) -> "Explainer":
        """What explains them. Its kernels are imported only now, as a fit needs none."""
        from slopewood.explain.explainer import Explainer

        return Explainer(self)

    @cached_property
    def drift_monitor(self) -> DriftMonitor:
        """What warns of unusual tables, and remembers which warnings it has given."""
        return DriftMonitor(self.schema)

    @cached_property
    def _has_fast_path(self) -> bool:
        return not self.needs_start_margin and not self.flow

    @cached_property
    def _records(self) -> RecordPredictor:
        return RecordPredictor(self, self.drift_monitor.watched)

    @cached_property
    def direct_row_shape(self) -> tuple[int, int] | None:
        """The shape of one row, if the sum of the trees on an array is its prediction."""
        schema = self.schema
        is_margin = self.link is _IDENTITY and self.classes is None and not self.distribution
        is_plain = self._has_fast_path and not (
            schema.names or schema.encoded or schema.offset_columns
        )
        is_direct = is_margin and is_plain and self.ensemble.n_outputs == 1
        return (1, schema.n_columns) if is_direct else None

    @cached_property
    def row_functions(self) -> Mapping[np.dtype, Callable[[Array], Floats]]:
        """For each float type, the function that gives the margins of an array of one row."""
        dtypes: Collection[Any] = FLOATS
        return {dtype: self._records.for_arrays(dtype) for dtype in dtypes}

    @cached_property
    def _width_predictors(self) -> list[Predictor]:
        assert self.calibration
        return [Predictor(band.width.trees) for band in self.calibration.bands]

    @cached_property
    def _error_predictor(self) -> Predictor:
        if not (self.inference and self.inference.log_errors):
            raise ParameterError.of(
                "confidence_interval needs a BoostRegressor that was fitted with "
                "{booster:'boulevard'}, and whose trees have not been edited since."
            )
        return Predictor(self.inference.log_errors)

    @cached_property
    def _velocity_predictor(self) -> Predictor:
        assert self.flow
        return Predictor(self.flow.velocity)

    # Reading rows

    def read(self, X: Any, device: str = "cpu") -> Table:
        """Match a table's columns to those of training."""
        source = devices.open_table(X, device)
        table = Table.match(source, self.schema, self.owner)
        if source.names is None:
            warn_of_lost_names(self.schema)
        return table

    def read_start_margin(self, table: Table, given: Any) -> Floats | None:
        """A start margin, which must be given if and only if the model was fitted with one."""
        if (given is not None) != self.needs_start_margin:
            was = "with one" if self.needs_start_margin else "without one"
            now = "is needed" if self.needs_start_margin else "cannot be used"
            raise DataError.of("{start_margin} {}, as the model is fitted {}.", now, was)
        if given is None:
            return None
        n_outputs = self.ensemble.n_outputs
        return arguments.read_start_margin(devices.on_host(given), table.n_rows, n_outputs)

    def read_to_predict(self, X: Any, start_margin: Any, device: str) -> tuple[Table, Floats]:
        """Read a table and warn of drift. Also return its margins before the first tree."""
        table = self.read(X, device)
        start = self.read_start_margin(table, start_margin)
        self.drift_monitor.inspect(table)
        return table, self.ensemble.starting_margins(table.n_rows, start, table.offsets())

    # Prediction

    def margins(self, X: Any, start_margin: Any, device: str, n_jobs: int | None) -> Floats:
        """The margins of a table, and then a flow's quantiles."""
        if device == "cpu" and start_margin is None and self._has_fast_path:
            try:
                if type(X) is ndarray:
                    if X.shape == (1, self.schema.n_columns) and X.dtype in FLOATS:
                        if self.schema.names:
                            warn_of_lost_names(self.schema)
                        return self.row_functions[X.dtype](X)[_AS_COLUMN]
                elif readers.is_common_frame(X) and 0 < len(X) <= _MAX_RECORDS:
                    return self._margins_by_row(X)
            except Unusual:
                pass
        table, margin = self.read_to_predict(X, start_margin, device)
        devices.add_trees(self.predictor, margin, table, device, n_jobs)
        return self.with_quantiles(margin, table, n_jobs)

    def _margins_by_row(self, X: Any) -> Floats:
        margin, rows = self._records.frame_margins(X)
        if len(rows) > 2:  # fewer rows cannot show a significant surge of missing or rare values
            columns = dict(enumerate(np.array(rows, np.float64).T))
            self.drift_monitor.inspect(self.read(X).with_schema(self.schema, columns))
        return margin

    def record_margins(self, record: Any, start_margin: Any, device: str) -> Floats:
        """The margins of one row, which is given as a mapping from column names to raw values."""
        if not isinstance(record, dict) and not isinstance(record, Mapping):  # dict is faster
            raise ColumnTypeError(
                f"record must be a dict of values by column name; got {type(record).__name__}."
            )
        if device == "cpu" and start_margin is None and self._has_fast_path:
            try:
                return self._records.record_margins(record)[_AS_COLUMN]
            except Unusual:
                pass
        return self.margins(_as_table(record, self.schema), start_margin, device, 1)

    def staged_margins(
        self, X: Any, start_margin: Any, device: str, n_jobs: int | None
    ) -> Iterator[Floats]:
        """The margins after each round. The table is checked at once, not at the first stage."""
        self.refuse_flow("a prediction after each round")
        table, margin = self.read_to_predict(X, start_margin, device)

        def stages() -> Iterator[Floats]:
            for trees in self.ensemble.rounds():
                predictor = Predictor(Ensemble.of(self.ensemble.baseline, [trees]))
                devices.add_trees(predictor, margin, table, device, n_jobs)
                yield margin.copy()

        return stages()

    @property
    def family(self) -> Likelihood:
        """A distributional model's family."""
        return family_of(self)

    def refuse_flow(self, what: str) -> None:
        """Refuse something that would change or use the ensemble alone, if a flow follows it."""
        if self.flow:
            raise ParameterError.of("{} needs a {distribution} other than 'flow'.", what)

    def transport(self, noise: Floats, margin: Floats, table: Table, n_jobs: int | None) -> Floats:
        """The targets to which the flow carries normal noise, which is (draws, rows)."""
        assert self.flow
        return transport(self.flow, self._velocity_predictor, noise, margin, table, n_jobs)

    def with_quantiles(self, margin: Floats, table: Table, n_jobs: int | None) -> Floats:
        """A table's margins, followed by its quantiles if the model has a flow."""
        if not self.flow:
            return margin
        noise = NORMAL_SCORES[:, None].repeat(table.n_rows, 1)
        return np.vstack([margin, np.sort(self.transport(noise, margin, table, n_jobs), axis=0)])

    def inverse_link(self, margin: Floats) -> Floats:
        """Margins on the target's scale, rows first: means, quantiles or probabilities."""
        if self.distribution is not None:
            return self.family.predictions(margin)[0]
        values = by_row(apply_link(self.link, self.n_levels, margin))
        if 1 < self.n_levels < len(margin):
            return values.reshape(len(values), len(margin) // self.n_levels, self.n_levels)
        return values

    def predictions(self, margin: Floats) -> Array:
        """What `predict` returns for some margins: numbers, or a classifier's labels."""
        if (classes := self.classes) is None:
            is_plain = len(margin) == 1 and self.link is _IDENTITY  # the usual case, made fast
            return margin[0] if is_plain else self.inverse_link(margin)
        if len(classes) > 2:
            return classes.take(margin.argmax(axis=0))
        return classes.take(margin[0] > 0 if len(margin) == 1 else margin.T > 0)

    def probabilities(self, margin: Floats) -> Floats:
        """What a classifier's `predict_proba` returns for some margins."""
        return binary_probabilities(margin[0]) if len(margin) == 1 else self.inverse_link(margin)

    def scores(
        self, dataset: Dataset, loss: Loss, metric: Any, device: str, n_jobs: int | None
    ) -> dict[str, float]:
        """Some metrics on a dataset, by name."""
        margin = dataset.starting_margins(self.ensemble)
        scorers = bind_metrics(metric, self.family if self.flow else loss, dataset.labels)
        for scorer in scorers:
            if scorer.name == "loss-change":  # it measures the change since its previous call
                scorer.score(margin)
        devices.add_trees(self.predictor, margin, dataset.table, device, n_jobs)
        margin = self.with_quantiles(margin, dataset.table, n_jobs)
        return {scorer.name: scorer.score(margin) for scorer in scorers}

    def intervals(
        self, X: Any, level: float, start_margin: Any, device: str, n_jobs: int | None
    ) -> tuple[Floats, Floats]:
        """A calibrated regressor's lower and upper bounds, rows first."""
        require_cpu(device, "predict_interval")
        table, margin = self.read_to_predict(X, start_margin, device)
        cutoffs = conformal.cutoffs(self, level, table)
        assert self.calibration
        self.predictor.add_to(margin, table, n_jobs)
        predictions = np.split(conformal.scored_outputs(self, margin, None), len(cutoffs))
        bounds = np.empty((2, len(cutoffs), table.n_rows))
        for target, band in enumerate(self.calibration.bands):
            factors = conformal.row_factors(self._width_predictors[target], table, n_jobs)
            bounds[:, target] = conformal.interval(
                band.width,
                cutoffs[target] * factors,
                predictions[target],
                self.calibration.is_monotone,
            )
        return by_row(bounds[0]), by_row(bounds[1])

    def confidence_intervals(
        self, X: Any, level: float, start_margin: Any, device: str, n_jobs: int | None
    ) -> tuple[Floats, Floats]:
        """A Boulevard model's lower and upper bounds for the mean, rows first."""
        require_cpu(device, "confidence_interval")
        conformal.check_level(level)
        predictor = self._error_predictor
        table, margin = self.read_to_predict(X, start_margin, device)
        self.predictor.add_to(margin, table, n_jobs)
        log_errors = predictor.ensemble.starting_margins(table.n_rows, None, None)
        predictor.add_to(log_errors, table, n_jobs)
        widths = ndtri((1 + level) / 2) * np.exp(log_errors)
        return by_row(margin - widths), by_row(margin + widths)

    def class_sets(
        self, X: Any, level: float, start_margin: Any, device: str, n_jobs: int | None
    ) -> Array:
        """A calibrated classifier's prediction sets, as booleans (rows, classes)."""
        cutoffs = conformal.cutoffs(self, level, self.read(X, device))
        margin = self.margins(X, start_margin, device, n_jobs)
        outputs = conformal.scored_outputs(self, margin, self.classes)
        return (conformal.class_scores(outputs) <= cutoffs).T

    # Explanation

    def explain(
        self,
        X: Any,
        background: Any,
        interactions: bool,
        start_margin: Any,
        used_only: bool,
        device: str,
        n_jobs: int | None,
    ) -> Explanation:
        """The SHAP values of a table."""
        from slopewood.explain.explainer import explain

        table = self.read(X, device)
        start = self.read_start_margin(table, start_margin)
        others = None if background is None else self._read_background(background, device)
        is_on_gpu = devices.uses_gpu(device, [table] if others is None else [table, others])
        return explain(
            self,
            self.explainer,
            table,
            start,
            others,
            wants_pairs=bool(interactions),
            used_only=bool(used_only),
            output_names=self.output_names(),
            add_trees=partial(devices.add_trees, self.predictor, device=device, threads=n_jobs),
            n_jobs=n_jobs,
            sweeper=devices.gpu_sweeper if is_on_gpu else None,
        )

    def _read_background(self, rows: Any, device: str) -> Table:
        try:
            table = self.read(rows, device)
            next(table.chunks(np.empty(0, np.int64)), None)  # reports a column of the wrong type
            table.offsets()
        except (DataError, ColumnTypeError) as error:
            raise error.of("in {background}, {}", error) from None
        if not table.n_rows:
            raise DataError.of("{background} has no rows.")
        return table

    def slopes(
        self, X: Any, window: Any, used_only: bool, device: str, n_jobs: int | None
    ) -> Floats:
        """The derivative of each row's margin by each column."""
        from slopewood.explain.explainer import by_column
        from slopewood.explain.slopes import find_slopes

        require_cpu(device, "slopes")
        table = self.read(X)
        if not isinstance(window, Mapping | None):
            raise ParameterError.of(
                "{window} must be a dict of widths by column; got {!r}.", window
            )
        widths = {}
        for reference, width in (window or {}).items():
            index = find_column(self.schema, reference, "window", is_ordered=True)
            if width not in Interval(above=0):
                raise ParameterError.of(
                    "{window} must be above 0; got {!r} for {column}.", width, column=reference
                )
            if index == self.schema.exposure:
                raise ParameterError.of(
                    "{window} names {column}, which is the exposure.", column=reference
                )
            widths[index] = float(width)
        sources = self.explainer.inputs.sources
        n_columns = len(sources) if used_only else self.schema.n_columns
        slopes = find_slopes(self.explainer, self.predictor, table, widths, n_jobs)
        return by_column(slopes, sources, n_columns, "slopes")

    def importance(self, kind: str | None, n_jobs: int | None) -> Floats:
        """The importance of each column."""
        from slopewood.explain.importance import importance

        return importance(self.explainer, kind, n_jobs)

    def leaves(self, X: Any, device: str, n_jobs: int | None) -> NDArray[np.int32]:
        """The leaf (rows, trees) that each row reaches."""
        require_cpu(device, "apply")
        return self.explainer.leaves(self.read(X), n_jobs)

    def output_names(self) -> list[str]:
        """A name for each output: its distribution's parameter, its class or its target."""
        n_outputs = self.ensemble.n_outputs
        if self.distribution is not None:
            named = self.family.parameters(np.zeros((n_outputs, 1)))
            return sorted(named, key=lambda name: name == "df")  # the margin of df is the last
        if self.classes is not None and len(self.classes) > 2:
            return [*map(str, self.classes)]
        if self.classes is not None and n_outputs == 1:
            return [str(self.classes[1])]
        return self.target_names(n_outputs, self.n_levels)

    def target_names(self, n_outputs: int, n_levels: int) -> list[str]:
        """Each output's target, its quantile level, or both. What has no name is numbered."""
        n_targets = n_outputs // n_levels
        names = self.roles.get("target", ())
        if len(names) != n_targets or n_targets == 1:
            names = tuple(map(str, range(n_targets)))
        if n_levels == 1:
            return list(names)
        levels = self.levels if len(self.levels) == n_levels else range(n_levels)
        return [
            f"{name}_{level}" if n_targets > 1 else str(level) for name in names for level in levels
        ]

    def tree_index(self, index: int) -> int:
        """Check the position of a tree, and count it from the start if it is negative."""
        n_trees = self.ensemble.n_trees
        if index not in Interval(whole=True):
            raise ParameterError.of("{index} must be an integer; got {!r}.", index)
        if not -n_trees <= index < n_trees:
            raise IndexError(f"there is no tree {index}; the model has {n_trees}.")
        return index % n_trees

    def tree_text(self, index: int | None) -> str:
        """One tree, or all of them, as text."""
        names = self.output_names()
        lines = []
        for tree in range(self.ensemble.n_trees) if index is None else [self.tree_index(index)]:
            output = f", output {names[tree % len(names)]}" if len(names) > 1 else ""
            lines.append(f"tree {tree}{output}")
            lines += inspect.tree_lines(self.ensemble.tree(tree), self.schema)
        return "\n".join(lines)

    # Export

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None,
        verify: Any,
        connection: str | None,
        device: str,
        n_jobs: int | None,
    ) -> float | None:
        """Write the model in another format. Return its largest error on `verify`, if given."""
        self.refuse_flow("export")
        format = export.choose_format(path, format)
        if (connection is not None) != (format == "postgresql" and verify is not None):
            raise ParameterError.of(
                "{connection} is needed to verify {format:'postgresql'}, and has no other use."
            )
        exported = export.convert(self, format, Path(path).suffix.lower(), connection)
        error = None
        if verify is not None:
            table, expected = self.read(verify, device), self.margins(verify, None, device, n_jobs)
            error = export.verify(exported, self, table, devices.on_host(verify), expected)
        files.write(path, exported.contents)
        return error
