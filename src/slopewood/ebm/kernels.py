"""The rows of explainable boosting, each with a margin in every bag.

A round of explainable boosting: steps through all terms, for eight bags at once.

Between two evaluations of the loss, a row's gradient follows its Hessian times the change in its
margin.

The tiny tree that one step of explainable boosting grows on a term's cells.

Bags share the rows' cells, so each of eight is one lane of a vector.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Record, Records, aligned_zeros, read_only
from slopewood._runtime.jit import inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import ThreadPool, parallel
from slopewood._runtime.rng import uniform
from slopewood._runtime.simd import Vector, load, splat, store, total, unzip, vector, where
from slopewood.backends.cpu.gradients import Gradients, gradient_pass
from slopewood.losses.base import Labels, Loss
from slopewood.tree.split_gain import SplitParams, is_legal, leaf_value, node_score, pair_score

LANES = 8
# Chosen by the held-out error on ten real tables, and on made-up ones with jumps and with noise.
_FREE_CUTS = 5
_FAIR_LEAVES = 4.0  # noise gains as much from so many leaves as from the best of many cuts


class _Cuts(NamedTuple):
    """A few evenly spaced cuts from a random start are free, and the others pay a toll.

    Shapes then come out smooth, except where the rows give clear evidence of a jump.
    """

    first: int
    first_free: int
    stride: int
    toll: float


class _Stump(NamedTuple):
    """By lane: cells before `cut` get `low`, and the others `high`."""

    score: Vector
    cut: Vector
    low: Vector
    high: Vector


@inline_jit
def _sums(sums: Floats, cell: int) -> tuple[Vector, Vector]:
    return load(sums, 2 * LANES * cell, LANES), load(sums, 2 * LANES * cell + LANES, LANES)


@inline_jit
def _accumulate(sums: Floats, cell: int, earlier: int) -> None:
    both = load(sums, 2 * LANES * cell, 16) + load(sums, 2 * LANES * earlier, 16)
    store(sums, 2 * LANES * cell, both)


@inline_jit
def _leaf(grad: Vector, hess: Vector, rules: SplitParams) -> tuple[Vector, Vector]:
    """The score and value of a leaf, which are 0 if it is too light."""
    is_heavy = hess >= rules.min_sum_hessian
    score = where(is_heavy, node_score(grad, hess, rules), 0.0)
    return score, where(is_heavy, leaf_value(grad, hess, rules), 0.0)


@inline_jit
def _cuts(first: int, n_cells: int, key: int, draw: int, toll: float) -> _Cuts:
    stride = max((n_cells - first) // _FREE_CUTS, 1)
    return _Cuts(signed(first), first + int(stride * uniform(key, draw)), stride, toll)


@inline_jit
def _between(sums: Floats, cell: int, earlier: int) -> tuple[Vector, Vector]:
    grad, hess = _sums(sums, cell)
    less_grad, less_hess = _sums(sums, earlier)
    return grad - less_grad, hess - less_hess


@internal_jit
def _best_stump(
    sums: Floats,
    line: tuple[int, int, int],
    less: tuple[int, int],
    cuts: _Cuts,
    sign: float,
    rules: SplitParams,
) -> _Stump:
    """Search the running sums at `start + cell * pitch`, less those of another such line."""
    start, pitch, n_cells = line
    last = n_cells - 1
    grad, hess = _between(sums, start + last * pitch, less[0] + last * less[1])
    best = _leaf(grad, hess, rules)[0]
    best_cut = best_grad = best_hess = splat(0.0, LANES)
    free = cuts.first_free
    for cut in range(cuts.first, n_cells):
        low_grad, low_hess = _between(
            sums, start + (cut - 1) * pitch, less[0] + (cut - 1) * less[1]
        )
        high_grad, high_hess = grad - low_grad, hess - low_hess
        score = pair_score(low_grad, low_hess, high_grad, high_hess, rules)
        if cut == free:
            free += cuts.stride
        else:
            score -= cuts.toll
        is_better = (score > best) & is_legal(low_hess, high_hess, low_hess, high_hess, rules)
        if sign:
            rise = leaf_value(high_grad, high_hess, rules) - leaf_value(low_grad, low_hess, rules)
            is_better = is_better & (sign * rise >= 0.0)
        best = where(is_better, score, best)
        best_cut = where(is_better, float(cut), best_cut)
        best_grad = where(is_better, low_grad, best_grad)
        best_hess = where(is_better, low_hess, best_hess)
    high = _leaf(grad - best_grad, hess - best_hess, rules)[1]
    return _Stump(best, best_cut, _leaf(best_grad, best_hess, rules)[1], high)


@inline_jit
def _value(stump: _Stump, cell: int) -> Vector:
    return where(stump.cut > float(cell), stump.low, stump.high)


@inline_jit
def _chosen(mask: Vector, new: _Stump, old: _Stump) -> _Stump:
    return _Stump(
        where(mask, new.score, old.score),
        where(mask, new.cut, old.cut),
        where(mask, new.low, old.low),
        where(mask, new.high, old.high),
    )


@internal_jit
def step_numbers(
    term: Record, sums: Floats, values: Floats, rules: SplitParams, key: int, draw: int, toll: float
) -> Vector:
    """One cut, and a leaf for the missing values in cell 0."""
    n_cells = term.height
    missing_score, missing_value = _leaf(*_sums(sums, 0), rules)
    for cell in range(1, n_cells):
        _accumulate(sums, cell, cell - 1)
    zero = signed(0)
    cuts = _cuts(2, n_cells, key, draw, toll)
    stump = _best_stump(sums, (zero, signed(1), n_cells), (zero, zero), cuts, term.sign, rules)
    store(values, 0, missing_value)
    for cell in range(1, n_cells):
        store(values, LANES * cell, _value(stump, cell))
    return stump.score + missing_score


@internal_jit
def step_categories(term: Record, sums: Floats, values: Floats, rules: SplitParams) -> Vector:
    """A leaf for each category. The gain is made comparable with that of a single cut."""
    score = freedom = splat(0.0, LANES)
    for cell in range(term.height):
        grad, hess = _sums(sums, cell)
        own, value = _leaf(grad, hess, rules)
        store(values, LANES * cell, value)
        score += own
        freedom += hess / (hess + rules.reg_lambda)
    return score / max(freedom / _FAIR_LEAVES, 1.0)


@internal_jit
def step_pair(
    term: Record, sums: Floats, values: Floats, rules: SplitParams, key: int, draw: int, toll: float
) -> Vector:
    """A cut of one column, and on each side of it a cut of the other."""
    height, width, zero = term.height, term.width, signed(0)
    for row in range(height):
        for cell in range(row * width + 1, (row + 1) * width):
            _accumulate(sums, cell, cell - 1)
    for cell in range(width, height * width):
        _accumulate(sums, cell, cell - width)
    n_outer, outer_pitch, n_inner, pitch = height, width, width, signed(1)
    if uniform(key, draw + 2) < 0.5:
        n_outer, outer_pitch, n_inner, pitch = width, signed(1), height, width
    nothing = height * width, zero  # the cell after the last is empty
    last_line = (n_outer - 1) * outer_pitch, pitch, n_inner
    cuts = _cuts(1, n_inner, key, draw + 1, toll)
    best = best_cut = splat(0.0, LANES)
    best_low = best_high = _Stump(best, best, best, best)
    outer_cuts = _cuts(1, n_outer, key, draw, toll)
    for cut in range(1, n_outer):
        start = (cut - 1) * outer_pitch
        low = _best_stump(sums, (start, pitch, n_inner), nothing, cuts, 0.0, rules)
        high = _best_stump(sums, last_line, (start, pitch), cuts, 0.0, rules)
        is_free = (cut - outer_cuts.first_free) % outer_cuts.stride == 0
        score = low.score + high.score - (0.0 if is_free else toll)
        is_better = score > best
        best = where(is_better, score, best)
        best_cut = where(is_better, float(cut), best_cut)
        best_low = _chosen(is_better, low, best_low)
        best_high = _chosen(is_better, high, best_high)
    for outer in range(n_outer):
        stump = _chosen(best_cut > float(outer), best_low, best_high)
        for inner in range(n_inner):
            store(values, LANES * (outer * outer_pitch + inner * pitch), _value(stump, inner))
    return best


NUMBERS, CATEGORIES, PAIR = range(3)
# Chosen by the held-out error on ten real tables, and on made-up ones with jumps and with noise.
_TOLL = 4.0  # in units of the gain that noise gives a cut
_STRONG = 0.7  # a term with this share of the best one's gain takes its full step
_NO_GAIN = 1e-300
TERM = np.dtype(
    [
        ("kind", "i8"),
        ("height", "i8"),  # cells along the first column
        ("width", "i8"),  # and along the second, or 1
        ("first", "i8"),  # where its table begins
        ("sign", "f8"),  # 1 if it may only rise, -1 if only fall
    ]
)


class Terms(NamedTuple):
    """The terms of one stage. A task is one output of one set of bags."""

    records: Records
    cells: NDArray[np.uint16]  # (terms, rows)
    tables: Floats  # (tasks, all cells): the sum of the bags' values
    best_gains: Floats  # (tasks, lanes): of the last cycle's steps
    scales: Floats  # (tasks, 2): powers of two that bring gradients and Hessians near 1
    rules: SplitParams
    category_rules: SplitParams


class CycleWorkspace(NamedTuple):
    """Scratch space, by thread."""

    sums: Floats  # by cell: the bags' gradients, then their Hessians
    values: Floats  # by cell: the bags' last step
    change: Floats  # by row: the bags' change in margin during this round


class CycleParams(NamedTuple):
    """What a round does."""

    n_cycles: int  # through all terms
    rate: float
    key: int


@internal_jit
def _fill_sums(
    pairs: Floats,
    change: Floats,
    last_cells: NDArray[np.uint16],
    values: Floats,
    cells: NDArray[np.uint16],
    sums: Floats,
) -> None:
    """Give the rows the last step, and add up their derivatives by the next term's cells."""
    for row in range(len(cells)):
        moved = load(change, LANES * row, LANES)
        moved += load(values, LANES * signed(last_cells[unsigned(row)]), LANES)
        store(change, LANES * row, moved)
        grad, hess = unzip(load(pairs, 2 * LANES * row, 16))
        at = 2 * LANES * signed(cells[unsigned(row)])
        store(sums, at, load(sums, at, LANES) + (grad + hess * moved))
        store(sums, at + LANES, load(sums, at + LANES, LANES) + hess)


