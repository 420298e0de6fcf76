"""Everything that prediction needs, and the check that makes it safe to hand to a kernel.

What a model keeps of its errors on unseen rows, for intervals and sets at any level.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.errors import DataError, ModelFileError
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import (
    ARITHMETIC,
    LOOKUPS,
    ColumnKind,
    DerivedFeature,
    Operation,
    Schema,
)

_ROUNDING = 1e-12  # 0.9 * 20 must not count as above 18


@dataclass(frozen=True, eq=False)
class IntervalScale:
    """How far bounds lie from a prediction, for a score of 1: a curve times a row's own factor."""

    knots: Floats = field(default_factory=lambda: np.zeros(1))  # rising predictions
    below: Floats = field(default_factory=lambda: np.ones(1))  # by knot
    above: Floats = field(default_factory=lambda: np.ones(1))
    trees: Ensemble = field(default_factory=lambda: Ensemble.of(np.zeros(1)))  # the log factor
    limits: Floats = field(default_factory=lambda: np.array([-np.inf, np.inf]))  # of the target


@dataclass(frozen=True, eq=False)
class ConformalScores:
    """One target's conformity scores, which are larger for worse predictions."""

    scores: Floats  # sorted
    mass: Floats  # their running weight, in units of what a new row is expected to weigh
    width: IntervalScale

    @classmethod
    def of(
        cls, scores: Floats, weight: Floats | None, width: IntervalScale | None = None
    ) -> "ConformalScores":
        """Sort some rows' scores."""
        order = np.argsort(scores, kind="stable")
        weight = np.ones(len(scores)) if weight is None else weight
        mass = np.cumsum(weight[order]) * (weight.sum() / (weight * weight).sum())
        return cls(scores[order], mass, width or IntervalScale())

    def cutoff(self, level: float) -> float:
        """The score that a new row stays within with a chance of at least `level`."""
        n_rows = self.mass[-1]
        rank = np.searchsorted(self.mass, level * (n_rows + 1) * (1 - _ROUNDING))
        if rank == len(self.scores):
            needed = math.ceil(level / (1 - level) * (1 - 1e-9))
            highest = math.floor(1e5 * n_rows / (n_rows + 1)) / 1e5
            raise DataError(
                f"level={level} needs {needed:,} calibration rows, but the model has "
                f"{math.floor(n_rows + 1e-6):,}, counted by weight. That allows up to {highest}; "
                "lower the level, or calibrate on more rows."
            )
        return float(self.scores[rank])


@dataclass(frozen=True, eq=False)
class Calibration:
    """A band for each target, which holds for one ensemble only."""

    ensemble: Ensemble
    bands: tuple[ConformalScores, ...]
    is_monotone: bool = False  # whether bounds must rise with the prediction
    # By column, the bands of rows whose category there is new. They share the widths of `bands`.
    new_categories: Mapping[int, tuple[ConformalScores, ...]] = field(default_factory=dict)


class Link(StrEnum):
    """What a margin is of the prediction."""

    IDENTITY = "identity"
    LOG = "log"
    LOG_1P = "log1p"
    LOGIT = "logit"
    SOFTMAX = "softmax"


