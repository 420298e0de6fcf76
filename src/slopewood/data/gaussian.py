"""A multivariate normal distribution for numbers with gaps, fitted by expectation-maximisation.

It is stored flat, with a row for each column: its mean, its scale, and its row of the precision
matrix of the standardised columns.
"""

import numpy as np

from slopewood._runtime.arrays import Floats

_N_STEPS = 20
_PRIOR_ROWS = 0.1  # of independent columns, which keep the covariance invertible
_BATCH_CELLS = 2**22


def _expect(cells: Floats, precision: Floats) -> tuple[Floats, Floats, Floats]:
    """The conditional mean and variance of centred cells, and their summed covariance."""
    gaps, filled, covariance = np.isnan(cells), np.nan_to_num(cells), np.zeros_like(precision)
    pull, n_gaps, variances = filled @ precision, gaps.sum(axis=1), np.zeros_like(cells)
    for count in np.unique(n_gaps[n_gaps > 0]):
        alike = np.flatnonzero(n_gaps == count)[:, None]
        for rows in np.array_split(alike, len(alike) * count**2 // _BATCH_CELLS + 1):
            columns = np.nonzero(gaps[rows[:, 0]])[1].reshape(-1, count)
            block = columns[:, :, None], columns[:, None, :]
            inverse = np.linalg.inv(precision[block])
            filled[rows, columns] = -np.einsum("rij,rj->ri", inverse, pull[rows, columns])
            variances[rows, columns] = np.einsum("rii->ri", inverse)
            np.add.at(covariance, block, inverse)
    return filled, variances, covariance


def fit(cells: Floats) -> Floats:
    """The distribution of some cells, which are (rows, columns)."""
    masked, identity = np.ma.masked_invalid(cells), np.eye(cells.shape[1])
    size = np.ma.abs(masked).max(axis=0).filled(0) + 1e-300  # squares could overflow
    mean, scale = (size * moment(masked / size, 0).filled(0) for moment in (np.ma.mean, np.ma.std))
    scale, precision = np.where(scale > 0, scale, 1), identity
    for _ in range(_N_STEPS):
        filled, _, covariance = _expect((cells - mean) / scale, precision)
        mean, filled = mean + scale * filled.mean(axis=0), filled - filled.mean(axis=0)
        scatter = filled.T @ filled + covariance + _PRIOR_ROWS * identity
        precision = np.linalg.inv(scatter / (len(cells) + _PRIOR_ROWS))
    return np.column_stack([mean, scale, precision]).ravel()


def complete(normal: Floats, cells: Floats) -> tuple[Floats, Floats]:
    """The cells, with each gap at its conditional mean, and their standardised variances."""
    by_column = normal.reshape(-1, cells.shape[1] + 2).T
    mean, scale, precision = by_column[0], by_column[1], by_column[2:]
    filled, variances, _ = _expect((cells - mean) / scale, precision)
    return np.where(np.isnan(cells), mean + scale * filled, cells), variances
