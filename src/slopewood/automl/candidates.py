"""The kinds of fit that the recipe tries. docs/defaults.md has the evidence for each.

How much the recipe does, from the table's size and the effort asked for.

Work is counted in histogram updates, never in seconds, so the model does not depend on the machine.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import MAX_TIMED_FOLDS, validation_fraction
from slopewood.config.declaration import is_set
from slopewood.config.parameters import Params
from slopewood.config.resolve import has_linear_leaves
from slopewood.losses.base import Loss
from slopewood.model.model import Link

_MAX_SYMMETRIC_DEPTH = 10
_LARGE = 100_000
# Without a limit on steps, 26 classes fit well, and 500 diverge in the first round.
_MANY_CLASSES, _MAX_CLASS_STEP = 32, 4.0
_FEW_CLASS_ROWS = 64


@dataclass(frozen=True)
class CandidateSpec:
    """Settings, and whether the fit sees the columns derived from pairs."""

    settings: dict[str, Any]
    uses_pairs: bool
    pace: float = 1.0  # multiplies the learning rate


def _member(growth: str, size: int, flags: str, pace: float = 1.0, **others: Any) -> CandidateSpec:
    settings = {
        "growth": growth,
        "max_leaves" if growth == "leafwise" else "max_depth": size,
        "linear_leaves": "linear" in flags,
        "extra_trees": "random" in flags,
        "reg_lambda": 3.0,
    }
    return CandidateSpec(settings | others, "pairs" in flags, pace)


SCOUT = _member("depthwise", 5, "", colsample_bynode=0.7, min_child_weight=3.0)
_RANDOM = _member("symmetric", 6, "linear random pairs")
_STEADY = _member("symmetric", 6, "linear")
_CAUTIOUS = _member("depthwise", 4, "", reg_lambda=10.0, colsample_bynode=0.4, subsample=0.7)
# Of 21 kinds that were tried, those that added most to a blend, for their time, come first.
_USUAL = [
    _RANDOM,
    _STEADY,
    _member("leafwise", 24, "linear random pairs", min_child_weight=2.0),
    _member("symmetric", 7, "random"),
    _member("symmetric", 6, "linear pairs"),
    _member("leafwise", 31, "", 0.8, colsample_bynode=0.25, min_child_weight=0.3, reg_lambda=1.0),
    _member("symmetric", 3, "linear pairs", 1.5),
    _CAUTIOUS,
    _member("symmetric", 8, "linear random"),
    _member("symmetric", 6, "", colsample_bynode=0.7),
    _member("leafwise", 48, "random pairs", 0.7),
    _member("leafwise", 63, "pairs", 0.7, colsample_bynode=0.4, subsample=0.8),
]
_MANY_ROWS = _member("leafwise", 63, "linear pairs", min_child_weight=20.0)


def _for_loss(member: CandidateSpec, n_outputs: int, curvature: float) -> CandidateSpec:
    """Penalties follow a row's Hessian. The more classes share a tree, the less each has."""
    settings, least, penalty = dict(member.settings), curvature, curvature
    if n_outputs > 1:
        settings["vector_leaves"] = n_outputs > 8 or settings["growth"] == "symmetric"
    if settings.get("vector_leaves"):
        least, penalty = least * min(4 / n_outputs, 1), penalty * min(8 / n_outputs, 1)
    if least < 1:
        settings["min_child_weight"] = round(settings.get("min_child_weight", 1.0) * least, 3)
    return replace(
        member, settings=settings | {"reg_lambda": round(settings["reg_lambda"] * penalty, 3)}
    )


def _for_many_classes(
    member: CandidateSpec, rows_per_class: float, curvature: float
) -> CandidateSpec:
    """A rare class has a tiny Hessian, so its Newton steps overshoot unless they are limited.

    With few rows for each class, a large shared tree would hold far more numbers than the table.
    Each class then gets a small tree of its own.
    """
    settings = member.settings | {"max_delta_step": _MAX_CLASS_STEP}
    if rows_per_class < _FEW_CLASS_ROWS:
        depth = max(int(math.log2(rows_per_class)) - 1, 2)
        size = {"max_leaves": 2**depth} if "max_leaves" in settings else {"max_depth": depth}
        settings |= size | {"vector_leaves": False, "reg_lambda": curvature}
    return replace(member, settings=settings)


def for_table(loss: Loss, n_rows: int, is_alone: bool) -> list[CandidateSpec]:
    """The members, in the order in which to try them."""
    curvature = 0.25 if loss.link in (Link.LOGIT, Link.SOFTMAX) and not is_alone else 1.0
    listed = [_MANY_ROWS] * (n_rows >= _LARGE) + [_STEADY] * is_alone + _USUAL
    listed = [_for_loss(own, loss.n_outputs, curvature) for own in listed]
    if loss.link is Link.SOFTMAX and loss.n_outputs > _MANY_CLASSES:
        return [_for_many_classes(own, n_rows / loss.n_outputs, curvature) for own in listed]
    return listed


def _adapted(member: CandidateSpec, params: Params) -> CandidateSpec:
    """Without the settings that would undercut the user's."""
    settings = dict(member.settings)
    if is_set(params, "growth") and params.growth != settings["growth"]:
        settings.pop("max_leaves", None)
        settings.pop("max_depth", None)
    if is_set(params, "max_depth"):
        depth = params.max_depth
        if not (isinstance(depth, int) and depth <= _MAX_SYMMETRIC_DEPTH):
            settings["growth"] = settings["growth"].replace("symmetric", "leafwise")
    elif is_set(params, "max_leaves") and not is_set(params, "growth"):
        settings["growth"] = "leafwise"
        settings.pop("max_depth", None)
    elif params.max_leaves not in ("auto", None):
        settings.pop("max_depth", None)
    if getattr(params, "class_subsample", None) is not None:
        settings.pop("subsample", None)
    if is_set(params, "colsample") or is_set(params, "colsample_bylevel"):
        settings.pop("colsample_bynode", None)
    settings = {name: value for name, value in settings.items() if not is_set(params, name)}
    return CandidateSpec(settings, member.uses_pairs, member.pace)


