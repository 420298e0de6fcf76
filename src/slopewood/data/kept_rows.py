"""A copy of some raw rows and their targets, which can be searched, subset and joined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.data.copies import add_to_hash, hash_values
from slopewood.data.encoding import as_categories
from slopewood.data.readers import ColumnValues, refuse_rows
from slopewood.data.table import Table, TableSource, open_source
from slopewood.errors import ColumnTypeError, DataError, column_text
from slopewood.model.schema import ColumnKind, Schema


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Rows as they were read, before anything was learned from them."""

    schema: Schema  # only the number of columns and their names
    cells: Any  # a list of `ColumnValues`, or a CSR matrix
    y: Floats  # (targets, rows)
    weight: Floats
    hashes: Array  # of each row's cells and targets; they are valid only in this process

    @classmethod
    def of(cls, table: Table, y: Floats, weight: Floats) -> "KeptRows":
        """Copy a table that has no encodings, as its owner may change it later."""
        cells: Any
        if table.sparse is None:
            columns = map(table.values, range(table.schema.n_columns))
            cells = [replace(values, data=values.data.copy()) for values in columns]
            hashes = hash_values(np.zeros(table.n_rows))
            for values in cells:
                hashes = _add_column_to_hash(hashes, values)
        else:
            cells = table.sparse.copy()
            by_cell = add_to_hash(hash_values(cells.indices + 1.0), cells.data) * (cells.data != 0)
            hashes = np.diff(np.append(np.uint64(0), by_cell).cumsum()[cells.indptr])
        for target in y:
            hashes = add_to_hash(hashes, target)
        return cls(table.schema, cells, y.copy(), weight.copy(), hashes)

    def __len__(self) -> int:
        return len(self.weight)

    def source(self) -> TableSource:
        """The rows as a table, which reads as the original would."""
        if sparse.issparse(self.cells):
            return open_source(self.cells)
        return TableSource(len(self), len(self.cells), self.schema.names, self.cells.__getitem__)

    def take(self, rows: Ints) -> "KeptRows":
        """Some of the rows. Nothing of the others remains, not even a category's name."""
        is_sparse = sparse.issparse(self.cells)
        cells = self.cells[rows] if is_sparse else [_take(values, rows) for values in self.cells]
        y = self.y.take(rows, axis=1)
        return KeptRows(self.schema, cells, y, self.weight[rows], self.hashes[rows])

    def followed_by(self, other: "KeptRows") -> "KeptRows":
        """These rows, and then those of a table with the same columns."""
        if sparse.issparse(self.cells):
            cells = sparse.vstack([self.cells, other.cells], "csr")
        else:
            pairs = zip(self.cells, other.cells, strict=True)
            cells = [_join(pair, self.schema.name(j)) for j, pair in enumerate(pairs)]
        y = np.hstack([self.y, other.y])
        weight, hashes = np.append(self.weight, other.weight), np.append(self.hashes, other.hashes)
        return KeptRows(self.schema, cells, y, weight, hashes)


def find_rows(hashes: Array, is_present: Array, wanted: Array) -> Ints:
    """A separate position for each wanted hash. Of equal rows, the earliest are chosen."""
    is_wanted = np.zeros(2**20, bool)  # a filter on the top bits saves sorting all rows
    is_wanted[wanted >> np.uint64(44)] = True
    rows = np.flatnonzero(is_wanted[hashes >> np.uint64(44)] & is_present)
    rows = rows[np.argsort(hashes[rows], kind="stable")]
    order = np.argsort(wanted, kind="stable")
    wanted, found = wanted[order], hashes[rows]
    places = found.searchsorted(wanted) + np.arange(len(wanted)) - wanted.searchsorted(wanted)
    if (is_absent := places >= found.searchsorted(wanted, "right")).any():
        raise DataError.of(
            "row {row} is not among the training rows, or not that often. Its values, its target "
            "and any weight must be exactly as they were given.",
            row=order[is_absent].min(),
        )
    return rows[places]


def _add_column_to_hash(hashes: Array, values: ColumnValues) -> Array:
    """Equal values hash alike, whatever their dtype, time unit or category code."""
    data, ticks = values.data, values.ticks_per_second
    if values.kind is ColumnKind.CATEGORIES:
        keys = [
            label
            if not isinstance(label, str) and float(label) == label
            else hash(str(label)) >> 11
            for label in values.labels
        ]
        return add_to_hash(hashes, np.array([*keys, np.nan])[data])
    if data.dtype.kind == "f" and values.missing is None:
        return add_to_hash(hashes, data)
    is_present = values.present()
    whole, fraction = np.divmod(np.where(is_present, data, 0), ticks) if ticks > 1 else (data, 0)
    rounded = whole.astype(np.float64)
    with np.errstate(invalid="ignore"):
        lost = 0 if data.dtype.kind in "bf" else whole - rounded.astype(whole.dtype)
    rest = np.where(is_present, lost + fraction * (10**9 // ticks), 0).astype(np.uint64)
    return add_to_hash(hashes, np.where(is_present, rounded, np.nan)) + rest


def _take(values: ColumnValues, rows: Ints) -> ColumnValues:
    data, missing = values.data[rows], None if values.missing is None else values.missing[rows]
    if values.kind is not ColumnKind.CATEGORIES:
        return replace(values, data=data, missing=missing)
    # The readers list the labels in the order in which they first occur.
    used, firsts = np.unique(data, return_index=True)
    used = used[used >= 0][np.argsort(firsts[used >= 0])]
    codes = np.full(len(values.labels) + 1, -1, data.dtype)
    codes[used] = np.arange(len(used))
    return replace(values, data=codes[data], labels=tuple(values.labels[i] for i in used.tolist()))


def _conformed(values: ColumnValues, like: ColumnValues, name: str) -> ColumnValues:
    """A column with the kind of another. One without any value has no kind of its own."""
    if not values.present().any():
        data = np.full(len(values.data), -1).astype(like.data.dtype)
        return replace(like, data=data, missing=np.ones(len(data), bool))
    is_coded = like.labels and not isinstance(like.labels[0], str)
    if is_coded and values.kind is ColumnKind.NUMBERS:
        return as_categories(values)
    if values.kind is not like.kind:
        raise ColumnTypeError.of(
            "column {column} was given as {} in training, but as {} now.",
            like.kind,
            values.kind,
            column=name,
        )
    return values


def _join(parts: Sequence[ColumnValues], name: str) -> ColumnValues:
    like = next((part for part in parts if part.present().any()), parts[0])
    parts = [_conformed(part, like, name) for part in parts]
    if like.kind is ColumnKind.CATEGORIES:
        labels = tuple(dict.fromkeys(label for part in parts for label in part.labels))
        code_of = {label: code for code, label in enumerate(labels)}
        codes = [np.array([*map(code_of.get, part.labels), -1])[part.data] for part in parts]
        return replace(like, data=np.concatenate(codes, dtype=np.int32), labels=labels)
    ticks, arrays = max(part.ticks_per_second for part in parts), []
    for part in parts:
        arrays.append(data := part.data)
        if (factor := ticks // part.ticks_per_second) > 1:
            arrays[-1] = data * factor
            overflows = part.present() & (arrays[-1] // factor != data)
            refuse_rows(overflows, data, column_text(name), "within the range of its finest unit")
    data = np.concatenate(arrays)
    if all(part.missing is None for part in parts):
        return ColumnValues(like.kind, data)
    missing = ~np.concatenate([part.present() for part in parts])
    if data.dtype.kind == "f":
        return ColumnValues(like.kind, np.where(missing, np.nan, data))
    return ColumnValues(like.kind, data, missing, ticks)
