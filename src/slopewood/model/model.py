"""A fitted model as plain data, and the check that makes it safe to hand to a kernel."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain
from typing import Any, Protocol

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.errors import DataError, ModelFileError
from slopewood.model.ensemble import Ensemble
from slopewood.model.preprocessing import Transform, Value
from slopewood.model.schema import LOOKUPS, ColumnKind, DerivedFeature, Schema

_ROUNDING = 1e-12  # 0.9 * 20 must not count as above 18
# The levels whose cutoffs `update_intervals` adapts. Those between are interpolated.
ADAPTED_LEVELS = np.array([0.01, *np.arange(1, 10) / 10, 0.95, 0.98, 0.99, 0.999])
N_QUANTILES = 64  # of each row's distribution, in a flow


class Link(StrEnum):
    """The function that maps a prediction to its raw score (margin)."""

    IDENTITY = "identity"
    LOG = "log"
    LOG_1P = "log1p"
    LOGIT = "logit"
    SOFTMAX = "softmax"


class LinkOps(Protocol):
    """What NumPy and each export supply for the links, in the manner of `preprocessing`."""

    def sort_levels(self, margins: Value, n_levels: int) -> Value:
        """Sort each run of `n_levels` outputs, in each row."""

    def softmax(self, margins: Value) -> Value:
        """The softmax over each row's outputs."""

    def sigmoid(self, margins: Value) -> Value:
        """The logistic function. Override it where there is a faster form."""
        return 1 / (1 + np.exp(-margins))


_INVERSE_LINKS: dict[Link, Callable[[LinkOps, Value], Value]] = {
    Link.IDENTITY: lambda ops, margins: margins,
    Link.LOG: lambda ops, margins: np.exp(margins),
    Link.LOG_1P: lambda ops, margins: np.expm1(margins),
    Link.LOGIT: lambda ops, margins: ops.sigmoid(margins),
    Link.SOFTMAX: lambda ops, margins: ops.softmax(margins),
}


def inverse_link(ops: LinkOps, link: Link, n_levels: int, margins: Value) -> Value:
    """Predictions from raw scores. A target's levels are sorted, so that quantiles never cross."""
    if n_levels > 1:
        margins = ops.sort_levels(margins, n_levels)
    return _INVERSE_LINKS[link](ops, margins)


@dataclass(frozen=True, eq=False)
class IntervalScale:
    """The distance from a prediction to each bound of its interval, for a conformity score of 1.

    It is a piecewise linear function of the prediction, times a factor that trees give each row.
    """

    knots: Floats = field(default_factory=lambda: np.zeros(1))  # rising predictions
    below: Floats = field(default_factory=lambda: np.ones(1))  # by knot
    above: Floats = field(default_factory=lambda: np.ones(1))
    trees: Ensemble = field(default_factory=lambda: Ensemble.of(np.zeros(1)))  # the log factor
    limits: Floats = field(default_factory=lambda: np.array([-np.inf, np.inf]))  # of the target


