"""Fitting an explainable boosting machine (Lou, Caruana, Gehrke and Hooker, 2013).

The first stage boosts a main effect for each column in turn. The second chooses pairs of columns by
that paper's FAST method, and boosts a term for each pair.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, aligned_zeros
from slopewood._runtime.rng import RandomStream, draw_key
from slopewood.boosting.callbacks import UserCallbacks
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.early_stopping import EarlyStopping, EvalHistory
from slopewood.boosting.loop import Callback, run_rounds
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.boosting.tree_params import rate_of
from slopewood.config.declaration import LIST
from slopewood.config.resolve import Config
from slopewood.data import bin_edges
from slopewood.ebm import bands, kernels
from slopewood.ebm.kernels import LANES, Bags
from slopewood.ebm.terms import N_SPARE, CellTotals, Grid, Term, term_trees
from slopewood.errors import DataError, ParameterError
from slopewood.metrics.registry import Scorer, bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Inference
from slopewood.model.schema import ColumnKind, find_columns
from slopewood.tree.split_gain import SplitParams, node_score

_MAX_ROUNDS = 5000
_PATIENCE = 40
_TOLERANCE = 2e-4
_MIN_STEPS = 12  # in a round, which also costs an evaluation of the loss
_CATEGORY_PENALTY = 10.0

_N_CELLS = 12  # along each column, when pairs are ranked
_MAX_RANKING_ROWS = 50_000

_MAX_CELLS = 2**32  # rows times columns, at two bytes each
_MAX_BINS = 2**16 - 1 - N_SPARE
_PAIRS_PER_COLUMN = 3
_MAX_PAIR_TREES = 100
_PAIR_CELLS = 60_000  # in all, which makes a file of about 9 MB
_MIN_PAIR_BINS = 16
_MAX_PAIR_BINS = 64
_MAX_SORTED = 32  # sorting more categories by effect would leak the out-of-bag rows
_MAX_PAIRED_COLUMNS = 64
_MIN_HESS = 1e-9


def _describe(term: Term, first: int, signs: Floats) -> tuple[Any, ...]:
    kind = kernels.PAIR
    if len(term.grids) == 1:
        kind = kernels.CATEGORIES if term.grids[0].edges is None else kernels.NUMBERS
    return kind, *term.shape, first, signs[term.grids[0].column]


class _Cycler:
    """The learner, which cycles through the terms. Their tables become trees only at the end."""

    def __init__(
        self, bags: Bags, terms: Sequence[Term], signs: Floats, rules: SplitParams, seed: int
    ) -> None:
        self.bags = bags
        self._seed = seed
        self._shapes = [term.shape for term in terms]
        self._is_pairs = len(terms[0].grids) == 2
        sizes = np.prod(self._shapes, axis=1)
        self._firsts = np.cumsum(sizes) - sizes
        records = [
            _describe(term, first, signs) for term, first in zip(terms, self._firsts, strict=True)
        ]
        self._terms = kernels.Terms(
            records=np.array(records, kernels.TERM),
            cells=np.stack([term.cells for term in terms]),
            tables=np.zeros((bags.n_tasks, sizes.sum())),
            by_bag=aligned_zeros((bags.n_tasks, int(sizes.sum()) * LANES), np.float64),
            best_gains=np.zeros((bags.n_tasks, LANES)),
            scales=bags.scales(),
            params=rules,
            category_params=rules._replace(
                reg_lambda=rules.reg_lambda + _CATEGORY_PENALTY, min_sum_hessian=0.0
            ),
        )
        self._work = bags.workspace(int(sizes.max()))
        self._kept = self._terms.tables

    def run_round(self, round_: int, rate: float) -> None:
        key = draw_key(self._seed, RandomStream.THRESHOLDS, round_, self._is_pairs)
        plan = kernels.CycleParams(-(-_MIN_STEPS // len(self._shapes)), rate, key)
        self.bags.take_steps(self._terms, plan, self._work)

    def keep(self) -> None:
        """Set the tables aside, as the best so far."""
        self._kept = self._terms.tables.copy()

    def errors(self, tables: list[Floats], weights: list[Floats]) -> list[Floats]:
        """The standard errors of each term's values, given the rows' weight in its cells."""
        latest = self._terms.by_bag.reshape(len(tables[0]), len(self.bags.is_bag), -1, LANES)
        parts = zip(np.split(latest, self._firsts[1:], axis=2), tables, weights, strict=True)
        return [
            bands.cell_errors(
                by_bag, self.bags.is_bag, values.reshape(len(values), -1), weight.ravel()
            ).reshape(values.shape)
            for by_bag, values, weight in parts
        ]

    def tables(self, n_outputs: int) -> list[Floats]:
        """Each term's kept values (outputs, height, width), averaged over the bags."""
        means = self._kept.reshape(n_outputs, -1, self._kept.shape[1]).sum(1) / self.bags.n_bags
        if not np.isfinite(means).all():
            raise DataError.of(
                "the predictions overflowed; lower {learning_rate} or rescale the target."
            )
        parts = np.split(means, self._firsts[1:], axis=1)
        return [part.reshape(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True)]


