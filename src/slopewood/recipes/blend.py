"""One ensemble from several, with weights that held-out rows choose."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from slopewood.arrays import Floats
from slopewood.model.ensemble import Ensemble

Objective = Callable[[Floats], float]  # from what trees add to the margins; lower is better
_STEPS = 6
_SCALES = np.arange(0.8, 1.41, 0.05)


def choose_weights(outputs: Sequence[Floats], objective: Objective) -> Floats:
    """Add the member that helps the mean most, again and again (Caruana et al., 2004)."""
    counts, total = np.zeros(len(outputs)), np.zeros_like(outputs[0])
    for size in range(1, _STEPS + 1 if len(outputs) > 1 else 2):
        best = int(np.argmin([objective((total + own) / size) for own in outputs]))
        counts[best] += 1
        total += outputs[best]
    return counts / counts.sum()


def choose_scale(output: Floats, objective: Objective) -> float:
    """The factor on the trees that calibrates probabilities: 1 over the temperature."""
    scales = sorted(_SCALES.round(2).tolist(), key=lambda scale: abs(scale - 1))
    return min(scales, key=lambda scale: objective(scale * output))


def blended(members: Sequence[Ensemble], weights: Floats, scale: float) -> Ensemble:
    """The weighted mean, in which all members advance in step, so that any stage is a model."""
    n_rounds = max(member.n_rounds for member in members)
    parts, rounds = [], []
    for member, weight in zip(members, weights, strict=True):
        parts.append(replace(member.scaled(scale * weight), baseline=weight * member.baseline))
        own = np.arange(member.n_rounds) * n_rounds // max(member.n_rounds, 1)
        rounds.append(own.repeat(np.diff(member.round_starts)))
    labels = np.concatenate(rounds)
    order = np.argsort(labels, kind="stable")
    return reduce(Ensemble.followed_by, parts).regrouped(order, labels[order])
