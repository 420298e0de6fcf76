"""A name for a plain fit, which is the same in any process and differs for any other fit."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.boosting.callbacks import score_or_worst
from slopewood.losses.base import Loss, Truth
from slopewood.losses.user import CustomLoss, UserLoss
from slopewood.metrics.catalogue import Metric, bind_metrics, list_metrics
from slopewood.params.shared import Params
from slopewood.rng import uniform
from slopewood.training.examples import Examples
from slopewood.training.settings import rate_of

_WITHOUT_EFFECT = ("n_jobs", "verbose", "callbacks", "checkpoint", "checkpoint_every")


def _describe(value: Any) -> str:
    """A setting in words that hold no memory address. `FunctionProbe` tells functions apart."""
    if isinstance(value, CustomLoss | Metric):
        value = vars(value)
    if callable(value):
        return "function"
    if hasattr(value, "items"):
        value = [*value.items()]  # a long pandas series prints only its ends
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_describe, value)))
    return repr(value)


def _arrays(examples: Examples) -> Iterable[Any]:
    table, truth = examples.table, examples.truth
    yield from (truth.y, truth.weight, truth.group, examples.shares)
    if table.sparse is None:
        yield from map(table.column, range(table.schema.n_inputs))
    else:
        yield from (table.sparse.data, table.sparse.indices, table.sparse.indptr)


def digest(sets: Sequence[Examples], params: Params, *others: Any) -> str:
    """A fingerprint of some data, settings, and other arrays or numbers."""
    names = (own.name for own in fields(params) if own.name not in _WITHOUT_EFFECT)
    found = hashlib.sha256(_describe([getattr(params, name) for name in names]).encode())
    for array in (array for parts in (*map(_arrays, sets), others) for array in parts):
        found.update(b"-" if array is None else np.ascontiguousarray(array).data)
    return found.hexdigest()[:20]


class FunctionProbe:
    """Identifies the user's loss, metrics and learning rate by the values that they return.

    Their code would not do, as a function may read any array, file or other function.
    """

    def __init__(
        self,
        params: Params,
        loss: Loss,
        truth: Truth,
        scored: Sequence[tuple[Array | slice, Truth]],
    ) -> None:
        self._loss, self._truth = loss, truth
        self._rate = rate_of(params.learning_rate)
        self._rates = np.empty(0)
        metrics = [item for item in list_metrics(params.metric, loss) if isinstance(item, Metric)]
        self._scorers = [
            (rows, scorer)
            for rows, scored_truth in (scored if metrics else ())
            for scorer in bind_metrics(metrics, loss, scored_truth)
        ]

    def _derivative_sums(self, margin: Floats) -> list[float]:
        """Each row has a random factor, so that changes in different rows do not cancel."""
        if not isinstance(self._loss, UserLoss):
            return []
        n_rows, shard = len(self._truth), self._truth.shard
        factors = uniform(0, shard.number(np.arange(n_rows))) - 0.5
        derivatives = np.stack(self._loss.evaluate(self._truth, margin[:, :n_rows]))
        return shard.sum((derivatives * factors).sum(axis=-1)).ravel().tolist()

    def signature(self, margin: Floats, rounds: range) -> str:
        """A digest of what the functions give at some margins, and for some rounds."""
        # Each call has the rounds of the one before, and perhaps some more.
        self._rates = np.append(self._rates, [*map(self._rate, rounds[len(self._rates) :])])
        scores = [(s.name, score_or_worst(s, margin[:, rows])) for rows, s in self._scorers]
        values = [*scores, *enumerate(self._derivative_sums(margin))]
        # The last digits depend on how the rows are spread over a cluster's workers.
        text = repr([(name, f"{value:.8e}") for name, value in values])
        return hashlib.sha256(text.encode() + self._rates[: len(rounds)].tobytes()).hexdigest()