@dataclass(frozen=True, eq=False)
class ConformalScores:
    """One target's conformity scores, which are larger for worse predictions."""

    scores: Floats  # sorted
    mass: Floats  # their cumulative weight, in units of a new row's expected weight
    width: IntervalScale
    adapted: Floats = field(default_factory=lambda: np.empty(0))  # by ADAPTED_LEVELS, once updated

    @classmethod
    def of(
        cls, scores: Floats, weight: Floats | None, width: IntervalScale | None = None
    ) -> "ConformalScores":
        """Sort the scores of the calibration rows."""
        order = np.argsort(scores, kind="stable")
        weight = np.ones(len(scores)) if weight is None else weight
        mass = np.cumsum(weight[order]) * (weight.sum() / (weight * weight).sum())
        return cls(scores[order], mass, width or IntervalScale())

    def _ranks(self, levels: Floats | float) -> Any:
        return np.searchsorted(self.mass, levels * (self.mass[-1] + 1) * (1 - _ROUNDING))

    def quantiles(self, levels: Floats) -> Floats:
        """The cutoffs before any update. A level that needs more rows gets the highest score."""
        return self.scores.take(self._ranks(levels), mode="clip")

    def cutoff(self, level: float) -> float:
        """The score that a new row stays within with a probability of at least `level`."""
        n_rows, rank = self.mass[-1], self._ranks(level)
        if rank == len(self.scores):
            needed = math.ceil(level / (1 - level) * (1 - 1e-9))
            highest = math.floor(1e5 * n_rows / (n_rows + 1)) / 1e5
            raise DataError.of(
                "{level:{}} needs {:,} calibration rows, but the model has {:,}, counted by "
                "weight. That allows up to {}; lower the level, or calibrate on more rows.",
                level,
                needed,
                math.floor(n_rows + 1e-6),
                highest,
            )
        if len(self.adapted):
            return float(np.interp(level, ADAPTED_LEVELS, self.adapted))
        return float(self.scores[rank])


@dataclass(frozen=True, eq=False)
class Calibration:
    """Conformity scores (a band) for each target. They are valid for this ensemble only."""

    ensemble: Ensemble
    bands: tuple[ConformalScores, ...]
    is_monotone: bool = False  # whether bounds must rise with the prediction
    # By column, the bands for rows whose category in it is new. They share the widths of `bands`.
    new_categories: Mapping[int, tuple[ConformalScores, ...]] = field(default_factory=dict)
    time_column: int | None = None  # the column by which the calibration rows were held out


@dataclass(frozen=True, eq=False)
class BaselineHazard:
    """A Cox model's cumulative hazard at a margin of 0. It is valid for this ensemble only."""

    ensemble: Ensemble
    times: Floats  # at which the hazard steps up, in order
    log_hazard: Floats  # from each time on


@dataclass(frozen=True, eq=False)
class Inference:
    """What confidence intervals, bands and rating tables need. It holds for this ensemble only."""

    ensemble: Ensemble
    log_errors: Ensemble | None = None  # Boulevard's trees for the log of a row's standard error
    # An additive model has these for each leaf, in order. They are empty if it has no bags or no
    # exposure.
    leaf_errors: Floats = field(default_factory=lambda: np.empty(0))
    leaf_exposure: Floats = field(default_factory=lambda: np.empty(0))
    degrees_of_freedom: int = 0  # of the leaves' standard errors

    def carried_to(self, ensemble: Ensemble, factor: float) -> "Inference":
        """The same for an ensemble that has these leaves times a factor, and perhaps more."""
        n_leaves = int(np.count_nonzero(ensemble.nodes["left"] == 0))
        errors, exposure = (
            np.pad(amounts, (0, n_leaves - len(amounts))) if len(amounts) else amounts
            for amounts in (abs(factor) * self.leaf_errors, self.leaf_exposure)
        )
        return replace(self, ensemble=ensemble, leaf_errors=errors, leaf_exposure=exposure)


@dataclass(frozen=True, eq=False)
class Flow:
    """The shape of a distribution whose location and scale the model's ensemble predicts."""

    N_LEADING = 5  # the velocity's features before the columns, which `uncertainty.flow` lists

    velocity: Ensemble
    columns: Ints
    residuals: Floats  # the quantiles of the standardised residuals, over all rows
    floor: float  # 0 if no training target was negative, and otherwise minus infinity

    def used_columns(self) -> list[int]:
        """The columns that the velocity's trees read."""
        used = self.velocity.used_features()
        return [int(self.columns[j - self.N_LEADING]) for j in used if j >= self.N_LEADING]


@dataclass(frozen=True, eq=False)
class Conditional:
    """One encoded column's distribution, given other columns."""

    column: int
    common: Floats  # the values that are classes, perhaps NaN; one more class holds all others
    classifier: "Model | None"  # None if there is only one class
    regressor: "Model | None"  # of the others: their normal scores' flow, or only their mean
    quantiles: Floats  # of the others, at even levels; empty if there are none
    step: float  # every value is a multiple of this, unless it is 0


