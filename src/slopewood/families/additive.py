"""Explainable boosting (Lou et al., 2013): a shape for each column, and then for some pairs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.backends.cpu.bags import Bags
from slopewood.backends.cpu.stumps import LANES
from slopewood.boosting.callbacks import Scores
from slopewood.data import cuts
from slopewood.data.references import find_columns
from slopewood.errors import DataError, ParameterError
from slopewood.families.cycling import Cycler, run_stage
from slopewood.families.grids import N_SPARE, Grid, Term, term_trees
from slopewood.families.pairs import rank_pairs
from slopewood.growth.split import Rules
from slopewood.metrics.catalogue import Scorer, bind_metrics
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.model.schema import Kind
from slopewood.params.conflicts import stops_early
from slopewood.params.declare import LIST
from slopewood.params.tasks import AdditiveParams
from slopewood.training.columns import ColumnRules
from slopewood.training.examples import Examples
from slopewood.training.trainer import Fitted, Session

_MOST_CELLS = 2**32  # rows times columns, at two bytes each
_MOST_BINS = 2**16 - 1 - N_SPARE
_PAIRS_PER_COLUMN = 3
_MOST_PAIR_TREES = 100
_PAIR_CELLS = 60_000  # in all, which makes a file of about 9 MB
_LEAST_PAIR_BINS = 16
_MOST_PAIR_BINS = 64
_MOST_SORTED = 32  # the order of more categories would tell a bag about the rows it does without
_MOST_PAIRED_COLUMNS = 64
_LEAST_HESS = 1e-9


def _choose_bags(
    session: Session, train: Examples, params: AdditiveParams, weight: Floats
) -> Array:
    """Which rows each bag learns from. A set of bags are the folds of one cross-validation.

    `weight` goes on past the training rows, with a 0 for each row that is only scored.
    """
    n_sets = -(-params.n_bags // LANES)
    is_used = np.zeros((n_sets, len(weight), LANES), bool)
    splitter = train.splitter
    for index, bags in enumerate(np.array_split(np.arange(params.n_bags), n_sets)):
        is_used[index, splitter.rows, : len(bags)] = True
        if params.n_bags > 1:
            is_used[index, splitter.rows, splitter.partition(len(bags), session.seed + index)] = (
                False
            )
    if is_used.any(axis=1).sum() < params.n_bags:
        raise DataError("bagging needs more than 1 sample or group; set n_bags=1 to use only one.")
    return is_used


class _Fit:
    """The state that the two stages share."""

    def __init__(self, session: Session, sets: Sequence[Examples], params: AdditiveParams) -> None:
        self._session = session
        self._sets = sets
        self._params = params
        train = sets[0]
        self._schema = train.table.schema
        self._columns = ColumnRules.of(params, self._schema, session.loss)
        self._weight = (
            np.ones(len(train.truth)) if train.truth.weight is None else train.truth.weight
        )
        least_hess = max(float(params.min_child_weight), _LEAST_HESS)
        self._rules = Rules(float(params.reg_lambda), float(params.reg_alpha), least_hess, 0.0, 0.0)
        self.baseline = np.zeros(session.loss.n_outputs)
        if train.start_margin is None:
            self.baseline = session.loss.baseline(train.truth, train.offset)
        blank = Ensemble.of(self.baseline)
        margins = [blank.starting_margins(len(s.truth), s.start_margin, s.offset) for s in sets]
        y = np.concatenate([own.truth.y for own in sets], axis=1)
        weight = np.pad(self._weight, (0, y.shape[1] - len(self._weight)))
        self._bags = Bags(
            session.team,
            session.loss,
            replace(train.truth, y=y, weight=weight),
            np.concatenate(margins, axis=1),
            _choose_bags(session, train, params, weight),
        )
        self.scores: list[Scores] = []

    def _term(self, grid: Grid) -> Term:
        cells = [grid.cells(own.table.column(grid.column)) for own in self._sets]
        return Term((grid,), np.concatenate(cells))

    def _grid(self, column: int, max_bins: int) -> Grid:
        train = self._sets[0]
        described = self._schema.column(column)
        if described.kind is Kind.CATEGORIES:  # which are listed commonest first
            return Grid(column, codes=np.arange(min(len(described.categories), max_bins)))
        weight = train.truth.weight
        sample = cuts.sample_rows(len(train.truth), weight, max_bins, self._session.seed)
        edges = cuts.quantile_edges(train.table.column(column), weight, max_bins, sample)
        return Grid(column, edges)

    def main_terms(self) -> list[Term]:
        """One for each column that varies."""
        terms = []
        for column in range(self._schema.n_columns):
            if column not in self._schema.unsplit:
                is_listed = self._schema.column(column).kind is Kind.CATEGORIES
                max_bins = _MOST_BINS if is_listed else self._params.max_bins
                term = self._term(self._grid(column, max_bins))
                if np.count_nonzero(term.totals(self._weight)) > 1:
                    terms.append(term)
        return terms

    def _pair_side(self, column: int, values: Floats, n_bins: int) -> Term:
        """A coarser grid. A few categories are put in the order of their own effect, to be cut."""
        grid = self._grid(column, n_bins)
        if grid.codes is not None and N_SPARE < values.shape[1] <= _MOST_SORTED + N_SPARE:
            effects = values[:, N_SPARE + grid.codes, 0]
            widest = effects[np.ptp(effects, axis=1).argmax()]
            grid = replace(grid, codes=np.argsort(widest, kind="stable"))
        return self._term(grid)

    def named_pairs(self) -> list[list[int]] | None:
        """The user's own pairs of columns, if they list any."""
        listed: Any = self._params.pairs
        if listed not in LIST:
            return None
        pairs = []
        for given in listed:
            pair = sorted(find_columns(self._schema, given, "pairs"))
            if len(pair) != 2:
                raise ParameterError(f"pairs must list pairs of two columns; it holds {given!r}.")
            if not self._may_pair(*pair):
                raise ParameterError(
                    f"pairs holds {given!r}, which monotone_constraints or interaction_constraints "
                    "keeps apart."
                )
            if pair not in pairs:
                pairs.append(pair)
        return pairs

    def _may_pair(self, *columns: int) -> bool:
        return self._columns.may_interact(columns) and not self._columns.signs[[*columns]].any()

    def _sides(self, mains: dict[int, Floats], n_pairs: int) -> dict[int, Term]:
        """Grids that are as fine as the model's size allows, given the columns' own tables."""
        n_bins = math.isqrt(_PAIR_CELLS // (n_pairs * len(self.baseline)))
        n_bins = min(max(n_bins, _LEAST_PAIR_BINS), _MOST_PAIR_BINS, self._params.max_bins)
        return {column: self._pair_side(column, own, n_bins) for column, own in mains.items()}

    def pair_terms(self, mains: list[Term], tables: list[Floats]) -> list[Term]:
        """The named pairs, or those that best explain what the main effects leave."""
        columns = [term.grids[0].column for term in mains]
        effects = dict(zip(columns, tables, strict=True))
        if (named := self.named_pairs()) is not None:
            named = [pair for pair in named if set(pair) <= set(effects)]
            sides = self._sides({j: effects[j] for pair in named for j in pair}, len(named) or 1)
            return [Term.of(sides[first], sides[second]) for first, second in named]
        n_pairs = self._params.pairs
        if n_pairs == "auto":
            n_pairs = min(_PAIRS_PER_COLUMN * len(mains), _MOST_PAIR_TREES // len(self.baseline))
        n_pairs = min(n_pairs, math.comb(len(mains), 2))
        if not n_pairs:
            return []
        sizes = [
            np.abs(self._centred(term, values)[0] * term.totals(self._weight)).sum()
            for term, values in zip(mains, tables, strict=True)
        ]
        largest = np.sort(np.argsort(sizes, kind="stable")[-_MOST_PAIRED_COLUMNS:])
        sides = self._sides({columns[i]: tables[i] for i in largest}, n_pairs)
        ranked = rank_pairs(sides, *self._bags.mean_derivatives(), self._rules, self._may_pair)
        return [Term.of(sides[first], sides[second]) for first, second in ranked[:n_pairs]]

    def _scored(self) -> list[tuple[Array | slice, list[Scorer]]]:
        """The evaluation sets or else, to stop early, each row in the bags that do without it."""
        stops = np.cumsum([0, *(len(own.truth) for own in self._sets)]).tolist()
        scored = range(1, len(self._sets)) or range(stops_early(self._params))
        metric = self._params.metric
        loss = self._session.loss
        return [
            (slice(*stops[i : i + 2]), bind_metrics(metric, loss, self._sets[i].truth))
            for i in scored
        ]

    def boost(self, terms: list[Term], label: str) -> list[Floats]:
        """Fit some terms to what the earlier ones leave, and return their tables."""
        if not terms:
            return []
        cycler = Cycler(self._bags, terms, self._columns.signs, self._rules, self._session.seed)
        scores = run_stage(self._session, cycler, self._params, self._scored(), label)
        for earlier, own in zip(self.scores, scores, strict=False):
            for name in own:
                own[name] = earlier[name] + own[name]
        self.scores = scores
        return cycler.tables(len(self.baseline))

    def _centred(self, term: Term, values: Floats) -> tuple[Floats, Floats]:
        """The table less its mean, and that mean. A kind of value that no row had gets 0."""
        mass = term.totals(self._weight)
        means = (values * (mass / mass.sum())).sum(axis=(1, 2))
        is_known = mass.any(axis=1, keepdims=True) & mass.any(axis=0, keepdims=True)
        return np.where(is_known, values - means[:, None, None], 0.0), means

    def ensemble(self, terms: list[Term], tables: list[Floats]) -> Ensemble:
        """A round for each term."""
        rounds: list[list[Tree]] = []
        level = np.zeros_like(self.baseline)
        for term, values in zip(terms, tables, strict=True):
            centred, means = self._centred(term, values)
            level += means
            if centred.any():
                totals = term.totals(self._weight), term.totals(np.sign(self._weight))
                rounds.append(term_trees(term.grids, centred, *totals))
        if self._sets[0].start_margin is None:
            return Ensemble.of(self.baseline + level, rounds)
        totals = np.array([[self._weight.sum()]]), np.array([[np.count_nonzero(self._weight)]])
        return Ensemble.of(self.baseline, [term_trees((), level[:, None, None], *totals), *rounds])


def fit_additive(session: Session, sets: Sequence[Examples], params: AdditiveParams) -> Fitted:
    """Fit the main effects, and then the pairs to what those leave."""
    table = sets[0].table
    if table.n_rows * table.schema.n_columns > _MOST_CELLS:
        raise DataError(
            f"an additive model takes up to {_MOST_CELLS:,} cells, empty ones included; X has "
            f"{table.n_rows:,} rows of {table.schema.n_columns:,}."
        )
    for rank in table.schema.derived:
        raise ParameterError(
            f"monotone_constraints names {table.schema.name(rank.sources[0])!r}, but an additive "
            "model constrains only numbers. Pass the column's codes."
        )
    fit = _Fit(session, sets, params)
    fit.named_pairs()  # so that a wrong name is reported at once
    terms = fit.main_terms()
    tables = fit.boost(terms, "Fitting the shapes")
    pairs = [] if session.clock.is_stopped else fit.pair_terms(terms, tables)
    tables += fit.boost(pairs, "Fitting the pairs")
    ensemble = fit.ensemble(terms + pairs, tables)
    record = {"terms": {"columns": len(terms), "pairs": len(pairs)}}
    return Fitted(table.schema, ensemble, fit.scores, record)
