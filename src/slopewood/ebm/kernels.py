"""The kernels of explainable boosting machines (EBMs), and the bagged rows that they work on.

A round cycles through all terms. For each term it takes a step: it grows a tiny tree on the term's
cells. The loss is evaluated once a round. In between, a row's gradient is updated to first order,
by its Hessian times the change in its margin.

Each row has a margin in every bag. The bags share the rows' cells, so eight bags are fitted at
once, each in one lane of a SIMD vector.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Record, Records, aligned_zeros
from slopewood._runtime.jit import inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import ThreadPool, parallel
from slopewood._runtime.rng import uniform
from slopewood._runtime.simd import Vector, load, splat, store, total, unzip, vector, where
from slopewood.backends.cpu.gradients import gradient_pass, new_gradients
from slopewood.losses.base import Labels, Loss
from slopewood.tree.split_gain import SplitParams, children_score, is_legal, leaf_value, node_score

LANES = 8
NUMBERS, CATEGORIES, PAIR = range(3)  # the kinds of term
TERM = np.dtype(
    [
        ("kind", "i8"),
        ("height", "i8"),  # cells along the first column
        ("width", "i8"),  # cells along the second column, or 1
        ("first", "i8"),  # where its table begins
        ("sign", "f8"),  # 1 if it may only rise, -1 if only fall
    ]
)
# The next four were chosen by the holdout error on ten real tables, and on synthetic ones with
# jumps and with noise.
_N_FREE_THRESHOLDS = 5
_THRESHOLD_PENALTY = 4.0  # in units of a split's mean gain on pure noise
_COMPARABLE_LEAVES = 4.0  # on noise, so many leaves gain as much as the best of many thresholds
_FULL_STEP_GAIN = 0.7  # a term with this share of the best term's gain takes its full step
_NO_GAIN = 1e-300
_BLOCK_CELLS = 2**13


class Terms(NamedTuple):
    """The terms of one stage. A task is one output of one set of eight bags."""

    records: Records  # of type `TERM`
    cells: NDArray[np.uint16]  # (terms, rows)
    tables: Floats  # (tasks, all cells): the sum of the bags' values
    by_bag: Floats  # (tasks, all cells * lanes): each bag's values, for the confidence bands
    best_gains: Floats  # (tasks, lanes): the largest gain in the last cycle
    scales: Floats  # (tasks, 2): powers of two that bring gradients and Hessians near 1
    params: SplitParams
    category_params: SplitParams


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


class _Thresholds(NamedTuple):
    """A few evenly spaced thresholds from a random start are free, and the others are penalised.

    Shapes then come out smooth, except where the rows give clear evidence of a jump.
    """

    first: int
    first_free: int
    stride: int
    penalty: float


class _Line(NamedTuple):
    """The cells at `start + i * step` in a table of running sums."""

    start: int
    step: int


class _Stump(NamedTuple):
    """A stump in each lane. The cells before `threshold` get `low`, and the others `high`."""

    score: Vector
    threshold: Vector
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
def _leaf(grad: Vector, hess: Vector, params: SplitParams) -> tuple[Vector, Vector]:
    """The score and value of a leaf, which are 0 if its Hessian is too small."""
    is_large = hess >= params.min_sum_hessian
    score = where(is_large, node_score(grad, hess, params), 0.0)
    return score, where(is_large, leaf_value(grad, hess, params), 0.0)


@inline_jit
def _draw_thresholds(first: int, n_cells: int, key: int, draw: int, penalty: float) -> _Thresholds:
    stride = max((n_cells - first) // _N_FREE_THRESHOLDS, 1)
    return _Thresholds(signed(first), first + int(stride * uniform(key, draw)), stride, penalty)


@inline_jit
def _difference(sums: Floats, line: _Line, base: _Line, i: int) -> tuple[Vector, Vector]:
    grad, hess = _sums(sums, line.start + i * line.step)
    base_grad, base_hess = _sums(sums, base.start + i * base.step)
    return grad - base_grad, hess - base_hess


@internal_jit
def _best_stump(
    sums: Floats,
    line: _Line,
    base: _Line,
    n_cells: int,
    thresholds: _Thresholds,
    sign: float,
    params: SplitParams,
) -> _Stump:
    """Find the best stump for the running sums along `line`, minus those along `base`."""
    grad, hess = _difference(sums, line, base, n_cells - 1)
    best = _leaf(grad, hess, params)[0]
    best_threshold = best_grad = best_hess = splat(0.0, LANES)
    free = thresholds.first_free
    for threshold in range(thresholds.first, n_cells):
        low_grad, low_hess = _difference(sums, line, base, threshold - 1)
        high_grad, high_hess = grad - low_grad, hess - low_hess
        score = children_score(low_grad, low_hess, high_grad, high_hess, params)
        if threshold == free:
            free += thresholds.stride
        else:
            score -= thresholds.penalty
        is_better = (score > best) & is_legal(low_hess, high_hess, low_hess, high_hess, params)
        if sign:
            rise = leaf_value(high_grad, high_hess, params) - leaf_value(low_grad, low_hess, params)
            is_better = is_better & (sign * rise >= 0.0)
        best = where(is_better, score, best)
        best_threshold = where(is_better, float(threshold), best_threshold)
        best_grad = where(is_better, low_grad, best_grad)
        best_hess = where(is_better, low_hess, best_hess)
    high = _leaf(grad - best_grad, hess - best_hess, params)[1]
    return _Stump(best, best_threshold, _leaf(best_grad, best_hess, params)[1], high)


@inline_jit
def _stump_value(stump: _Stump, cell: int) -> Vector:
    return where(stump.threshold > float(cell), stump.low, stump.high)


@inline_jit
def _where_stump(mask: Vector, new: _Stump, old: _Stump) -> _Stump:
    return _Stump(
        where(mask, new.score, old.score),
        where(mask, new.threshold, old.threshold),
        where(mask, new.low, old.low),
        where(mask, new.high, old.high),
    )


@internal_jit
def _step_numeric(
    term: Record,
    sums: Floats,
    values: Floats,
    params: SplitParams,
    key: int,
    draw: int,
    penalty: float,
) -> Vector:
    """Fit a stump, with a third leaf for the missing values in cell 0. Returns the gain."""
    n_cells = term.height
    missing_grad, missing_hess = _sums(sums, 0)
    missing_score, missing_value = _leaf(missing_grad, missing_hess, params)
    for cell in range(1, n_cells):
        _accumulate(sums, cell, cell - 1)
    zero = signed(0)
    thresholds = _draw_thresholds(2, n_cells, key, draw, penalty)
    line, missing = _Line(zero, signed(1)), _Line(zero, zero)
    stump = _best_stump(sums, line, missing, n_cells, thresholds, term.sign, params)
    store(values, 0, missing_value)
    for cell in range(1, n_cells):
        store(values, LANES * cell, _stump_value(stump, cell))
    return stump.score + missing_score


@internal_jit
def _step_categorical(term: Record, sums: Floats, values: Floats, params: SplitParams) -> Vector:
    """Fit a leaf for each category. Returns the gain, scaled to be comparable with a stump's."""
    score = degrees_of_freedom = splat(0.0, LANES)
    for cell in range(term.height):
        grad, hess = _sums(sums, cell)
        leaf_score, value = _leaf(grad, hess, params)
        store(values, LANES * cell, value)
        score += leaf_score
        degrees_of_freedom += hess / (hess + params.reg_lambda)
    return score / max(degrees_of_freedom / _COMPARABLE_LEAVES, 1.0)