@dataclass(frozen=True, eq=False)
class TableModel:
    """What a synthesizer or an imputer has learned. Columns are drawn in this order."""

    conditionals: tuple[Conditional, ...]
    draws: bool  # if not, an imputer has learned only means and likeliest categories
    normal: Floats  # an imputer's, by numeric column: its mean, scale and row of precisions
    layout: Mapping[str, Any]  # a synthesizer's: the table's library and types, as JSON holds them


@dataclass(frozen=True)
class Model:
    """Everything that prediction needs: the columns, the trees, the link and the classes."""

    schema: Schema
    ensemble: Ensemble
    classes: Array | None = None
    needs_start_margin: bool = False
    link: Link = Link.IDENTITY
    n_levels: int = 1  # outputs for each target, such as quantiles
    distribution: str | None = None  # the family whose parameters the outputs are
    flow: Flow | None = None
    table_model: TableModel | None = None
    calibration: Calibration | None = None
    baseline_hazard: BaselineHazard | None = None
    # The names of the columns that held the "target", "weight" and "group".
    roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # How the command line read the training file, as JSON holds it. None in a version 1 model.
    reading: Mapping[str, Any] | None = field(default_factory=dict)
    inference: Inference | None = None

    def __post_init__(self) -> None:
        # These describe one ensemble, so new trees make them void.
        for name in "calibration", "baseline_hazard", "inference":
            if (measured := getattr(self, name)) and measured.ensemble is not self.ensemble:
                object.__setattr__(self, name, None)


def require(holds: object, what: str) -> None:
    """Refuse a model for which `holds` is false, or has any false element."""
    if holds is not True and not np.all(np.asarray(holds)):  # NumPy is slow on a plain bool
        raise ModelFileError(f"the model is corrupt: {what}.")


def check_model(model: Model) -> None:
    """Check that every index is in bounds and every tree well formed, as kernels do neither."""
    ensemble = model.ensemble
    starts = model.ensemble.starts
    require(ensemble.n_outputs > 0 and np.isfinite(ensemble.baseline), "bad baseline")
    n_classes = 2 if model.classes is None else len(model.classes)
    require(n_classes >= 2, "too few classes")
    require(n_classes in (2, ensemble.n_outputs), "outputs and classes differ")
    require(model.n_levels > 0 and ensemble.n_outputs % model.n_levels == 0, "bad levels")
    require(len(starts) > 0 and len(ensemble.rates) == ensemble.n_trees, "bad rates")
    rounds = ensemble.round_starts
    require(len(rounds) and rounds[0] == 0 and rounds[-1] == ensemble.n_trees, "bad rounds")
    require(
        (np.diff(rounds) > 0) & (rounds[1:] > 0) & (rounds[1:] % ensemble.n_outputs == 0),
        "a partial round",
    )
    require(np.isfinite(ensemble.rates), "bad rates")
    for derived in model.schema.derived:
        _check_derived(derived, model.schema)
    _check_profile(model.schema)
    totals = [len(ensemble.nodes), len(ensemble.categories), len(ensemble.terms)]
    require((starts >= 0) & (starts <= totals) & (starts[0] == 0), "bad tree offsets")
    sizes = np.diff(starts, axis=0)
    require((sizes >= [1, 0, 0]) & (starts[-1] == totals), "bad tree offsets")
    tree = np.repeat(np.arange(ensemble.n_trees), sizes[:, 0])
    _check_shape(ensemble, tree)
    _check_splits(model, tree)
    _check_leaves(model, tree)
    is_line = ensemble.is_line.reshape(-1, ensemble.n_outputs)
    require(is_line == is_line[:, :1], "a line for only some outputs")
    require(~ensemble.nodes["fills_missing"] | (sizes[tree, 0] == 1), "a line with splits")
    _check_calibration(model)
    if hazard := model.baseline_hazard:
        require(len(hazard.times) == len(hazard.log_hazard) > 0, "a bad baseline hazard")
        for rising in hazard.times, hazard.log_hazard:
            require(np.isfinite(rising).all() and np.diff(rising) >= 0, "a bad baseline hazard")
    _check_inference(model)
    if model.flow:
        _check_flow(model, model.flow)
    if model.table_model:
        _check_table_model(model.schema, model.table_model)