@dataclass(frozen=True)
class _BestRoundKeeper:
    """Keeps the best round's tables."""

    cycler: _Cycler
    monitor: EarlyStopping

    def after_round(self, round_: int) -> bool:
        if self.monitor.n_best_rounds == round_ + 1:
            self.cycler.keep()
        return False


def _run_stage(
    context: FitContext,
    cycler: _Cycler,
    config: Config,
    scored: Sequence[tuple[Array | slice, list[Scorer]]],
    label: str,
) -> list[EvalHistory]:
    """Boost, and return the scores of each set of rows. The last set decides early stopping."""
    patience = (config.early_stopping_rounds or _PATIENCE) if config.stops_early else None
    tolerance = 0.0 if config.early_stopping_rounds else _TOLERANCE
    monitors = [
        EarlyStopping(
            cycler.bags, where, scorers, patience if i == len(scored) else None, tolerance
        )
        for i, (where, scorers) in enumerate(scored, 1)
    ]
    n_rounds = _MAX_ROUNDS if config.is_automatic else int(config.n_estimators)
    context.progress.begin(
        label, None if patience else n_rounds, monitors[-1] if monitors else None
    )
    callbacks: list[Callback] = [*monitors, context.progress]
    if patience:
        cycler.keep()
        callbacks.append(_BestRoundKeeper(cycler, monitors[-1]))
    if config.callbacks is not None:
        callbacks.append(UserCallbacks(config.callbacks, monitors, False, context.clock))
    rate = rate_of(config.learning_rate)
    run_rounds(range(n_rounds), lambda round_: cycler.run_round(round_, rate(round_)), callbacks)
    return [{name: s[1:] for name, s in monitor.scores.items()} for monitor in monitors]


def _coarse(term: Term, rows: Array) -> Array:
    """Merge a term's cells into a few. The first, of missing or rare values, stays apart."""
    cells = term.cells[rows].astype(np.intp)
    return 1 + (cells - 1) * (_N_CELLS - 1) // max(term.shape[0] - 1, _N_CELLS - 1)


def _quadrants(cells: Array, amounts: Floats) -> Floats:
    """The four quadrants' sums for each two thresholds, as (4, outputs, thresholds, thresholds)."""
    tables = np.array([np.bincount(cells, by_row, _N_CELLS**2) for by_row in amounts])
    low = tables.reshape(-1, _N_CELLS, _N_CELLS).cumsum(axis=1).cumsum(axis=2)
    rows, columns, whole = low[:, :, -1:], low[:, -1:], low[:, -1:, -1:]
    return np.array([low, rows - low, columns - low, whole - rows - columns + low])