@inline_jit
def _clear(vectors: Floats, n_vectors: int) -> None:
    for i in range(n_vectors):
        store(vectors, LANES * i, splat(0.0, LANES))


@inline_jit
def _rescale(pairs: Floats, grad_scale: float, hess_scale: float) -> None:
    """Gains are squares, which would overflow or vanish for a target in an extreme unit."""
    factors = vector((grad_scale, hess_scale, grad_scale, hess_scale))
    for at in range(0, len(pairs), 4):
        store(pairs, at, factors * load(pairs, at, 4))


@inline_jit
def _rescaled(rules: SplitParams, grad_scale: float, hess_scale: float) -> SplitParams:
    penalties = rules.reg_lambda * hess_scale, rules.reg_alpha * grad_scale
    return SplitParams(penalties[0], penalties[1], rules.min_sum_hessian * hess_scale, 0.0, 0.0)


@inline_jit
def _noise(pairs: Floats) -> float:
    """The gain that a cut has, on average, if the gradients are nothing but noise."""
    squares = curvature = splat(0.0, LANES)
    for at in range(0, len(pairs), 2 * LANES):
        grad, hess = unzip(load(pairs, at, 16))
        squares += grad * grad
        curvature += hess
    return total(squares) / total(curvature)


@parallel
def take_steps(
    task: int,
    member: int,
    terms: Terms,
    plan: CycleParams,
    pairs: Floats,
    margins: Floats,
    work: CycleWorkspace,
) -> None:
    """One round. `pairs` and `margins` are by task, then by row, then by lane."""
    sums, values, change = work.sums[member], work.values[member], work.change[member]
    table, margin = terms.tables[task], margins[task]
    grad_scale, hess_scale = terms.scales[task, 0], terms.scales[task, 1]
    _rescale(pairs[task], grad_scale, hess_scale)
    rules = _rescaled(terms.rules, grad_scale, hess_scale)
    category_rules = _rescaled(terms.category_rules, grad_scale, hess_scale)
    unit = hess_scale / grad_scale  # of the steps, in margins
    toll = _TOLL * _noise(pairs[task])
    last_cells = terms.cells[0]
    _clear(change, len(last_cells))
    _clear(values, terms.records[0].height * terms.records[0].width)
    for cycle in range(plan.n_cycles):
        old_best = load(terms.best_gains[task], 0, LANES)
        best = splat(_NO_GAIN, LANES)
        for index in range(len(terms.records)):
            term = terms.records[index]
            draw = 3 * ((task * plan.n_cycles + cycle) * len(terms.records) + index)
            n_cells = term.height * term.width
            _clear(sums, 2 * n_cells + 2)
            _fill_sums(pairs[task], change, last_cells, values, terms.cells[index], sums)
            if term.kind == NUMBERS:
                gain = step_numbers(term, sums, values, rules, plan.key, draw, toll)
            elif term.kind == CATEGORIES:
                gain = step_categories(term, sums, values, category_rules)
            else:
                gain = step_pair(term, sums, values, rules, plan.key, draw, toll)
            best = max(best, gain)
            # Weak terms move slowly, so that they learn little noise while strong ones finish.
            pace = min(gain / max(best, old_best) / _STRONG, 1.0)
            for cell in range(n_cells):
                value = plan.rate * pace * pace * load(values, LANES * cell, LANES)
                store(values, LANES * cell, value)
                table[unsigned(term.first + cell)] += unit * total(value)
            last_cells = terms.cells[index]
        store(terms.best_gains[task], 0, best)
    for row in range(len(last_cells)):
        moved = load(change, LANES * row, LANES)
        moved += load(values, LANES * signed(last_cells[row]), LANES)
        store(margin, LANES * row, load(margin, LANES * row, LANES) + unit * moved)


