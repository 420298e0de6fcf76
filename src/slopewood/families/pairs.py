"""Choosing pairs of columns by FAST (Lou, Caruana, Gehrke and Hooker, 2013)."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.families.grids import Term
from slopewood.growth.split import Rules, node_score

_N_CELLS = 12  # along each column
_MOST_ROWS = 50_000


def _coarse(term: Term, rows: Array) -> Array:
    """The first cell holds missing values or rare categories, and stays apart."""
    cells = term.cells[rows].astype(np.intp)
    return 1 + (cells - 1) * (_N_CELLS - 1) // max(term.shape[0] - 1, _N_CELLS - 1)


def _quadrants(cells: Array, amounts: Floats) -> Floats:
    """The sums on four sides of each pair of cuts, as (4, outputs, cuts, cuts)."""
    tables = np.array([np.bincount(cells, own, _N_CELLS**2) for own in amounts])
    low = tables.reshape(-1, _N_CELLS, _N_CELLS).cumsum(axis=1).cumsum(axis=2)
    rows, columns, whole = low[:, :, -1:], low[:, -1:], low[:, -1:, -1:]
    return np.array([low, rows - low, columns - low, whole - rows - columns + low])


def rank_pairs(
    terms: Mapping[int, Term],
    grad: Floats,
    hess: Floats,
    rules: Rules,
    is_allowed: Callable[[int, int], bool],
) -> list[tuple[int, int]]:
    """Pairs of the terms' columns, by the gain of their best cut into four quadrants."""
    rows = np.flatnonzero(hess.any(axis=0))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(np.intp)]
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
