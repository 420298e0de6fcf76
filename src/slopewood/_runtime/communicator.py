"""One process's part of some rows, and facts about all parts. On one machine the part is whole.

Every process must ask for the same facts in the same order, and all get the same answers.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints

Value = TypeVar("Value")
# Folds all processes' values, in a fixed order, with a function that changes neither argument.
AllReduce = Callable[[Any, Callable[[Any, Any], Any]], Any]
REACHED = 1 - 1e-12  # a running weight that falls short by only its rounding has reached its goal
_DIGITS = 256


@dataclass(frozen=True, eq=False)
class Communicator:
    """`numbers` are the rows' places among all rows, rising."""

    all_reduce: AllReduce | None = None
    numbers: Ints | None = None

    @property
    def is_local(self) -> bool:
        """Whether no other process takes part."""
        return self.all_reduce is None

    def take(self, rows: Array) -> "Communicator":
        """Some of the rows."""
        return self if self.numbers is None else replace(self, numbers=self.numbers[rows])

    def number(self, rows: Ints) -> Ints:
        """The places of some rows among all."""
        return rows if self.numbers is None else self.numbers[rows]

    def find(self, numbers: Ints) -> Ints:
        """The rows that have any of some numbers."""
        if self.numbers is None:
            return numbers
        rows = np.searchsorted(self.numbers, numbers).clip(max=len(self.numbers) - 1)
        return rows[self.numbers[rows] == numbers]

    def first_numbers(self, groups: Ints) -> Ints:
        """For each row, the number of its group's first row. No group may be in two shards."""
        _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
        return self.number(firsts)[places]

    def allreduce(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All shards' values, folded into one."""
        return value if self.all_reduce is None else self.all_reduce(value, combine)

    def allreduce_sum(self, value: Value) -> Value:
        """The sum over all shards."""
        return self.allreduce(value, operator.add)

    def allreduce_sums(self, *values: Any) -> tuple[Any, ...]:
        """Several sums, in one round trip."""
        return self.allreduce(values, lambda left, right: tuple(map(operator.add, left, right)))

    def allreduce_max(self, value: Value) -> Value:
        """The largest over all shards."""
        return self.allreduce(value, np.maximum)  # type: ignore[arg-type]

    def allreduce_any(self, flag: object) -> bool:
        """Whether something holds in any shard."""
        return self.allreduce(bool(flag), operator.or_)

    def allgather(self, value: Value) -> list[Value]:
        """Each shard's value."""
        return self.allreduce_sum([value])

    def allgather_arrays(self, array: Array) -> Array:
        """All shards' arrays, end to end along the last axis."""
        return array if self.is_local else np.concatenate(self.allgather(array), axis=-1)

    def allreduce_tally(
        self, labels: Sequence[Hashable], amounts: Floats
    ) -> tuple[Sequence[Any], Floats]:
        """All shards' labels, and the totals of their amounts, which are (kinds, labels)."""
        return self.allreduce((labels, amounts), _add_tallies)

    def allreduce_quantile(self, values: Array, weight: Floats | None, level: float) -> Any:
        """The first value at which the running weight reaches a share of the total."""
        level *= REACHED
        if self.is_local:
            return np.quantile(values, level, method="inverted_cdf", weights=weight)
        total = self.allreduce_sum(len(values) if weight is None else weight.sum())
        return self.allreduce_select(
            values, weight, np.zeros(len(values), np.intp), [level * total]
        )[0]

    def allreduce_select(
        self, values: Array, weight: Floats | None, groups: Ints, ranks: Any
    ) -> Array:
        """For each group, the least value at which its running weight reaches its rank.

        It is found a byte at a time from the top, so shards share only counts.
        """
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        keys, left = _sortable(values), np.array(ranks, np.float64)
        found, each = np.zeros(len(left), np.uint64), np.arange(len(left))
        for shift in np.arange(56, -1, -8, dtype=np.int64).astype(np.uint64):
            digits = (keys >> shift).astype(np.uint8)
            counts = np.bincount(groups * _DIGITS + digits, weight, len(left) * _DIGITS)
            counts = self.allreduce_sum(counts).reshape(-1, _DIGITS)
            reached = counts.cumsum(axis=1)
            left = np.minimum(left, reached[:, -1])
            chosen = ((reached >= left[:, None]) & (counts > 0)).argmax(axis=1)
            left -= (reached - counts)[each, chosen]
            found |= chosen.astype(np.uint64) << shift
            kept = digits == chosen.astype(np.uint8)[groups]
            keys, groups = keys[kept], groups[kept]
            weight = None if weight is None else weight[kept]
        return _unsortable(found, values.dtype)


LOCAL = Communicator()
_TOP = np.uint64(2**63)


def _sortable(values: Array) -> Array:
    """Eight-byte numbers, as unsigned ones in the same order."""
    bits = values.view(np.uint64)
    if values.dtype.kind == "f":
        return np.where(bits >= _TOP, ~bits, bits | _TOP)
    return bits ^ _TOP if values.dtype.kind == "i" else bits


def _unsortable(keys: Array, dtype: np.dtype) -> Array:
    if dtype.kind == "f":
        return np.where(keys >= _TOP, keys ^ _TOP, ~keys).view(dtype)
    return _sortable(keys.view(dtype)).view(dtype)


def _add_tallies(*tallies: tuple[Sequence[Any], Floats]) -> tuple[Sequence[Any], Floats]:
    places: dict[Any, int] = {}
    at = [places.setdefault(label, len(places)) for labels, _ in tallies for label in labels]
    amounts = np.hstack([amounts for _, amounts in tallies])
    return [*places], np.array([np.bincount(np.array(at, np.intp), own) for own in amounts], float)
