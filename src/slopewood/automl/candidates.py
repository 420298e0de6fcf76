"""The candidate models that the default ensemble tries, and its budget of work for them.

Work is counted in histogram updates, never in seconds, so the model does not depend on the machine.

The changes in error that this package's comments quote are of RMSE or log loss, on the 20 public
tables that docs/defaults.md lists, but on other splits than the one reported there. Differences
under 0.3% are within the noise. Changes in Elo are estimates, from new splits of the training rows
of those tables and of TabArena's. There the noise is about 10.
"""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import MAX_TIMED_FOLDS
from slopewood.config.resolve import Config
from slopewood.losses.base import Loss
from slopewood.model.model import Link

MAX_ENCODINGS = 10  # a target with more classes or columns than this gets no target encoding

# Sizes of table, in rows.
_TINY, _SMALL, _LARGE = 200, 10_000, 100_000
_TINY_CANDIDATES = 4
_MAX_PILOT_ROWS = 50_000
_MAX_HELD_OUT = 50_000
_MAX_FOLDS = 5
# The validation rows of a model that calibrates intervals. On six small tables, this halved the
# time of a fit with intervals, and moved their interval score by under 1%.
_FOLD_MODEL_ROWS = 300
_MIN_REFIT_FRACTION = 0.075  # a refit is not worth its time for a smaller holdout than this

# The learning rate by log10(rows), before the effort's factor. At the standard effort it is 0.07 at
# 1,000 rows and 0.18 at a million. A third lower gained about 0.3%, and took 40% longer.
_LOG_ROWS, _RATES = (3, 4.3, 6), (0.06, 0.08, 0.15)
_MAX_RATE = 0.17
_MAX_SYMMETRIC_DEPTH = 10
# The Hessian of a probability is at most this. Scaling the penalties by it lowered the error on the
# classification tables by 0.7%.
_PROBABILITY_HESSIAN = 0.25
# Without a limit on steps, 26 classes fit well, and 500 diverge in the first round.
_MANY_CLASSES, _MAX_CLASS_STEP = 32, 4.0
_FEW_CLASS_ROWS = 64

# What a round costs besides its histogram updates, as measured on two cores: for each row and each
# tree, with constant and with linear leaves, and for each bin.
_ROW_WORK, _TREE_WORK, _BIN_WORK = (20, 80), (3e5, 6e5), 80
_USUAL_ROUNDS = 150  # of a trial
_WORK_WITH_REFITS = 2.2  # the whole work, as a multiple of the trials'


@dataclass(frozen=True, kw_only=True)
class Effort:
    """What one value of the parameter `effort` allows."""

    n_candidates: int
    rate_factor: float  # multiplies the learning rate
    n_validation_rows: int  # folds are added until they hold this many rows
    min_rounds: int  # a candidate may take this many rounds, however little work is left
    max_rounds: int  # and never more than this many
    total_rounds: int  # the work for all trials, in rounds of the first candidate
    min_work: float
    max_work: float  # refits included
    n_paired_columns: int  # the numeric columns whose pairs are all tried as features
    n_screened_columns: int  # those whose pairs and triples are screened


EFFORTS = {
    "fast": Effort(
        n_candidates=2,
        rate_factor=1.7,
        n_validation_rows=300,
        min_rounds=300,
        max_rounds=500,
        total_rounds=800,
        min_work=1e9,
        max_work=1e10,
        n_paired_columns=6,
        n_screened_columns=24,
    ),
    "standard": Effort(
        n_candidates=7,
        rate_factor=1.2,
        n_validation_rows=5000,  # weights from four folds gained 22 Elo over those from one
        min_rounds=500,
        max_rounds=1100,
        total_rounds=6500,  # enough for all candidates on five folds of most tables
        min_work=4e9,
        max_work=8e10,
        # Pairs lowered the error by 1% overall, and by 15% on kin8nm. Ten columns gained 0.5% over
        # seven, and fourteen gained nothing more. Standardising the columns first did not help.
        n_paired_columns=10,
        n_screened_columns=64,
    ),
    "best": Effort(
        n_candidates=12,
        rate_factor=0.5,
        n_validation_rows=20_000,
        min_rounds=2000,
        max_rounds=5000,
        total_rounds=40_000,
        min_work=1e11,
        max_work=1e12,
        n_paired_columns=10,
        n_screened_columns=100,
    ),
}


@dataclass(frozen=True)
class CandidateSpec:
    """A candidate's settings, and whether it sees the features derived from several columns."""

    settings: dict[str, Any]
    uses_pairs: bool
    rate_factor: float = 1.0  # multiplies the learning rate


def _spec(
    growth: str, size: int, flags: str, rate_factor: float = 1.0, **others: Any
) -> CandidateSpec:
    """`size` is the leaves of a leaf-wise tree, and the depth of others."""
    settings = {
        "growth": growth,
        "max_leaves" if growth == "leafwise" else "max_depth": size,
        "linear_leaves": "linear" in flags,
        "extra_trees": "random" in flags,
        "reg_lambda": 3.0,
    }
    return CandidateSpec(settings | others, "pairs" in flags, rate_factor)