@dataclass(frozen=True)
class Model:
    """Columns, trees and labels."""

    schema: Schema
    ensemble: Ensemble
    classes: Array | None = None
    needs_start_margin: bool = False
    link: Link = Link.IDENTITY
    n_levels: int = 1  # a target's outputs, which are sorted so that they never cross
    distribution: str | None = None  # the family whose parameters the outputs are
    calibration: Calibration | None = None
    # The names of the columns that held the "target", "weight" and "group".
    roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # How the command line read the training file, as JSON holds it. None in a version 1 model.
    reading: Mapping[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Whoever replaces the trees, their old errors say nothing about the new ones.
        if self.calibration and self.calibration.ensemble is not self.ensemble:
            object.__setattr__(self, "calibration", None)


def require(holds: object, what: str) -> None:
    """Refuse a model for which `holds` is not true throughout."""
    if not np.all(np.asarray(holds)):
        raise ModelFileError(f"the model is corrupt: {what}.")


def check_model(model: Model) -> None:
    """Prove every index in bounds and every tree a tree, as kernels check neither."""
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
    _check_tests(model, tree)
    _check_leaves(model, tree)
    is_line = ensemble.is_line.reshape(-1, ensemble.n_outputs)
    require(is_line == is_line[:, :1], "a line for only some outputs")
    require(~ensemble.nodes["fills_missing"] | (sizes[tree, 0] == 1), "a line with splits")
    _check_calibration(model)


def _check_calibration(model: Model) -> None:
    if model.calibration is None:
        return
    is_single = model.classes is not None or model.distribution is not None
    n_bands = 1 if is_single else model.ensemble.n_outputs // model.n_levels
    require(len(model.calibration.bands) == n_bands, "a bad calibration")
    new_categories = model.calibration.new_categories
    require(
        [model.schema.column(j).kind is ColumnKind.CATEGORIES for j in new_categories],
        "a bad calibration",
    )
    for band in chain(model.calibration.bands, *new_categories.values()):
        width = band.width
        require(len(band.scores) == len(band.mass) > 0, "a bad calibration")
        require(len(width.knots) == len(width.below) == len(width.above) > 0, "a bad calibration")
        require(len(width.limits) == 2 and width.trees.n_outputs == 1, "a bad calibration")
        for rising in band.scores, band.mass, width.knots, width.limits:
            require(rising[:-1] <= rising[1:], "a bad calibration")
        for positive in band.mass, width.below, width.above:
            require((positive > 0) & (positive < np.inf), "a bad calibration")
        check_model(Model(model.schema, width.trees))


def _check_derived(derived: DerivedFeature, schema: Schema) -> None:
    require([0 <= source < schema.n_columns for source in derived.sources], "an unknown column")
    kinds = [schema.column(source).kind for source in derived.sources]
    is_floored = derived.operation is Operation.RATIO and 0 < derived.min_divisor < np.inf
    is_plain = derived.min_divisor == -np.inf and not derived.abs_divisor
    require(is_floored or is_plain, "a bad derived column")
    require(derived.masked[0] <= derived.masked[1], "a bad derived column")
    if derived.operation in LOOKUPS:
        require(1 <= len(kinds) <= 3 and set(kinds) == {ColumnKind.CATEGORIES}, "a bad lookup")
        require(len(derived.keys) == len(derived.values) > 0, "a bad lookup")
        require(derived.keys[1:] > derived.keys[:-1], "a bad lookup")
    else:
        require(len(kinds) == 1 + (derived.operation in ARITHMETIC), "a bad derived column")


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
    """The chosen nodes' lists follow each other and use up their part of the ensemble."""
    require(ensemble.nodes["size"] >= 0, "a list of negative length")
    chosen = chosen & (ensemble.nodes["size"] > 0)
    first = ensemble.nodes["first"][chosen] + ensemble.starts[tree[chosen], part]
    stop = first + ensemble.nodes["size"][chosen]
    require(np.append(first, ensemble.starts[-1, part]) == np.append(0, stop), "a stray list")


def _n_categories(schema: Schema, columns: Array) -> Array:
    """How many categories each column has, or -1 if it holds none."""
    require((columns >= 0) & (columns < schema.n_inputs), "an unknown column")
    distinct, inverse = np.unique(columns, return_inverse=True)
    described = map(schema.column, distinct.tolist())
    counts = [len(c.categories) if c.kind is ColumnKind.CATEGORIES else -1 for c in described]
    return np.array(counts, np.int64)[inverse]


def _check_tests(model: Model, tree: Array) -> None:
    nodes, codes = model.ensemble.nodes, model.ensemble.categories
    _check_lists(model.ensemble, nodes["left"] != 0, tree, 1)
    tests = nodes[nodes["left"] != 0]
    require(~np.isnan(tests["threshold"]), "a threshold that is not a number")
    limits = _n_categories(model.schema, tests["column"])
    require((codes >= 0) & (codes < np.repeat(limits, tests["size"])), "an unknown category")
    owner = np.repeat(np.arange(len(tests)), tests["size"])
    require((np.diff(codes) > 0) | (np.diff(owner) > 0), "unsorted categories")


def _check_leaves(model: Model, tree: Array) -> None:
    nodes, terms = model.ensemble.nodes, model.ensemble.terms
    _check_lists(model.ensemble, nodes["left"] == 0, tree, 2)
    require(np.isfinite(nodes["value"]) & np.isfinite(nodes["intercept"]), "a bad leaf value")
    require(_n_categories(model.schema, terms["column"]) < 0, "a slope on categories")
    is_finite = np.isfinite(terms["slope"]) & np.isfinite(terms["centre"])
    require(is_finite & (terms["low"] <= terms["high"]), "a bad slope")