@internal_jit
def _step_pair(
    term: Record,
    sums: Floats,
    values: Floats,
    params: SplitParams,
    key: int,
    draw: int,
    penalty: float,
) -> Vector:
    """Split on one column, and then each side on the other column. Returns the gain."""
    height, width, zero = term.height, term.width, signed(0)
    for row in range(height):
        for cell in range(row * width + 1, (row + 1) * width):
            _accumulate(sums, cell, cell - 1)
    for cell in range(width, height * width):
        _accumulate(sums, cell, cell - width)
    n_outer, outer_step, n_inner, step = height, width, width, signed(1)
    if uniform(key, draw + 2) < 0.5:
        n_outer, outer_step, n_inner, step = width, signed(1), height, width
    nothing = _Line(height * width, zero)  # the cell after the last is empty
    last_line = _Line((n_outer - 1) * outer_step, step)
    thresholds = _draw_thresholds(1, n_inner, key, draw + 1, penalty)
    best = best_threshold = splat(0.0, LANES)
    best_low = best_high = _Stump(best, best, best, best)
    outer_thresholds = _draw_thresholds(1, n_outer, key, draw, penalty)
    for threshold in range(1, n_outer):
        line = _Line((threshold - 1) * outer_step, step)
        low = _best_stump(sums, line, nothing, n_inner, thresholds, 0.0, params)
        high = _best_stump(sums, last_line, line, n_inner, thresholds, 0.0, params)
        is_free = (threshold - outer_thresholds.first_free) % outer_thresholds.stride == 0
        score = low.score + high.score - (0.0 if is_free else penalty)
        is_better = score > best
        best = where(is_better, score, best)
        best_threshold = where(is_better, float(threshold), best_threshold)
        best_low = _where_stump(is_better, low, best_low)
        best_high = _where_stump(is_better, high, best_high)
    for outer in range(n_outer):
        stump = _where_stump(best_threshold > float(outer), best_low, best_high)
        for inner in range(n_inner):
            store(values, LANES * (outer * outer_step + inner * step), _stump_value(stump, inner))
    return best


