"""Finding the ID columns that divide a dated table into series, and trees with a leaf for each."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.automl.new_categories import NO_COVER, important_columns
from slopewood.automl.pilot import take_sample
from slopewood.boosting.dataset import Dataset
from slopewood.data.copies import add_to_hash, hash_values
from slopewood.model.ensemble import NODE, TERM, Ensemble, Tree, copy_records
from slopewood.model.schema import ColumnKind, Schema

_MAX_SERIES = 5000
_MIN_PANEL_ROWS, _MIN_CATEGORY_ROWS = 5, 50  # of a series
_MAX_CANDIDATES, _MAX_ID_COLUMNS = 8, 3
_MIN_EXPECTED_PAIRS, _MAX_PAIR_SHARE = 10.0, 0.1


@dataclass(frozen=True)
class Series:
    """The series of a table, which all workers number alike."""

    columns: tuple[int, ...]
    keys: Floats  # (series, columns), sorted
    by_row: Ints  # a row whose ID is missing or rare has the number after the last series
    is_panel: bool = False  # whether a series has one row for a date

    @classmethod
    def none(cls, n_rows: int) -> "Series":
        """For a table without IDs."""
        return cls((), np.empty((0, 0)), np.zeros(n_rows, np.int64))

    def __len__(self) -> int:
        return len(self.keys)

    def names(self, schema: Schema) -> str:
        """The ID columns, for people to read."""
        return " and ".join(repr(schema.name(column)) for column in self.columns)


def _n_pairs(hashes: Array) -> int:
    """The number of pairs of rows with the same hash."""
    counts = np.unique(hashes, return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2


def _ids(train: Dataset, column: int) -> Floats:
    """A column's values, with NaN for the rare categories, which share a code."""
    ids, described = (
        train.table.column(column).astype(np.float64),
        train.table.schema.column(column),
    )
    if described.kind is ColumnKind.CATEGORIES:
        ids[ids == len(described.categories)] = np.nan
    return ids


def _panel_columns(sample: Dataset, allowed: Callable[[int], bool], max_series: int) -> list[int]:
    """The fewest columns that rows of one date share far less often than chance would have it."""
    schema, times, candidates = (
        sample.table.schema,
        sample.collective_splitter().times,
        dict[int, Floats](),
    )
    assert times is not None
    dates, n_rows = hash_values(times), len(times)
    for column in sorted(range(schema.n_columns), key=lambda j: j not in schema.encoded):
        kinds = ColumnKind.CATEGORIES, ColumnKind.NUMBERS
        if schema.column(column).kind in kinds and allowed(column):
            ids = _ids(sample, column)
            is_whole = (ids == np.floor(ids)).mean() > 0.9
            if is_whole and 1 < len(np.unique(ids)) <= max_series:
                # Each missing ID gets a value that no other row has.
                candidates[column] = np.where(np.isnan(ids), 0.5 + np.arange(n_rows), ids)
    if not candidates:
        return []
    share_of_date = _n_pairs(dates) / (n_rows * (n_rows - 1) / 2)
    for size in range(1, _MAX_ID_COLUMNS + 1):
        found = []
        for columns in combinations([*candidates][: None if size == 1 else _MAX_CANDIDATES], size):
            keys = np.zeros(n_rows, np.uint64)
            for column in columns:
                keys = add_to_hash(keys, candidates[column])
            expected = share_of_date * _n_pairs(keys)
            if (
                expected >= _MIN_EXPECTED_PAIRS
                and _n_pairs(add_to_hash(keys, times)) <= _MAX_PAIR_SHARE * expected
            ):
                found.append((-expected, columns))
        if found:
            return [*min(found)[1]]
    return []


def _series_of(train: Dataset, columns: list[int], min_rows: int) -> Series:
    """The series that some columns give, if they have enough rows and are not too many."""
    comm, rows = train.labels.comm, train.collective_splitter().rows
    ids = np.column_stack([_ids(train, column) for column in columns])
    rows = rows[np.isfinite(ids[rows]).all(axis=1)]
    local, places, counts = np.unique(ids[rows], axis=0, return_inverse=True, return_counts=True)
    local_keys = [*map(tuple, local.tolist())]
    listed, (totals,) = comm.allreduce_tally(local_keys, counts[None].astype(np.float64))
    keys = sorted(key for key, total in zip(listed, totals, strict=True) if total >= min_rows)
    if not 1 < len(keys) <= _MAX_SERIES:
        return Series.none(len(ids))
    numbers = {key: number for number, key in enumerate(keys)}
    by_row = np.full(len(ids), len(keys))
    by_row[rows] = np.array([numbers.get(key, len(keys)) for key in local_keys], np.int64)[places]
    return Series(tuple(columns), np.array(keys), by_row)


