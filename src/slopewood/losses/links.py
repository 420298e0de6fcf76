"""From margins to predictions."""

import numpy as np

from slopewood.arrays import Floats
from slopewood.jit import kernel, rule
from slopewood.model.model import Link
from slopewood.simd import reinterpret


@rule
def exp(x: float) -> float:
    """exp to about 1e-14 as a polynomial: it vectorises, and gives the same bits everywhere."""
    x = min(max(x, -700.0), 700.0)
    shifted = x * 1.4426950408889634 + 1.5 * 2.0**52  # the low bits now hold round(x / ln 2)
    twos = shifted - 1.5 * 2.0**52
    r = x - twos * 0.6931471803691238 - twos * 1.9082149292705877e-10
    r2 = r * r
    r4 = r2 * r2
    low = (1.0 + r) + r2 * (1 / 2 + r * (1 / 6))
    middle = (1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040))
    high = (1 / 40320 + r * (1 / 362880)) + r2 * (1 / 3628800 + r * (1 / 39916800))
    power: float = reinterpret((reinterpret(shifted) + 1023) << 52)
    return (low + r4 * (middle + r4 * high)) * power


@rule
def sigmoid(margin: float) -> float:
    """The probability that a margin stands for."""
    return 1.0 / (1.0 + exp(-margin))


@kernel
def softmax(margin: Floats, start: int, stop: int, chances: Floats) -> None:
    """Probabilities for a range of rows of `margin`, into the first columns of `chances`.

    Both have a row for each class; `chances` has one more, which is used as scratch.
    """
    n_classes = len(margin)
    n_rows = stop - start
    work = chances[n_classes]
    for i in range(n_rows):
        work[i] = -np.inf
    for k in range(n_classes):
        own = margin[k, start:stop]
        for i in range(n_rows):
            work[i] = max(work[i], own[i])
    for k in range(n_classes):
        own, out = margin[k, start:stop], chances[k]
        for i in range(n_rows):
            out[i] = exp(own[i] - work[i])
    for k in range(n_classes):
        out = chances[k]
        for i in range(n_rows):
            work[i] = out[i] + (work[i] if k else 0.0)
    for k in range(n_classes):
        out = chances[k]
        for i in range(n_rows):
            out[i] /= work[i]


@kernel
def _sigmoids(margin: Floats, chances: Floats) -> None:
    for i in range(len(margin)):
        chances[i] = sigmoid(margin[i])


@kernel
def _both_chances(margin: Floats, chances: Floats) -> None:
    for i in range(len(margin)):
        chances[2 * i] = sigmoid(-margin[i])
        chances[2 * i + 1] = sigmoid(margin[i])


def both_chances(margin: Floats) -> Floats:
    """The probabilities (rows, 2) of two classes, from the second one's margins."""
    chances = np.empty(2 * len(margin))
    _both_chances(margin, chances)
    return chances.reshape(-1, 2)


def apply_link(link: Link, n_levels: int, margin: Floats) -> Floats:
    """Predictions from margins, both (outputs, rows). A target's levels come out in order."""
    n_outputs, n_rows = margin.shape
    if n_levels > 1:
        margin = np.sort(margin.reshape(n_outputs // n_levels, n_levels, n_rows), axis=1)
        margin = margin.reshape(n_outputs, n_rows)
    if link is Link.IDENTITY:
        return margin
    if link is Link.LOG:
        return np.exp(margin)
    if link is Link.LOG_1P:
        return np.expm1(margin)
    chances = np.empty((n_outputs + (link is Link.SOFTMAX), n_rows))
    if link is Link.SOFTMAX:
        softmax(margin, 0, n_rows, chances)
    else:
        _sigmoids(margin.ravel(), chances.ravel())
    return chances[:n_outputs]
