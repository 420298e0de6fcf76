"""How much the recipe does, from the table's size and the effort asked for.

Work is counted in cells, never in seconds, so that the model does not depend on the machine.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood.losses.base import Loss
from slopewood.params.declare import is_set
from slopewood.params.shared import Params
from slopewood.recipes import members
from slopewood.recipes.members import Member
from slopewood.training.examples import Examples

_ROW_CELLS = 20  # a row costs about as much as this many of its cells
_LINEAR_ROW_CELLS = 80


@dataclass(frozen=True)
class Plan:
    """See `plan_for`."""

    members: list[Member]
    n_members: int
    settings: dict[str, Any]  # for all members
    n_folds: int
    share: float  # of the rows, in each fold
    refits: bool
    stretch: float  # the refit's rounds over the trial's
    patience: int
    least_rounds: int
    most_rounds: int
    work: float  # for all trials
    row_work: float  # rows times outputs
    density: float
    takes_statistics: bool
    n_paired: int  # numeric columns whose pairs are tried
    n_paired_categories: int
    n_kept: int
    n_kept_lookups: int

    def round_cost(self, params: Params, n_columns: int) -> float:
        """The work of one round."""
        is_linear = params.linear_leaves != "auto" and params.linear_leaves
        return self.row_work * (
            self.density * n_columns + (_LINEAR_ROW_CELLS if is_linear else _ROW_CELLS)
        )


def plan_for(train: Examples, loss: Loss, params: Params) -> Plan:
    """The plan for a training set."""
    table, weight, level = (
        train.table,
        train.truth.weight,
        ["fast", "standard", "best"].index(params.effort),
    )
    n_rows = len(train.truth) if weight is None else int(np.count_nonzero(weight))
    is_sparse = table.sparse is not None
    density = 1.0 if table.sparse is None else table.sparse.nnz / math.prod(table.sparse.shape)
    rate = float(np.interp(np.log10(n_rows), [3, 4.3, 6], [0.06, 0.1, 0.2])) * [1.6, 1, 0.6][level]
    settings: dict[str, Any] = {
        "learning_rate": rate,
        "max_bins": 127 if n_rows < 10_000 else 255,
        "vector_leaves": loss.n_outputs > 1,
    }
    share = (
        params.validation_fraction
        if is_set(params, "validation_fraction")
        else min(0.2, 50_000 / n_rows)
    )
    return Plan(
        members=members.ONE_OUTPUT,
        n_members=[1, 3, 8][level],
        settings={name: value for name, value in settings.items() if not is_set(params, name)},
        n_folds=int(np.clip(np.ceil([100, 600, 10_000][level] / (share * n_rows)), 1, 5)),
        share=share,
        refits=share > 0.075,
        stretch=1 / (1 - share),
        patience=int(max(20, 3 / rate)),
        least_rounds=300,
        most_rounds=[400, 2000, 5000][level],
        work=[1e10, 1e11, 1e12][level],
        row_work=n_rows * loss.n_outputs,
        density=density,
        takes_statistics=not is_set(params, "target_statistics") and loss.n_statistics <= 10,
        n_paired=0 if is_sparse else [0, 6, 8][level],
        n_paired_categories=9,
        n_kept=12,
        n_kept_lookups=40,
    )
