"""Rows' chances under minimal variance sampling (Ibragimov and Gusev, 2019)."""

import math

import numpy as np

from slopewood.arrays import Floats
from slopewood.jit import rule
from slopewood.rng import uniform

_PROBES = 4096
_HESS_SHARE = 0.1


def chance_stride(n_rows: int) -> int:
    """Every so many rows are looked at to choose the scales."""
    return n_rows // _PROBES | 1


def gradient_scales(peaks: Floats, probes: Floats, share: float) -> tuple[float, float]:
    """Factors that make a row's chance the length of its scaled gradients and Hessians.

    They come from the two `peaks` and from evenly spaced rows, as (2, outputs, rows). Sums stay
    unbiased whatever the factors are.
    """
    grad_unit, hess_unit = peaks.clip(1e-300)
    grad, hess = np.abs(probes[0]) / grad_unit, probes[1] / hess_unit
    typical_step = np.sqrt(_HESS_SHARE) * (grad.sum() / (hess.sum() or 1.0) or 1.0)
    sizes = np.sort(np.sqrt((grad**2 + (typical_step * hess) ** 2).sum(axis=0)))
    sizes = sizes[sizes > 0]
    # With the i largest rows certain, the others share what is left of the sample.
    left = share * len(sizes) - np.arange(len(sizes))[::-1]
    thresholds = np.cumsum(sizes)[left > 0] / left[left > 0]
    threshold = thresholds.min(initial=np.inf) if len(sizes) else 1.0
    return 1 / (threshold * grad_unit), typical_step / (threshold * hess_unit)


@rule
def drawn_factor(squared_length: float, key: int, number: int) -> float:
    """What a row's gradients are multiplied by: 1 over its chance if it is drawn, or else 0."""
    chance = min(math.sqrt(squared_length), 1.0)
    return 1.0 / chance if uniform(key, number) < chance else 0.0
