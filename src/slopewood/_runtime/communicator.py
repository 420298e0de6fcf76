"""Collective operations over the workers of a distributed fit.

Each worker holds some of the rows. A method named `allreduce*` or `allgather*` is a collective:
every worker must call it at the same point of the fit, and all get the same result. Each call is
tagged with its place in the code, so that the transport can refuse to combine unrelated values.
In a single process the communicator is `LOCAL`, and nothing is sent.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints

Value = TypeVar("Value")
# The transport. It takes a value, a function that combines two values without changing either, and
# the call's tag. It combines all workers' values in a fixed order.
AllReduce = Callable[[Any, Callable[[Any, Any], Any], str], Any]

# Scales a quantile's level, so that a cumulative weight is not found short by its rounding error.
REACHED = 1 - 1e-12
_RADIX = 256
_SIGN_BIT = np.uint64(2**63)
_TAGGED_CALLERS = 3  # the nearest caller is often a wrapper that many steps of a fit share


@dataclass(frozen=True, eq=False)
class Communicator:
    """One worker's connection to the others, and the place of its rows in the whole table."""

    all_reduce: AllReduce | None = None
    row_ids: Ints | None = None  # each local row's index in the whole table, ascending

    @property
    def is_local(self) -> bool:
        """Whether this process holds all the rows."""
        return self.all_reduce is None

    def take(self, rows: Array) -> "Communicator":
        """The communicator for a subset of the local rows."""
        return self if self.row_ids is None else replace(self, row_ids=self.row_ids[rows])

    def ids_of(self, rows: Ints) -> Ints:
        """The IDs of some local rows: their indices in the whole table."""
        return rows if self.row_ids is None else self.row_ids[rows]

    def rows_with_ids(self, ids: Ints) -> Ints:
        """The local rows that have any of some IDs."""
        if self.row_ids is None:
            return ids
        rows = np.searchsorted(self.row_ids, ids).clip(max=len(self.row_ids) - 1)
        return rows[self.row_ids[rows] == ids]

    def group_ids(self, groups: Ints) -> Ints:
        """For each row, the ID of its group's first row. A group must be on a single worker."""
        _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
        return self.ids_of(first_rows)[inverse]

    def allreduce(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all workers' values into one."""
        return value if self.all_reduce is None else self.all_reduce(value, combine, _call_site())

    def allreduce_sum(self, value: Value) -> Value:
        """The sum over all workers."""
        return self.allreduce(value, operator.add)

    def allreduce_sums(self, *values: Any) -> tuple[Any, ...]:
        """Several sums, in one round trip."""
        return self.allreduce(values, lambda left, right: tuple(map(operator.add, left, right)))

    def allreduce_max(self, value: Value) -> Value:
        """The maximum over all workers."""
        return self.allreduce(value, np.maximum)  # type: ignore[arg-type]

    def allreduce_any(self, flag: object) -> bool:
        """Whether a flag is true on any worker."""
        return self.allreduce(bool(flag), operator.or_)

    def allgather(self, value: Value) -> list[Value]:
        """Every worker's value, in order of rank."""
        return self.allreduce_sum([value])

    def allgather_arrays(self, array: Array) -> Array:
        """All workers' arrays, concatenated along the last axis."""
        return array if self.is_local else np.concatenate(self.allgather(array), axis=-1)

    def allgather_rows(self, rows: Ints) -> tuple[Callable[[Array], Array], int]:
        """A collective that gives the values of all workers' `rows` in order, and their number."""
        order = np.argsort(self.allgather_arrays(self.ids_of(rows)))
        return lambda values: self.allgather_arrays(values[..., rows]).take(order, -1), len(order)

    def allreduce_tally(
        self, labels: Sequence[Hashable], amounts: Floats
    ) -> tuple[Sequence[Any], Floats]:
        """The union of all workers' labels, and their summed amounts, shaped (kinds, labels)."""
        return self.allreduce((labels, amounts), _add_tallies)

    def allreduce_quantile(self, values: Array, weight: Floats | None, level: float) -> Any:
        """The weighted quantile: the first value whose cumulative weight reaches the level."""
        level *= REACHED
        if self.is_local:
            return np.quantile(values, level, method="inverted_cdf", weights=weight)
        total = self.allreduce_sum(len(values) if weight is None else weight.sum())
        one_group = np.zeros(len(values), np.intp)
        return self.allreduce_select(values, weight, one_group, [level * total])[0]

    def allreduce_select(
        self, values: Array, weight: Floats | None, groups: Ints, ranks: Any
    ) -> Array:
        """For each group, the smallest value whose cumulative weight reaches the group's rank.

        This is a radix select. It fixes one byte of the result at a time, from the highest down,
        so workers exchange only counts and never their values.
        """
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        keys, remaining = _to_sort_keys(values), np.array(ranks, np.float64)
        found, group_index = np.zeros(len(remaining), np.uint64), np.arange(len(remaining))
        for shift in np.arange(56, -1, -8, dtype=np.int64).astype(np.uint64):
            digits = (keys >> shift).astype(np.uint8)
            local = np.bincount(groups * _RADIX + digits, weight, len(remaining) * _RADIX)
            counts = self.allreduce_sum(local).reshape(-1, _RADIX)
            cumulative = counts.cumsum(axis=1)
            remaining = np.minimum(remaining, cumulative[:, -1])
            chosen = ((cumulative >= remaining[:, None]) & (counts > 0)).argmax(axis=1)
            remaining -= (cumulative - counts)[group_index, chosen]
            found |= chosen.astype(np.uint64) << shift
            kept = digits == chosen.astype(np.uint8)[groups]
            keys, groups = keys[kept], groups[kept]
            weight = None if weight is None else weight[kept]
        return _from_sort_keys(found, values.dtype)


LOCAL = Communicator()


def _call_site() -> str:
    """A collective's tag: the functions and lines outside this module that led to the call."""
    callers: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(callers) < _TAGGED_CALLERS:
        if (module := frame.f_globals.get("__name__")) != __name__:
            callers.append(f"{module}.{frame.f_code.co_qualname}:{frame.f_lineno}")
        frame = frame.f_back
    return " from ".join(callers)


def _to_sort_keys(values: Array) -> Array:
    """Map 64-bit numbers to unsigned integers that sort in the same order."""
    bits = values.view(np.uint64)
    if values.dtype.kind == "f":
        return np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    return bits ^ _SIGN_BIT if values.dtype.kind == "i" else bits


def _from_sort_keys(keys: Array, dtype: np.dtype) -> Array:
    if dtype.kind == "f":
        return np.where(keys >= _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(dtype)
    return _to_sort_keys(keys.view(dtype)).view(dtype)


def _add_tallies(*tallies: tuple[Sequence[Any], Floats]) -> tuple[Sequence[Any], Floats]:
    code_of: dict[Any, int] = {}
    codes = [code_of.setdefault(label, len(code_of)) for labels, _ in tallies for label in labels]
    amounts = np.hstack([amounts for _, amounts in tallies])
    totals = [np.bincount(np.array(codes, np.intp), of_kind) for of_kind in amounts]
    return [*code_of], np.array(totals, float)
