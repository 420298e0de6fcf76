"""Standard errors for the cells of a shape function, at no cost in boosting.

Each bag leaves out one fold, so the bags' spread is a jackknife estimate of the variance. Early
stopping also shrinks a shape. The rounds that were run after the best one undo much of that, so
the change that they made estimates the bias.
"""

import numpy as np

from slopewood._runtime.arrays import Array, Floats

_N_BITS = 8


def degrees_of_freedom(is_bag: Array) -> int:
    """Those of one set's jackknife. Further sets divide the same rows, and so add few."""
    return int(is_bag.sum(axis=1).min()) - 1


def cell_errors(by_bag: Floats, is_bag: Array, kept: Floats, weight: Floats) -> Floats:
    """The root mean squared errors (outputs, cells) of a term, once it is centred.

    Parameters
    ----------
    by_bag : array of shape (outputs, sets, cells, lanes)
        Each bag's values after the last round.
    is_bag : array of shape (sets, lanes)
        Which lanes are bags.
    kept : array of shape (outputs, cells)
        The model's values.
    weight : array of shape (cells,)
        The training rows' weight in each cell.
    """
    shares, n_bags = weight / weight.sum(), is_bag.sum(axis=1, keepdims=True)
    changes = by_bag - kept[:, None, :, None]
    changes -= (shares @ changes)[:, :, None]
    unit = np.abs(changes).max() or 1.0  # keeps the squares within float64's range
    changes /= unit
    means = np.einsum("kscb,sb->ksc", changes, is_bag / n_bags)
    squares = (changes - means[..., None]) ** 2
    variance = np.einsum("kscb,sb->kc", squares, is_bag * (n_bags - 1) / n_bags) / len(is_bag)
    return unit * np.sqrt(variance + means.mean(axis=1) ** 2)


def rounded(errors: Floats) -> Floats:
    """Standard errors without the digits that are noise, which a model file cannot compress."""
    fractions, exponents = np.frexp(errors)
    return np.ldexp(np.rint(np.ldexp(fractions, _N_BITS)), exponents - _N_BITS)


def unseen_error(values: Floats, errors: Floats, weight: Floats) -> Floats:
    """The error of 0 for a kind of value that no row had, if that is like a random row's cell."""
    sizes = np.hypot(values, errors) * np.sqrt(weight / weight.sum())
    return np.hypot.reduce(sizes, axis=(1, 2), keepdims=True)