def panel_series(
    train: Dataset, seed: int, allowed: Callable[[Sequence[int]], bool] = lambda columns: True
) -> Series:
    """The series of a panel, which has one row for each ID and date. Other tables have none."""
    max_series = min(train.labels.allreduce_n_active() // _MIN_PANEL_ROWS, _MAX_SERIES)
    columns = _panel_columns(take_sample(train, seed), lambda j: allowed([j]), max_series)
    if not (columns and allowed(columns)):
        return Series.none(len(train.labels))
    return replace(_series_of(train, columns, _MIN_PANEL_ROWS), is_panel=True)


def find_series(
    train: Dataset,
    schema: Schema,
    ensemble: Ensemble,
    allowed: Callable[[Sequence[int]], bool],
    seed: int,
) -> Series:
    """The series of a panel or else, as in a log of sales, those of the most important category."""
    series = panel_series(train, seed, allowed)
    for column in important_columns(schema, ensemble):
        if not series.columns and allowed([column]):
            series = _series_of(train, [column], _MIN_CATEGORY_ROWS)
    return series


def series_tree(
    series: Series,
    schema: Schema,
    intercepts: Floats,
    terms: Records,
    after: tuple[int, float] | None = None,
) -> Tree:
    """A balanced tree with a leaf for each series, and a last one for any other row.

    `terms` is shaped (leaves, terms). With `after`, which is a column and a value, the tree gives 0
    to rows up to that value.
    """
    # A node is given by its series, the ID column that it tests, and whether other IDs reach it.
    queue = deque([(np.arange(len(series)), 0, True)])
    n_nodes = 2 * (len(series) * (len(series.columns) + 1) + 1) + 1
    nodes, codes, leaves = np.zeros(n_nodes, NODE), list[float](), list[int]()
    nodes["missing_left"], at = True, 0
    if after:
        nodes["column"][0], nodes["threshold"][0] = after[0], np.nextafter(after[1], np.inf)
        nodes["left"][0], nodes["hess_sum"][1], at = 1, 1.0, 2
    while queue:
        members, place, has_others = queue.popleft()
        node, at = nodes[at], at + 1
        ids = np.unique(series.keys[members, place]) if len(members) else np.empty(0)
        if len(ids) == 1 and not has_others and place + 1 < len(series.columns):
            place, has_others = place + 1, True
            ids = np.unique(series.keys[members, place])
        if len(ids) + has_others == 1:
            leaves.append(members[0] if len(ids) else len(series))
            node["value"] = node["intercept"] = intercepts[leaves[-1]]
            node["first"], node["size"] = (len(leaves) - 1) * terms.shape[1], terms.shape[1]
            node["hess_sum"] = NO_COVER
            continue
        right_ids = ids[(len(ids) - has_others) // 2 :]
        node["column"], node["left"] = series.columns[place], at + len(queue)
        node["threshold"] = right_ids[0]
        if schema.column(series.columns[place]).kind is ColumnKind.CATEGORIES:
            node["threshold"], node["first"], node["size"] = 0.0, len(codes), len(right_ids)
            codes += right_ids.tolist()
        goes_right = series.keys[members, place] >= right_ids[0]
        queue += (members[~goes_right], place, has_others), (members[goes_right], place, False)
    covers = nodes["hess_sum"]
    for split in np.flatnonzero(nodes["left"])[::-1]:
        covers[split] = covers[nodes["left"][split]] + covers[nodes["left"][split] + 1]
    return Tree(nodes[:at], np.array(codes, np.int32), copy_records(terms[leaves].ravel()))


def spline_terms(column: int, knots: Floats, values: Floats) -> Records:
    """The terms (curves, knots - 1) of lines through some values, less each curve's first value."""
    terms = np.zeros((len(values), len(knots) - 1), TERM)
    terms["column"], terms["slope"] = column, np.diff(values) / np.diff(knots)
    terms["low"], terms["centre"], terms["high"] = knots[:-1], knots[:-1], knots[1:]
    return terms
