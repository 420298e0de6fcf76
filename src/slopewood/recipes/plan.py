"""How much the recipe does, from the table's size and the effort asked for.

Work is counted in histogram updates, never in seconds, so the model does not depend on the machine.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood.losses.base import Loss
from slopewood.params.conflicts import wants_slopes
from slopewood.params.declare import is_set
from slopewood.params.shared import Params
from slopewood.recipes import members
from slopewood.recipes.members import Member
from slopewood.training.examples import Examples
from slopewood.training.splitter import MAX_TIMED_FOLDS, validation_fraction

# What else a round costs, with constant and with linear leaves, as measured on two cores.
_ROW_WORK, _TREE_WORK, _BIN_WORK = (20, 80), (3e5, 6e5), 80
_MOST_HELD_OUT, _LEAST_REFIT_SHARE = 50_000, 0.075
_TINY, _SMALL = 200, 10_000
_MOST_STATISTICS = 10
_MOST_RATE = 0.17
_SCOUTED_ROWS = 50_000


@dataclass(frozen=True)
class Effort:
    """What one level of effort allows."""

    n_members: int
    pace: float  # multiplies the learning rate
    n_scored: int  # held-out rows are gathered from up to five folds until there are this many
    least_rounds: int  # that the first member may take
    most_rounds: int  # that any may
    n_rounds: int  # of the first member's cost, for all trials
    least_work: float
    most_work: float  # refits included
    n_paired: int  # numeric columns whose pairs are tried


EFFORTS = {
    "fast": Effort(1, 1.7, 100, 300, 500, 500, 1e9, 1e10, 0),
    "standard": Effort(8, 1.2, 1200, 500, 1100, 1650, 2.8e9, 8e10, 10),
    "best": Effort(12, 0.5, 20_000, 2000, 5000, 40_000, 1e11, 1e12, 10),
}


@dataclass(frozen=True)
class Plan:
    """The recipe's choices for one training set."""

    effort: Effort
    members: list[Member]
    settings: dict[str, Any]  # for all members
    rate: float
    n_abreast: int  # members that may run at once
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
        is_linear, n_cells = wants_slopes(params), self.n_rows * self.density
        n_bins = min(int(params.max_bins), n_cells + 1)
        trees = n_columns * (n_cells + _BIN_WORK * n_bins) + self.n_rows * _ROW_WORK[is_linear]
        return self.n_outputs * (trees + _TREE_WORK[is_linear])

    def work(self, first_cost: float) -> float:
        """The work for all trials, given the cost of the first one's round."""
        effort = self.effort
        most = effort.most_work / (2.2 if self.refits else 1)
        wanted = effort.n_rounds / _haste(self.n_outputs) ** 3 * first_cost
        return min(max(wanted, effort.least_work), most)


def _haste(n_outputs: int) -> float:
    """Many outputs take longer steps, and fewer."""
    return min(max(n_outputs / 6, 1), 2)


def plan_for(train: Examples, loss: Loss, params: Params, has_eval_set: bool) -> Plan:
    """The plan for a training set."""
    effort, n_rows, cells = EFFORTS[params.effort], train.truth.n_counted, train.table.sparse
    # Slopes and pairs need raw cells, which a table that is larger than memory has only on disk.
    is_spilled = train.table.is_spilled
    share = validation_fraction(params, _MOST_HELD_OUT / n_rows)
    is_timed = not has_eval_set and train.splitter.times is not None
    rate = float(np.interp(math.log10(n_rows), [3, 4.3, 6], [0.06, 0.1, 0.15]))
    rate *= effort.pace * _haste(loss.n_outputs)
    listed = members.for_table(loss, n_rows, effort.n_members == 1)
    if is_spilled:
        listed = [replace(own, settings=own.settings | {"linear_leaves": False}) for own in listed]
    return Plan(
        effort=effort,
        members=listed[: min(effort.n_members, 3 if n_rows < _TINY else len(listed))],
        settings={"max_bins": 127 if n_rows < _SMALL else 255},
        rate=min(rate, _MOST_RATE * effort.pace),
        n_abreast=2 if n_rows < _SCOUTED_ROWS and effort.n_members > 1 else 1,
        n_folds=min(
            math.ceil(effort.n_scored / (share * n_rows)), MAX_TIMED_FOLDS if is_timed else 5
        ),
        share=share,
        # The latest rows say most about the future, however small a share they are.
        refits=(is_timed or share > _LEAST_REFIT_SHARE) and not has_eval_set,
        takes_statistics=not is_set(params, "target_statistics")
        and loss.n_statistics <= _MOST_STATISTICS,
        takes_pairs=cells is None and not is_spilled and effort.n_paired > 0 and n_rows >= _TINY,
        scout_share=min(_SCOUTED_ROWS / n_rows, 1.0),
        n_rows=n_rows,
        n_outputs=loss.n_outputs,
        density=1.0 if cells is None else cells.nnz / math.prod(cells.shape),
    )