PILOT = _spec("depthwise", 5, "", colsample_bynode=0.7, min_child_weight=3.0)
# The best model alone, for small, medium and large tables. On medium ones, 24 leaves at the lower
# rate gained 84 Elo over 8 leaves.
_FIRST_CANDIDATES = [
    _spec("leafwise", 8, "linear random pairs", colsample_bynode=0.6),
    _spec("leafwise", 24, "linear random pairs", 0.6, colsample_bynode=0.6),
    _spec("leafwise", 63, "linear pairs", min_child_weight=20.0),
]
# Of 26 candidates that were tried, those that added most to a blend come first, each with the Elo
# that it added. They differ as much as possible: the worst ones alone are among the most useful.
# Group means, random formulas and split scores that allow for slopes each added under 10.
_OTHER_CANDIDATES = [
    _spec("symmetric", 6, "linear"),  # 75
    _spec("symmetric", 6, "linear random pairs"),  # 24
    _spec("symmetric", 2, "linear", 2.0, reg_lambda=10.0),  # 31
    _spec("leafwise", 96, "linear random", 1.3, colsample_bynode=0.7, reg_lambda=1.0),  # 20
    _spec(
        "leafwise",
        64,
        "pairs",
        colsample_bynode=0.15,
        subsample=0.7,
        min_child_weight=0.5,
        reg_lambda=1.0,
    ),  # 5
    _spec("symmetric", 1, "linear", 3.0, colsample_bynode=0.5, reg_lambda=10.0),  # 8
    # Together, the rest add under 10.
    _spec("leafwise", 12, "random pairs"),
    _spec("leafwise", 6, "linear", colsample_bynode=0.5, subsample=0.7),
    _spec("symmetric", 8, "linear random pairs", reg_lambda=10.0),
    _spec("leafwise", 128, "random", colsample_bynode=0.5, reg_lambda=1.0),
    _spec("leafwise", 20, "linear random pairs", 0.7, colsample_bynode=0.5, reg_lambda=6.0),
]


def _for_loss(spec: CandidateSpec, n_outputs: int, hessian: float) -> CandidateSpec:
    """Scale the penalties by a row's Hessian, which is smaller the more classes share a tree."""
    settings, weight_factor, lambda_factor = dict(spec.settings), hessian, hessian
    if n_outputs > 1:
        settings["vector_leaves"] = n_outputs > 8 or settings["growth"] == "symmetric"
    if settings.get("vector_leaves"):
        weight_factor *= min(4 / n_outputs, 1)
        lambda_factor *= min(8 / n_outputs, 1)
    if weight_factor < 1:
        min_child_weight = settings.get("min_child_weight", 1.0)
        settings["min_child_weight"] = round(min_child_weight * weight_factor, 3)
    settings["reg_lambda"] = round(settings["reg_lambda"] * lambda_factor, 3)
    return replace(spec, settings=settings)


def _for_many_classes(spec: CandidateSpec, rows_per_class: float, hessian: float) -> CandidateSpec:
    """A rare class has a tiny Hessian, so its Newton steps overshoot unless they are limited.

    With few rows for each class, a large shared tree would hold far more numbers than the table.
    Each class then gets a small tree to itself.
    """
    settings = spec.settings | {"max_delta_step": _MAX_CLASS_STEP}
    if rows_per_class < _FEW_CLASS_ROWS:
        depth = max(int(math.log2(rows_per_class)) - 1, 2)
        size = {"max_leaves": 2**depth} if "max_leaves" in settings else {"max_depth": depth}
        settings |= size | {"vector_leaves": False, "reg_lambda": hessian}
    return replace(spec, settings=settings)


def for_table(loss: Loss, n_rows: int) -> list[CandidateSpec]:
    """The candidates, in the order in which to try them."""
    has_probabilities = loss.link in (Link.LOGIT, Link.SOFTMAX)
    hessian = _PROBABILITY_HESSIAN if has_probabilities else 1.0
    first = _FIRST_CANDIDATES[bisect((_SMALL, _LARGE), n_rows)]
    specs = [first, *_OTHER_CANDIDATES]
    specs = [_for_loss(spec, loss.n_outputs, hessian) for spec in specs]
    if loss.link is Link.SOFTMAX and loss.n_outputs > _MANY_CLASSES:
        return [_for_many_classes(spec, n_rows / loss.n_outputs, hessian) for spec in specs]
    return specs


def _compatible_settings(spec: CandidateSpec, config: Config) -> dict[str, Any]:
    """A candidate's settings, without those that would replace or undercut the user's."""
    settings, fixed = dict(spec.settings), config.fixed
    if fixed.get("growth", settings["growth"]) != settings["growth"]:
        settings.pop("max_leaves", None)
        settings.pop("max_depth", None)
    if "max_depth" in fixed:
        if config.max_depth is None or config.max_depth > _MAX_SYMMETRIC_DEPTH:
            settings["growth"] = settings["growth"].replace("symmetric", "leafwise")
    elif "max_leaves" in fixed and "growth" not in fixed:
        settings["growth"] = "leafwise"
        settings.pop("max_depth", None)
    elif fixed.get("max_leaves") is not None:
        settings.pop("max_depth", None)
    if "class_subsample" in fixed:
        settings.pop("subsample", None)
    if "colsample" in fixed or "colsample_bylevel" in fixed:
        settings.pop("colsample_bynode", None)
    return {name: value for name, value in settings.items() if name not in fixed}