def _check_flow(model: Model, flow: Flow) -> None:
    require((model.ensemble.n_outputs, flow.velocity.n_outputs) == (2, 1), "a bad flow")
    require((flow.columns >= 0) & (flow.columns < model.schema.n_columns), "an unknown column")
    require(len(flow.residuals) == N_QUANTILES and np.isfinite(flow.residuals), "a bad flow")
    check_model(Model(Schema(flow.N_LEADING + len(flow.columns)), flow.velocity))


def _check_table_model(schema: Schema, table_model: TableModel) -> None:
    kinds = [column.kind for column in schema.encoded.values()]
    n_numeric = schema.n_columns - kinds.count(ColumnKind.CATEGORIES)
    n_expected = 0 if table_model.layout else n_numeric * (n_numeric + 2)
    require(len(table_model.normal) == n_expected, "a bad table model")
    for part in table_model.conditionals:
        require(0 <= part.column < schema.n_columns, "an unknown column")
        n_classes = len(part.common) + bool(len(part.quantiles))
        classes: Any = part.classifier.classes if part.classifier else [0]
        require(np.array_equal(classes, range(n_classes)), "a bad table model")
        require(0 <= part.step < np.inf and np.isfinite(part.quantiles), "a bad table model")
        if n_listed := len(schema.column(part.column).categories):
            codes = np.append(part.common, part.quantiles)
            require(~((codes < 0) | (codes > n_listed - 1)), "an unknown category")
        if part.regressor:
            is_flow = part.regressor.flow is not None
            require(len(part.quantiles) and is_flow == table_model.draws, "a bad table model")
        for model in filter(None, (part.classifier, part.regressor)):
            check_model(model)


def _check_inference(model: Model) -> None:
    if (inference := model.inference) is None:
        return
    n_leaves = np.count_nonzero(model.ensemble.nodes["left"] == 0)
    for amounts in inference.leaf_errors, inference.leaf_exposure:
        require(len(amounts) in (0, n_leaves) and amounts >= 0, "bad standard errors")
    has_errors = len(inference.leaf_errors) > 0
    require(has_errors <= inference.degrees_of_freedom < 2**31, "bad standard errors")
    if trees := inference.log_errors:
        require(trees.n_outputs == model.ensemble.n_outputs, "bad standard errors")
        check_model(Model(model.schema, trees))


def _check_calibration(model: Model) -> None:
    if model.calibration is None:
        return
    is_single = model.classes is not None or model.distribution is not None
    n_bands = 1 if is_single else model.ensemble.n_outputs // model.n_levels
    new_categories = model.calibration.new_categories
    band_sets = model.calibration.bands, *new_categories.values()
    require([len(bands) == n_bands for bands in band_sets], "a bad calibration")
    require(
        [model.schema.column(j).kind is ColumnKind.CATEGORIES for j in new_categories],
        "a bad calibration",
    )
    require(0 <= (model.calibration.time_column or 0) < model.schema.n_columns, "a bad calibration")
    for band in chain(*band_sets):
        require(len(band.adapted) in (0, len(ADAPTED_LEVELS)), "a bad calibration")
        width = band.width
        require(len(band.scores) == len(band.mass) > 0, "a bad calibration")
        require(len(width.knots) == len(width.below) == len(width.above) > 0, "a bad calibration")
        require(len(width.limits) == 2 and width.trees.n_outputs == 1, "a bad calibration")
        for rising in band.scores, band.mass, band.adapted, width.knots, width.limits:
            require(rising[:-1] <= rising[1:], "a bad calibration")
        for positive in band.mass, width.below, width.above:
            require((positive > 0) & (positive < np.inf), "a bad calibration")
        check_model(Model(model.schema, width.trees))


