"""One plain fit. This is the only place where parameters become the loop's collaborators."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.backends.cpu.bins import bin_tables
from slopewood.backends.cpu.rows import CpuRows
from slopewood.boosting.callbacks import Progress, Watch
from slopewood.boosting.loop import boost
from slopewood.data.features import find_features
from slopewood.data.table import Table
from slopewood.errors import DataError, ParameterError
from slopewood.growth.frontier import Policy
from slopewood.growth.grower import Grower
from slopewood.growth.linear import Ridge
from slopewood.growth.sampling import Sampler
from slopewood.growth.split import Rules
from slopewood.losses import Loss, Squared
from slopewood.model.ensemble import Ensemble
from slopewood.params import Params
from slopewood.predict.predictor import Predictor
from slopewood.threads import Team

MOST_SYMMETRIC_DEPTH = 16


@dataclass(frozen=True)
class Examples:
    """A table with what is known about each row."""

    table: Table
    y: Floats
    weight: Floats | None = None
    start_margin: Floats | None = None  # (outputs, rows)


@dataclass(frozen=True)
class Fitted:
    """An ensemble, and each watched set's loss after every round that was tried."""

    ensemble: Ensemble
    losses: list[list[float]]


def tree_limits(params: Params) -> tuple[int | None, int | None]:
    """The most depth and leaves that the parameters allow."""
    is_leafwise = params.growth == "leafwise"
    depth = (None if is_leafwise else 6) if isinstance(params.max_depth, str) else params.max_depth
    leaves = (
        (31 if is_leafwise else None) if isinstance(params.max_leaves, str) else params.max_leaves
    )
    if params.growth == "symmetric" and (depth is None or depth > MOST_SYMMETRIC_DEPTH):
        raise ParameterError(
            f"growth='symmetric' needs a max_depth of at most {MOST_SYMMETRIC_DEPTH}; got {depth}."
        )
    return depth, leaves


def _policy(params: Params, n_rows: int) -> Policy:
    depth, leaves = tree_limits(params)
    least_rows, depth = int(params.min_samples_leaf), int(depth or n_rows)
    possible = min(max(n_rows // least_rows, 1), 2 ** min(depth, 31))
    # Without a limit that binds, the order of splits cannot matter, and whole levels are faster.
    one_at_a_time = params.growth == "leafwise" and leaves is not None and leaves < possible
    leaves = min(possible, int(leaves or possible))
    return Policy(depth, leaves, least_rows, bool(one_at_a_time), params.growth == "symmetric")


def _rules(params: Params, loss: Loss, weight: Floats | None) -> Rules:
    least_hess, least_count = float(params.min_child_weight), float(params.min_samples_leaf)
    if isinstance(loss, Squared) and (weight is None or ((weight == 0) | (weight == 1)).all()):
        least_hess, least_count = max(least_hess, least_count), 0.0  # Hessians count the rows
    penalties = float(params.reg_lambda), float(params.reg_alpha)
    return Rules(
        *penalties, least_hess, least_count if least_count > 1 else 0.0, float(params.min_gain)
    )


class Trainer:
    """Bins a training set and its evaluation sets once, for any number of fits."""

    def __init__(
        self, team: Team, sets: Sequence[Examples], loss: Loss, params: Params, seed: int
    ) -> None:
        self._team, self._sets, self._loss, self._seed = team, sets, loss, seed
        self._tables = [examples.table for examples in sets]
        self._is_exact = params.splits == "exact"
        max_bins = None if self._is_exact else int(params.max_bins)
        self._features = find_features(self._tables, sets[0].weight, max_bins, seed, team.size)
        self._bins = bin_tables(team.board, self._tables, self._features)

    def fit(
        self,
        params: Params,
        n_rounds: int,
        learning_rate: float,
        earlier: Ensemble | None = None,
        patience: int | None = None,
        held_out: Array | None = None,
    ) -> Fitted:
        """Boost until there are `n_rounds`, going on from an `earlier` ensemble if there is one.

        Training rows in `held_out` are only scored, after the evaluation sets. With `patience`,
        the last scored set decides when to stop.
        """
        train, loss, weight = self._sets[0], self._loss, self._sets[0].weight
        if held_out is not None:
            weight = np.ones(len(train.y)) if weight is None else weight.copy()
            weight[held_out] = 0.0
        if earlier is None:
            has_start = train.start_margin is not None
            baseline = np.zeros(loss.n_outputs) if has_start else loss.baseline(train.y, weight)
            earlier = Ensemble.of(baseline, [])
        policy, rules = _policy(params, len(train.y)), _rules(params, loss, weight)
        margin = self._margins(earlier)
        rows = CpuRows(
            self._team,
            self._tables,
            self._features,
            self._bins,
            train.y,
            weight,
            margin,
            loss,
            policy,
            rules,
        )
        ridge = None
        if params.linear_leaves and params.linear_leaves != "auto":
            ridge = Ridge(float(params.linear_lambda), bool(params.linear_guard), learning_rate)
        board = self._team.board
        grower = Grower(board, self._features, self._is_exact, policy, rules, learning_rate, ridge)
        sampler = Sampler(self._features, float(params.subsample), params.colsample, self._seed)
        watches = self._watches(rows, patience, held_out)
        rounds = range(earlier.n_rounds, n_rounds)
        label, total = ("Finding the rounds", None) if patience else ("Boosting", len(rounds))
        with closing(
            Progress(params.verbose, label, total, watches[-1] if watches else None)
        ) as bar:
            trees = boost(rows, grower, sampler, loss.n_outputs, rounds, [*watches, bar])
        if not np.isfinite(margin).all():
            raise DataError("the margins overflowed; lower learning_rate or rescale the target.")
        if patience:
            trees = trees[: watches[-1].n_best_rounds * loss.n_outputs]
        ensemble = Ensemble.of(earlier.baseline, [*earlier.trees(0, earlier.n_rounds), *trees])
        return Fitted(ensemble, [watch.losses for watch in watches])

    def _margins(self, earlier: Ensemble) -> Floats:
        parts = []
        for examples in self._sets:
            parts.append(earlier.starting_margins(len(examples.y), examples.start_margin))
            if earlier.n_trees:
                Predictor.of(earlier).add_to(parts[-1], examples.table, 1)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _watches(self, rows: CpuRows, patience: int | None, held_out: Array | None) -> list[Watch]:
        stops = np.cumsum([len(examples.y) for examples in self._sets]).tolist()
        scored: list[tuple[Array | slice, Examples]] = list(
            zip(map(slice, stops, stops[1:]), self._sets[1:], strict=True)
        )
        if held_out is not None:
            train = self._sets[0]
            weight = None if train.weight is None else train.weight[held_out]
            scored.append((held_out, replace(train, y=train.y[held_out], weight=weight)))
        return [
            Watch(
                rows,
                where,
                self._loss.scorer(own.y, own.weight),
                patience if own is scored[-1][1] else None,
            )
            for where, own in scored
        ]