def adapted(specs: list[CandidateSpec], config: Config, has_pairs: bool) -> Iterator[CandidateSpec]:
    """Adapt candidates to the user's settings, and skip those that then repeat an earlier one."""
    seen = []
    for spec in specs:
        key = _compatible_settings(spec, config), spec.uses_pairs and has_pairs
        if key not in seen:
            seen.append(key)
            yield CandidateSpec(*key, spec.rate_factor)


@dataclass(frozen=True)
class SearchBudget:
    """What the default ensemble does for one training set."""

    effort: Effort
    candidates: list[CandidateSpec]
    settings: dict[str, Any]  # for all candidates
    rate: float
    n_concurrent: int  # a candidate's budget does not wait for this many trials, its own included
    n_folds: int
    fold_fraction: float  # of the rows, in each fold
    refits: bool
    encodes_targets: bool
    tries_pairs: bool
    pilot_subsample: float
    n_rows: int
    n_outputs: int
    density: float

    def round_cost(self, config: Config, n_features: int) -> float:
        """The work of one round."""
        is_linear, n_cells = bool(config.linear_leaves), self.n_rows * self.density
        n_bins = min(int(config.max_bins), n_cells + 1)
        trees = n_features * (n_cells + _BIN_WORK * n_bins) + self.n_rows * _ROW_WORK[is_linear]
        return self.n_outputs * (trees + _TREE_WORK[is_linear])

    def total_work(self, first_cost: float) -> float:
        """The work for all trials, given what a round of the first candidate costs."""
        effort = self.effort
        max_work = effort.max_work / (_WORK_WITH_REFITS if self.refits else 1)
        wanted = effort.total_rounds / _speedup(self.n_outputs) ** 4 * first_cost
        return min(max(wanted, effort.min_work), max_work)


def _speedup(n_outputs: int) -> float:
    """A round of many outputs is slow, so they get a higher learning rate and fewer rounds."""
    return min(max(n_outputs / 6, 1), 2)


def budget_for(train: Dataset, loss: Loss, config: Config, has_eval_set: bool) -> SearchBudget:
    """The budget for a training set."""
    effort, n_rows, cells = (
        EFFORTS[config.effort],
        train.labels.allreduce_n_active(),
        train.table.sparse,
    )
    # Linear leaves and pairs need the raw values, which a streamed table has only on disk.
    is_on_disk = train.table.is_on_disk
    fraction = config.holdout_fraction(_MAX_HELD_OUT / n_rows)
    is_timed = not has_eval_set and train.collective_splitter().times is not None
    rate = float(np.interp(math.log10(n_rows), _LOG_ROWS, _RATES))
    rate *= effort.rate_factor * _speedup(loss.n_outputs)
    specs = for_table(loss, n_rows)[: effort.n_candidates]
    if is_on_disk:
        specs = [replace(spec, settings=spec.settings | {"linear_leaves": False}) for spec in specs]
    is_brief = config.is_fold_model and not is_timed
    n_validation_rows = _FOLD_MODEL_ROWS if is_brief else effort.n_validation_rows
    n_folds = math.ceil(n_validation_rows / (fraction * n_rows))
    can_pair = cells is None and not is_on_disk and n_rows >= _TINY
    may_encode = "target_statistics" not in config.fixed
    budget = SearchBudget(
        effort=effort,
        candidates=specs[:_TINY_CANDIDATES] if n_rows < _TINY else specs,
        settings={"max_bins": 127 if n_rows < _SMALL else 255},  # more did not help small tables
        rate=min(rate, _MAX_RATE * effort.rate_factor),
        n_concurrent=2 if n_rows < _MAX_PILOT_ROWS else 1,
        n_folds=min(n_folds, MAX_TIMED_FOLDS if is_timed else _MAX_FOLDS),
        fold_fraction=fraction,
        # The latest rows say most about the future, however few they are.
        refits=(is_timed or fraction > _MIN_REFIT_FRACTION) and not has_eval_set,
        encodes_targets=may_encode and loss.n_encodings <= MAX_ENCODINGS,
        tries_pairs=can_pair,
        pilot_subsample=min(_MAX_PILOT_ROWS / n_rows, 1.0),
        n_rows=n_rows,
        n_outputs=loss.n_outputs,
        density=1.0 if cells is None else cells.nnz / math.prod(cells.shape),
    )
    # With many columns or classes, the work is better spent on more candidates than on more folds.
    usual = config.with_defaults(linear_leaves=True, **budget.settings)
    round_cost = budget.round_cost(usual, train.table.schema.n_inputs)
    fold_cost = round_cost * _USUAL_ROUNDS * effort.n_candidates * _WORK_WITH_REFITS
    return replace(budget, n_folds=min(budget.n_folds, max(int(effort.max_work / fold_cost), 1)))