def _check_derived(derived: DerivedFeature, schema: Schema) -> None:
    require([0 <= source < schema.n_columns for source in derived.sources], "an unknown column")
    what = "a bad lookup" if derived.operation in LOOKUPS else "a bad derived column"
    require(Transform.of(derived, schema).is_valid(), what)


def _check_profile(schema: Schema) -> None:
    if schema.profile is None:
        return
    spans = schema.profile.spans
    require((spans["column"] >= 0) & (spans["column"] < schema.n_columns), "an unknown column")
    require((np.diff(spans["column"]) > 0).all(), "a bad profile")
    require(len(schema.profile.deciles) in (0, len(spans)), "a bad profile")
    for shares in spans["missing"], spans["rare"]:
        require((shares >= 0) & (shares <= 1), "a bad profile")


def _check_shape(ensemble: Ensemble, tree: Array) -> None:
    inner = np.flatnonzero(ensemble.nodes["left"])
    left = ensemble.nodes["left"][inner] + ensemble.starts[tree[inner], 0]
    require((left > inner) & (left + 1 < ensemble.starts[tree[inner] + 1, 0]), "a stray child")
    arrivals = np.concatenate([left, left + 1, ensemble.starts[:-1, 0]])
    require(np.bincount(arrivals, minlength=len(tree)) == 1, "a node without exactly one parent")


def _check_lists(ensemble: Ensemble, chosen: Array, tree: Array, part: int) -> None:
    """The chosen nodes' categories (part 1) or terms (part 2) must fill their array in order."""
    require(ensemble.nodes["size"] >= 0, "a list of negative length")
    chosen = chosen & (ensemble.nodes["size"] > 0)
    first = ensemble.nodes["first"][chosen] + ensemble.starts[tree[chosen], part]
    stop = first + ensemble.nodes["size"][chosen]
    require(np.append(first, ensemble.starts[-1, part]) == np.append(0, stop), "a stray list")


def _n_categories(schema: Schema, features: Array) -> Array:
    """How many categories each feature has, or -1 if it is numeric."""
    require((features >= 0) & (features < schema.n_inputs), "an unknown column")
    distinct, inverse = np.unique(features, return_inverse=True)
    described = map(schema.column, distinct.tolist())
    counts = [len(c.categories) if c.kind is ColumnKind.CATEGORIES else -1 for c in described]
    return np.array(counts, np.int64)[inverse]


def _check_splits(model: Model, tree: Array) -> None:
    nodes, codes = model.ensemble.nodes, model.ensemble.categories
    _check_lists(model.ensemble, nodes["left"] != 0, tree, 1)
    splits = nodes[nodes["left"] != 0]
    require(~np.isnan(splits["threshold"]), "a threshold that is not a number")
    limits = _n_categories(model.schema, splits["column"])
    require((codes >= 0) & (codes < np.repeat(limits, splits["size"])), "an unknown category")
    owner = np.repeat(np.arange(len(splits)), splits["size"])
    require((np.diff(codes) > 0) | (np.diff(owner) > 0), "unsorted categories")


def _check_leaves(model: Model, tree: Array) -> None:
    nodes, terms = model.ensemble.nodes, model.ensemble.terms
    _check_lists(model.ensemble, nodes["left"] == 0, tree, 2)
    require(np.isfinite(nodes["value"]) & np.isfinite(nodes["intercept"]), "a bad leaf value")
    require(_n_categories(model.schema, terms["column"]) < 0, "a slope on categories")
    is_finite = np.isfinite(terms["slope"]) & np.isfinite(terms["centre"])
    require(is_finite & (terms["low"] <= terms["high"]), "a bad slope")