_BLOCK_CELLS = 2**13


class Bags:
    """To the loss, each row in each bag is a row of its own.

    `is_used` is (sets of bags, rows, `LANES`). A lane that uses no row is no bag.
    """

    def __init__(
        self, thread_pool: ThreadPool, loss: Loss, labels: Labels, margin: Floats, is_used: Array
    ) -> None:
        self._thread_pool = thread_pool
        self._shape = n_sets, n_rows, _ = is_used.shape
        self.n_tasks = len(margin) * n_sets
        is_bag = is_used.any(axis=1, keepdims=True)
        self.n_bags = int(is_bag.sum())
        # A row is scored by the bags that do without it: by all, if it is not trained on.
        is_scored = is_bag & (~is_used | (self.n_bags == 1))
        self._shares = is_scored / is_scored.sum(axis=(0, 2), keepdims=True)
        weight = is_used * (1.0 if labels.weight is None else labels.weight[:, None])
        copies = Labels(np.tile(labels.y.repeat(LANES, axis=1), n_sets), weight.ravel())
        self._margin = aligned_zeros((len(margin), len(copies)), np.float64)
        self._by_bag[:] = margin[:, None, :, None]
        block_starts = np.append(np.arange(0, len(copies), _BLOCK_CELLS), len(copies))
        self._gradients = Gradients(
            pairs=aligned_zeros((len(margin), 2 * len(copies)), np.float64),
            peaks=np.zeros((len(margin), len(block_starts) - 1, 2)),
            weight=read_only(weight.ravel()),
            block_starts=block_starts,
        )
        self.compute_gradients = gradient_pass(
            thread_pool.queue, loss, copies, self._margin, self._gradients, 0
        )
        n_threads = 1 if self.n_tasks == 1 else thread_pool.size
        self._change = aligned_zeros((n_threads, n_rows * LANES), np.float64)

    @property
    def _by_bag(self) -> Floats:
        return self._margin.reshape(-1, *self._shape)

    def margins(self, rows: Array | slice) -> Floats:
        """Some rows' mean margins (outputs, rows) in the bags that have not seen them."""
        return np.einsum("ksrb,srb->kr", self._by_bag[:, :, rows], self._shares[:, rows])

    def mean_derivatives(self) -> tuple[Floats, Floats]:
        """The gradients and Hessians (outputs, rows), averaged over the bags."""
        self.compute_gradients(0)
        sums = self._gradients.pairs.reshape(-1, *self._shape, 2).sum(axis=(1, 3)) / self.n_bags
        return sums[..., 0].copy(), sums[..., 1].copy()

    def scales(self) -> Floats:
        """By task, the powers of two that bring the largest gradient and Hessian near 1."""
        self.compute_gradients(0)
        exponents = np.frexp(self._gradients.peaks.max(axis=1))[1].clip(-1000, 1000)
        return np.ldexp(1.0, -exponents).repeat(self._shape[0], axis=0)

    def workspace(self, n_cells: int) -> CycleWorkspace:
        """Room for terms of up to so many cells."""
        n_threads = len(self._change)
        sums = aligned_zeros((n_threads, 2 * LANES * (n_cells + 1)), np.float64)
        return CycleWorkspace(
            sums, aligned_zeros((n_threads, LANES * n_cells), np.float64), self._change
        )

    def take_steps(self, terms: Terms, plan: CycleParams, work: CycleWorkspace) -> None:
        """Add a round's steps to the terms' tables and to the margins."""
        pairs = self._gradients.pairs.reshape(self.n_tasks, -1)
        margins = self._margin.reshape(self.n_tasks, -1)
        take_steps(self._thread_pool.queue, self.n_tasks, terms, plan, pairs, margins, work)