def _rank_pairs(
    terms: Mapping[int, Term],
    grad: Floats,
    hess: Floats,
    rules: SplitParams,
    is_allowed: Callable[[int, int], bool],
) -> list[tuple[int, int]]:
    """Pairs of the terms' columns, by the gain of their best split into four quadrants."""
    rows = np.flatnonzero(hess.any(axis=0))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_RANKING_ROWS)).astype(np.intp)]
    both = np.concatenate([grad, hess]).take(rows, axis=1)
    both[: len(grad)] /= np.abs(grad).max() or 1.0  # keeps the squares within float64's range
    cells = {column: _coarse(term, rows) for column, term in terms.items()}
    rules = rules._replace(reg_alpha=0.0, reg_lambda=max(rules.reg_lambda, 1.0))
    gains = {}
    for first, second in combinations(terms, 2):
        if is_allowed(first, second):
            sums: Any = _quadrants(cells[first] * _N_CELLS + cells[second], both)
            scores: Any = node_score(sums[:, : len(grad)], sums[:, len(grad) :], rules)
            gains[first, second] = scores.sum(axis=0).max(axis=(1, 2)).sum()
    return sorted(gains, key=lambda pair: -gains[pair])


def _choose_bags(context: FitContext, train: Dataset, config: Config, weight: Floats) -> Array:
    """Which rows each bag learns from. Each set of bags forms one cross-validation.

    `weight` also covers the validation sets, with a 0 for each of their rows.
    """
    n_sets = -(-config.n_bags // LANES)
    is_used = np.zeros((n_sets, len(weight), LANES), bool)
    splitter = train.collective_splitter()
    for index, bags in enumerate(np.array_split(np.arange(config.n_bags), n_sets)):
        is_used[index, splitter.rows, : len(bags)] = True
        if config.n_bags > 1:
            folds = splitter.partition(len(bags), context.seed + index)
            is_used[index, splitter.rows, folds] = False
    if is_used.any(axis=1).sum() < config.n_bags:
        raise DataError.of(
            "bagging needs more than 1 sample or group; set {n_bags:1} to use only one."
        )
    return is_used


def _is_known(weight: Floats) -> Array:
    """For each cell, whether some row had its kind of value along each of the term's columns."""
    return weight.any(axis=1, keepdims=True) & weight.any(axis=0, keepdims=True)


class _Fit:
    """The state that the two stages share."""

    def __init__(self, context: FitContext, sets: Sequence[Dataset], config: Config) -> None:
        self._context = context
        self._sets = sets
        self._config = config
        train = sets[0]
        self._schema = train.table.schema
        self._constraints = FeatureConstraints.of(config, self._schema, context.loss)
        self._weight = (
            np.ones(len(train.labels)) if train.labels.weight is None else train.labels.weight
        )
        min_sum_hessian = max(float(config.min_child_weight), _MIN_HESS)
        self._rules = SplitParams(
            float(config.reg_lambda), float(config.reg_alpha), min_sum_hessian, 0.0, 0.0
        )
        self.baseline = np.zeros(context.loss.n_outputs)
        if train.start_margin is None:
            self.baseline = context.loss.baseline(train.labels, train.offset)
        blank = Ensemble.of(self.baseline)
        margins = [dataset.starting_margins(blank) for dataset in sets]
        y = np.concatenate([dataset.labels.y for dataset in sets], axis=1)
        weight = np.pad(self._weight, (0, y.shape[1] - len(self._weight)))
        self._bags = Bags(
            context.thread_pool,
            context.loss,
            replace(train.labels, y=y, weight=weight),
            np.concatenate(margins, axis=1),
            _choose_bags(context, train, config, weight),
        )
        self.scores: list[EvalHistory] = []
        self._errors: list[Floats] = []  # by term

    def _term(self, grid: Grid) -> Term:
        cells = [grid.cells(dataset.table.column(grid.column)) for dataset in self._sets]
        return Term((grid,), np.concatenate(cells))

    def _grid(self, column: int, max_bins: int) -> Grid:
        train = self._sets[0]
        described = self._schema.column(column)
        if described.kind is ColumnKind.CATEGORIES:  # which are listed commonest first
            return Grid(column, codes=np.arange(min(len(described.categories), max_bins)))
        weight = train.labels.weight
        sample = bin_edges.sample_rows(len(train.labels), weight, max_bins, self._context.seed)
        edges = bin_edges.quantile_edges(train.table.column(column), weight, max_bins, sample)
        return Grid(column, edges)

    def main_terms(self) -> list[Term]:
        """A main effect for each column that varies."""
        terms = []
        for column in range(self._schema.n_columns):
            if column not in self._schema.unused_columns:
                is_listed = self._schema.column(column).kind is ColumnKind.CATEGORIES
                max_bins = _MAX_BINS if is_listed else int(self._config.max_bins)
                term = self._term(self._grid(column, max_bins))
                if np.count_nonzero(term.totals(self._weight)) > 1:
                    terms.append(term)
        return terms

    def _pair_side(self, column: int, values: Floats, n_bins: int) -> Term:
        """A coarser grid. A few categories are sorted by their main effect, for ordered splits."""
        grid = self._grid(column, n_bins)
        if grid.codes is not None and N_SPARE < values.shape[1] <= _MAX_SORTED + N_SPARE:
            effects = values[:, N_SPARE + grid.codes, 0]
            widest = effects[np.ptp(effects, axis=1).argmax()]
            grid = replace(grid, codes=np.argsort(widest, kind="stable"))
        return self._term(grid)

    def named_pairs(self) -> list[list[int]] | None:
        """The pairs of columns that the user lists, if any."""
        listed: Any = self._config.pairs
        if listed not in LIST:
            return None
        pairs = []
        for given in listed:
            pair = sorted(find_columns(self._schema, given, "pairs"))
            if len(pair) != 2:
                raise ParameterError.of(
                    "{pairs} must list pairs of two columns; it holds {!r}.", given
                )
            if not self._may_pair(*pair):
                raise ParameterError.of(
                    "{pairs} holds {!r}, which {monotone_constraints} or "
                    "{interaction_constraints} keeps apart.",
                    given,
                )
            if pair not in pairs:
                pairs.append(pair)
        return pairs

    def _may_pair(self, *columns: int) -> bool:
        return (
            self._constraints.may_interact(columns)
            and not self._constraints.signs[[*columns]].any()
        )

    def _sides(self, mains: dict[int, Floats], n_pairs: int) -> dict[int, Term]:
        """Grids that are as fine as the model's size allows, given the columns' main effects."""
        n_bins = math.isqrt(_PAIR_CELLS // (n_pairs * len(self.baseline)))
        n_bins = min(max(n_bins, _MIN_PAIR_BINS), _MAX_PAIR_BINS, int(self._config.max_bins))
        return {column: self._pair_side(column, values, n_bins) for column, values in mains.items()}

    def pair_terms(self, mains: list[Term], tables: list[Floats]) -> list[Term]:
        """The named pairs, or those that best explain what the main effects leave."""
        columns = [term.grids[0].column for term in mains]
        effects = dict(zip(columns, tables, strict=True))
        if (named := self.named_pairs()) is not None:
            named = [pair for pair in named if set(pair) <= set(effects)]
            sides = self._sides({j: effects[j] for pair in named for j in pair}, len(named) or 1)
            return [Term.of(sides[first], sides[second]) for first, second in named]
        n_pairs = self._config.pairs
        if n_pairs == "auto":
            n_pairs = min(_PAIRS_PER_COLUMN * len(mains), _MAX_PAIR_TREES // len(self.baseline))
        n_pairs = min(n_pairs, math.comb(len(mains), 2))
        if not n_pairs:
            return []
        sizes = [
            np.abs(self._centred(term, values)[0] * term.totals(self._weight)).sum()
            for term, values in zip(mains, tables, strict=True)
        ]
        largest = np.sort(np.argsort(sizes, kind="stable")[-_MAX_PAIRED_COLUMNS:])
        sides = self._sides({columns[i]: tables[i] for i in largest}, n_pairs)
        ranked = _rank_pairs(sides, *self._bags.mean_derivatives(), self._rules, self._may_pair)
        return [Term.of(sides[first], sides[second]) for first, second in ranked[:n_pairs]]

    def _scored(self) -> list[tuple[Array | slice, list[Scorer]]]:
        """The validation sets or else, for early stopping, the out-of-bag training rows."""
        stops = np.cumsum([0, *(len(dataset.labels) for dataset in self._sets)]).tolist()
        scored = range(1, len(self._sets)) or range(self._config.stops_early)
        metric = self._config.metric
        loss = self._context.loss
        return [
            (slice(*stops[i : i + 2]), bind_metrics(metric, loss, self._sets[i].labels))
            for i in scored
        ]

    def boost(self, terms: list[Term], label: str) -> list[Floats]:
        """Fit some terms to what the earlier ones leave, and return their tables."""
        if not terms:
            return []
        cycler = _Cycler(
            self._bags, terms, self._constraints.signs, self._rules, self._context.seed
        )
        scores = _run_stage(self._context, cycler, self._config, self._scored(), label)
        for earlier, history in zip(self.scores, scores, strict=False):
            for name in history:
                history[name] = earlier[name] + history[name]
        self.scores = scores
        tables = cycler.tables(len(self.baseline))
        self._errors += cycler.errors(tables, [term.totals(self._weight) for term in terms])
        return tables

    def _centred(self, term: Term, values: Floats) -> tuple[Floats, Floats]:
        """The table less its mean, and that mean. A kind of value that no row had gets 0."""
        mass = term.totals(self._weight)
        means = (values * (mass / mass.sum())).sum(axis=(1, 2))
        return np.where(_is_known(mass), values - means[:, None, None], 0.0), means

    def finish(self, terms: list[Term], tables: list[Floats]) -> Inference:
        """The terms as trees, with a round for each term, and their leaves' standard errors."""
        train, is_counted = self._sets[0], np.sign(self._weight)
        exposure = train.labels.exposure
        amounts = self._weight, is_counted, is_counted * (1.0 if exposure is None else exposure)
        rounds = []
        level = np.zeros_like(self.baseline)
        for term, values, errors in zip(terms, tables, self._errors, strict=True):
            centred, means = self._centred(term, values)
            level += means
            if centred.any():
                totals = CellTotals(*map(term.totals, amounts))
                unseen = bands.unseen_error(centred, errors, totals.weight)
                errors = np.where(_is_known(totals.weight), errors, unseen)
                rounds.append(term_trees(term.grids, centred, errors, totals))
        baseline = self.baseline + level
        if train.start_margin is not None:
            baseline, values = self.baseline, level[:, None, None]
            totals = CellTotals(*(np.full((1, 1), by_row.sum()) for by_row in amounts))
            rounds.insert(0, term_trees((), values, np.zeros_like(values), totals))
        ensemble = Ensemble.of(baseline, [trees for trees, _ in rounds])
        errors, exposures = np.hstack([np.empty((2, 0)), *(by_leaf for _, by_leaf in rounds)])
        degrees_of_freedom = bands.degrees_of_freedom(self._bags.is_bag)
        return Inference(
            ensemble,
            leaf_errors=bands.rounded(errors) if degrees_of_freedom else np.empty(0),
            leaf_exposure=np.empty(0) if exposure is None else exposures,
            degrees_of_freedom=degrees_of_freedom,
        )


def fit_additive(context: FitContext, sets: Sequence[Dataset], config: Config) -> FitResult:
    """Fit the main effects, and then the pairs to what those leave."""
    table = sets[0].table
    if table.n_rows * table.schema.n_columns > _MAX_CELLS:
        raise DataError.of(
            "an additive model takes up to {:,} cells, empty ones included; {X} has {:,} rows of "
            "{:,}.",
            _MAX_CELLS,
            table.n_rows,
            table.schema.n_columns,
        )
    for rank in table.schema.derived:
        raise ParameterError.of(
            "{monotone_constraints} names {column}, but an additive model constrains only "
            "numbers. Pass the column's codes.",
            column=table.schema.name(rank.sources[0]),
        )
    fit = _Fit(context, sets, config)
    fit.named_pairs()  # so that a wrong name is reported at once
    terms = fit.main_terms()
    tables = fit.boost(terms, "Fitting the shapes")
    pairs = [] if context.clock.is_stopped else fit.pair_terms(terms, tables)
    tables += fit.boost(pairs, "Fitting the pairs")
    inference = fit.finish(terms + pairs, tables)
    record = {"terms": {"columns": len(terms), "pairs": len(pairs)}}
    return FitResult(table.schema, inference.ensemble, fit.scores, record, inference)
