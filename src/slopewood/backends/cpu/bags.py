"""The rows of explainable boosting, each with a margin in every bag."""

import numpy as np

from slopewood.arrays import Array, Floats, aligned_zeros, read_only
from slopewood.backends.cpu.gradients import Gradients, gradient_pass
from slopewood.backends.cpu.steps import Plan, Terms, Work, take_steps
from slopewood.backends.cpu.stumps import LANES
from slopewood.losses.base import Loss, Truth
from slopewood.threads import Team

_BLOCK_CELLS = 2**13


class Bags:
    """To the loss, each row in each bag is a row of its own.

    `is_used` is (sets of bags, rows, `LANES`). A lane that uses no row is no bag.
    """

    def __init__(
        self, team: Team, loss: Loss, truth: Truth, margin: Floats, is_used: Array
    ) -> None:
        self._team = team
        self._shape = n_sets, n_rows, _ = is_used.shape
        self.n_tasks = len(margin) * n_sets
        is_bag = is_used.any(axis=1, keepdims=True)
        self.n_bags = int(is_bag.sum())
        # A row is scored by the bags that do without it: by all, if it is not trained on.
        is_scored = is_bag & (~is_used | (self.n_bags == 1))
        self._shares = is_scored / is_scored.sum(axis=(0, 2), keepdims=True)
        weight = is_used * (1.0 if truth.weight is None else truth.weight[:, None])
        copies = Truth(np.tile(truth.y.repeat(LANES, axis=1), n_sets), weight.ravel())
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
            team.board, loss, copies, self._margin, self._gradients, 0
        )
        n_threads = 1 if self.n_tasks == 1 else team.size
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

    def workspace(self, n_cells: int) -> Work:
        """Room for terms of up to so many cells."""
        n_threads = len(self._change)
        sums = aligned_zeros((n_threads, 2 * LANES * (n_cells + 1)), np.float64)
        return Work(sums, aligned_zeros((n_threads, LANES * n_cells), np.float64), self._change)

    def take_steps(self, terms: Terms, plan: Plan, work: Work) -> None:
        """Add a round's steps to the terms' tables and to the margins."""
        pairs = self._gradients.pairs.reshape(self.n_tasks, -1)
        margins = self._margin.reshape(self.n_tasks, -1)
        take_steps(self._team.board, self.n_tasks, terms, plan, pairs, margins, work)