def suited(
    members: list[CandidateSpec], params: Params, has_pairs: bool
) -> Iterator[CandidateSpec]:
    """The members that still differ once the user's settings are in force."""
    seen = []
    for member in members:
        own = _adapted(member, params)
        key = own.settings, own.uses_pairs and has_pairs
        if key not in seen:
            seen.append(key)
            yield CandidateSpec(*key, own.pace)


# What else a round costs, with constant and with linear leaves, as measured on two cores.
_ROW_WORK, _TREE_WORK, _BIN_WORK = (20, 80), (3e5, 6e5), 80
_MAX_HELD_OUT, _MIN_REFIT_SHARE = 50_000, 0.075
_TINY, _SMALL = 200, 10_000
_MAX_STATISTICS = 10
_MAX_RATE = 0.17
_SCOUTED_ROWS = 50_000


@dataclass(frozen=True)
class Effort:
    """What one level of effort allows."""

    n_members: int
    pace: float  # multiplies the learning rate
    n_scored: int  # held-out rows are gathered from up to five folds until there are this many
    min_rounds: int  # that the first member may take
    max_rounds: int  # that any may
    n_rounds: int  # of the first member's cost, for all trials
    min_work: float
    max_work: float  # refits included
    n_paired: int  # numeric columns whose pairs are tried


EFFORTS = {
    "fast": Effort(1, 1.7, 100, 300, 500, 500, 1e9, 1e10, 0),
    "standard": Effort(8, 1.2, 1200, 500, 1100, 1650, 2.8e9, 8e10, 10),
    "best": Effort(12, 0.5, 20_000, 2000, 5000, 40_000, 1e11, 1e12, 10),
}


@dataclass(frozen=True)
class SearchBudget:
    """The recipe's choices for one training set."""

    effort: Effort
    members: list[CandidateSpec]
    settings: dict[str, Any]  # for all members
    rate: float
    n_concurrent: int  # members that may run at once
    n_folds: int
    share: float  # of the rows, in each fold
    refits: bool
    takes_statistics: bool
    takes_pairs: bool
    scout_share: float
    n_rows: int
    n_outputs: int
    density: float

    def round_cost(self, params: Params, n_columns: int) -> float:
        """The work of one round."""
        is_linear, n_cells = has_linear_leaves(params), self.n_rows * self.density
        n_bins = min(int(params.max_bins), n_cells + 1)
        trees = n_columns * (n_cells + _BIN_WORK * n_bins) + self.n_rows * _ROW_WORK[is_linear]
        return self.n_outputs * (trees + _TREE_WORK[is_linear])

    def work(self, first_cost: float) -> float:
        """The work for all trials, given the cost of the first one's round."""
        effort = self.effort
        most = effort.max_work / (2.2 if self.refits else 1)
        wanted = effort.n_rounds / _haste(self.n_outputs) ** 3 * first_cost
        return min(max(wanted, effort.min_work), most)


def _haste(n_outputs: int) -> float:
    """Many outputs take longer steps, and fewer."""
    return min(max(n_outputs / 6, 1), 2)


def budget_for(train: Dataset, loss: Loss, params: Params, has_eval_set: bool) -> SearchBudget:
    """The plan for a training set."""
    effort, n_rows, cells = EFFORTS[params.effort], train.labels.n_counted, train.table.sparse
    # Slopes and pairs need raw cells, which a table that is larger than memory has only on disk.
    is_on_disk = train.table.is_on_disk
    share = validation_fraction(params, _MAX_HELD_OUT / n_rows)
    is_timed = not has_eval_set and train.splitter.times is not None
    rate = float(np.interp(math.log10(n_rows), [3, 4.3, 6], [0.06, 0.1, 0.15]))
    rate *= effort.pace * _haste(loss.n_outputs)
    listed = for_table(loss, n_rows, effort.n_members == 1)
    if is_on_disk:
        listed = [replace(own, settings=own.settings | {"linear_leaves": False}) for own in listed]
    return SearchBudget(
        effort=effort,
        members=listed[: min(effort.n_members, 3 if n_rows < _TINY else len(listed))],
        settings={"max_bins": 127 if n_rows < _SMALL else 255},
        rate=min(rate, _MAX_RATE * effort.pace),
        n_concurrent=2 if n_rows < _SCOUTED_ROWS and effort.n_members > 1 else 1,
        n_folds=min(
            math.ceil(effort.n_scored / (share * n_rows)), MAX_TIMED_FOLDS if is_timed else 5
        ),
        share=share,
        # The latest rows say most about the future, however small a share they are.
        refits=(is_timed or share > _MIN_REFIT_SHARE) and not has_eval_set,
        takes_statistics=not is_set(params, "target_statistics")
        and loss.n_encodings <= _MAX_STATISTICS,
        takes_pairs=cells is None and not is_on_disk and effort.n_paired > 0 and n_rows >= _TINY,
        scout_share=min(_SCOUTED_ROWS / n_rows, 1.0),
        n_rows=n_rows,
        n_outputs=loss.n_outputs,
        density=1.0 if cells is None else cells.nnz / math.prod(cells.shape),
    )