@internal_jit
def _fill_sums(
    pairs: Floats,
    change: Floats,
    last_cells: NDArray[np.uint16],
    values: Floats,
    cells: NDArray[np.uint16],
    sums: Floats,
) -> None:
    """Add the last step to the rows' change, and sum their derivatives by the next term's cells."""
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
    """Scale the derivatives, as their squares would overflow or vanish in extreme units."""
    factors = vector((grad_scale, hess_scale, grad_scale, hess_scale))
    for at in range(0, len(pairs), 4):
        store(pairs, at, factors * load(pairs, at, 4))


@inline_jit
def _rescaled(params: SplitParams, grad_scale: float, hess_scale: float) -> SplitParams:
    reg_lambda, reg_alpha = params.reg_lambda * hess_scale, params.reg_alpha * grad_scale
    return SplitParams(reg_lambda, reg_alpha, params.min_sum_hessian * hess_scale, 0.0, 0.0)


@inline_jit
def _noise(pairs: Floats) -> float:
    """The mean gain of a split if the gradients are pure noise."""
    squares = curvature = splat(0.0, LANES)
    for at in range(0, len(pairs), 2 * LANES):
        grad, hess = unzip(load(pairs, at, 16))
        squares += grad * grad
        curvature += hess
    return total(squares) / total(curvature)


@parallel
def _take_steps(
    task: int,
    thread: int,
    terms: Terms,
    cycles: CycleParams,
    pairs: Floats,
    margins: Floats,
    work: CycleWorkspace,
) -> None:
    """Run one round. `pairs` and `margins` are indexed by task, then by row, then by lane."""
    sums, values, change = work.sums[thread], work.values[thread], work.change[thread]
    table, by_bag, margin = terms.tables[task], terms.by_bag[task], margins[task]
    grad_scale, hess_scale = terms.scales[task, 0], terms.scales[task, 1]
    _rescale(pairs[task], grad_scale, hess_scale)
    params = _rescaled(terms.params, grad_scale, hess_scale)
    category_params = _rescaled(terms.category_params, grad_scale, hess_scale)
    unit = hess_scale / grad_scale  # converts a step back to the margins' scale
    penalty = _THRESHOLD_PENALTY * _noise(pairs[task])
    last_cells = terms.cells[0]
    _clear(change, len(last_cells))
    _clear(values, terms.records[0].height * terms.records[0].width)
    for cycle in range(cycles.n_cycles):
        old_best = load(terms.best_gains[task], 0, LANES)
        best = splat(_NO_GAIN, LANES)
        for index in range(len(terms.records)):
            term = terms.records[index]
            draw = 3 * ((task * cycles.n_cycles + cycle) * len(terms.records) + index)
            n_cells = term.height * term.width
            _clear(sums, 2 * n_cells + 2)
            _fill_sums(pairs[task], change, last_cells, values, terms.cells[index], sums)
            if term.kind == NUMBERS:
                gain = _step_numeric(term, sums, values, params, cycles.key, draw, penalty)
            elif term.kind == CATEGORIES:
                gain = _step_categorical(term, sums, values, category_params)
            else:
                gain = _step_pair(term, sums, values, params, cycles.key, draw, penalty)
            best = max(best, gain)
            # Weak terms move slowly, so that they learn little noise while strong ones finish.
            relative_gain = min(gain / max(best, old_best) / _FULL_STEP_GAIN, 1.0)
            for cell in range(n_cells):
                value = (
                    cycles.rate * relative_gain * relative_gain * load(values, LANES * cell, LANES)
                )
                store(values, LANES * cell, value)
                table[unsigned(term.first + cell)] += unit * total(value)
                at = LANES * (term.first + cell)
                store(by_bag, at, load(by_bag, at, LANES) + unit * value)
            last_cells = terms.cells[index]
        store(terms.best_gains[task], 0, best)
    for row in range(len(last_cells)):
        moved = load(change, LANES * row, LANES)
        moved += load(values, LANES * signed(last_cells[row]), LANES)
        store(margin, LANES * row, load(margin, LANES * row, LANES) + unit * moved)


class Bags:
    """The rows' margins and gradients in every bag. The loss sees each copy as a separate row.

    `is_used` has the shape (sets of bags, rows, `LANES`). A lane that uses no rows is not a bag.
    """

    def __init__(
        self, thread_pool: ThreadPool, loss: Loss, labels: Labels, margin: Floats, is_used: Array
    ) -> None:
        self._thread_pool = thread_pool
        self._shape = n_sets, n_rows, _ = is_used.shape
        self.n_tasks = len(margin) * n_sets
        is_bag = is_used.any(axis=1, keepdims=True)
        self.is_bag = is_bag[:, 0]
        self.n_bags = int(is_bag.sum())
        # A row is scored out of bag. For a row of an evaluation set, that means by all bags.
        is_scored = is_bag & (~is_used | (self.n_bags == 1))
        self._shares = is_scored / is_scored.sum(axis=(0, 2), keepdims=True)
        weight = is_used * (1.0 if labels.weight is None else labels.weight[:, None])
        copies = Labels(np.tile(labels.y.repeat(LANES, axis=1), n_sets), weight.ravel())
        self._margin = aligned_zeros((len(margin), len(copies)), np.float64)
        self._by_bag[:] = margin[:, None, :, None]
        block_starts = np.append(np.arange(0, len(copies), _BLOCK_CELLS), len(copies))
        self._gradients = new_gradients(len(margin), weight.ravel(), block_starts)
        self._fill_gradients = gradient_pass(
            thread_pool.queue, loss, copies, self._margin, self._gradients, 0
        )
        n_threads = 1 if self.n_tasks == 1 else thread_pool.size
        self._change = aligned_zeros((n_threads, n_rows * LANES), np.float64)

    @property
    def _by_bag(self) -> Floats:
        return self._margin.reshape(-1, *self._shape)

    def margins(self, rows: Array | slice) -> Floats:
        """Some rows' mean out-of-bag margins, as (outputs, rows)."""
        return np.einsum("ksrb,srb->kr", self._by_bag[:, :, rows], self._shares[:, rows])

    def mean_derivatives(self) -> tuple[Floats, Floats]:
        """The gradients and Hessians (outputs, rows), averaged over the bags."""
        self._fill_gradients(0)
        sums = self._gradients.pairs.reshape(-1, *self._shape, 2).sum(axis=(1, 3)) / self.n_bags
        return sums[..., 0].copy(), sums[..., 1].copy()

    def scales(self) -> Floats:
        """By task, the powers of two that bring the largest gradient and Hessian near 1."""
        self._fill_gradients(0)
        exponents = np.frexp(self._gradients.max_abs.max(axis=1))[1].clip(-1000, 1000)
        return np.ldexp(1.0, -exponents).repeat(self._shape[0], axis=0)

    def workspace(self, n_cells: int) -> CycleWorkspace:
        """Scratch space for terms of up to `n_cells` cells."""
        n_threads = len(self._change)
        sums = aligned_zeros((n_threads, 2 * LANES * (n_cells + 1)), np.float64)
        return CycleWorkspace(
            sums, aligned_zeros((n_threads, LANES * n_cells), np.float64), self._change
        )

    def take_steps(self, terms: Terms, cycles: CycleParams, work: CycleWorkspace) -> None:
        """Compute the gradients, and add a round's steps to the tables and the margins."""
        self._fill_gradients(0)
        pairs = self._gradients.pairs.reshape(self.n_tasks, -1)
        margins = self._margin.reshape(self.n_tasks, -1)
        _take_steps(self._thread_pool.queue, self.n_tasks, terms, cycles, pairs, margins, work)
