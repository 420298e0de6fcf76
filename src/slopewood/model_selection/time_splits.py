"""Cross-validation splitters for time series, which never train on the future."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import LOCAL
from slopewood.config.declaration import (
    COLUMN,
    COUNT,
    FRACTION,
    LIST,
    Interval,
    check_values,
    documented,
    param,
)
from slopewood.data import dates, readers
from slopewood.data.table import open_source
from slopewood.errors import DataError, ParameterError
from slopewood.model.schema import ColumnKind, Schema, find_column


def _seconds(found: readers.ColumnValues, what: str) -> Floats:
    if found.kind is ColumnKind.CATEGORIES:
        if (recognised := dates.recognise(found, LOCAL)) is None:
            raise DataError.of("{} must hold numbers or unambiguous dates, not text.", what)
        found = recognised[0]
    seconds = found.data
    if found.ticks_per_second > 1:
        whole, ticks = np.divmod(found.data, found.ticks_per_second)
        seconds = whole + ticks / found.ticks_per_second
    times = np.where(found.present(), seconds.astype(np.float64), np.nan)
    readers.refuse_rows(np.isnan(times), times, what, "a time")
    return times


def _read_times(X: Any, given: Any, what: str) -> Floats:
    """A column of X, or one time for each of its rows."""
    source = open_source(X)
    if given is None:
        return np.arange(source.n_rows, dtype=np.float64)
    if given in LIST:
        if len(given) != source.n_rows:
            raise DataError.of(
                "{} has {} values, but {X} has {} rows.", what, len(given), source.n_rows
            )
        return _seconds(readers.from_array(np.asarray(given), what), what)
    position = find_column(Schema(source.n_columns, source.names), given, what)
    if source.read is None:
        return source.sparse[:, [position]].toarray().ravel()
    return _seconds(source.read(position), what)


def _blocks(times: Floats, starts: Array) -> Iterator[tuple[float, Ints]]:
    for start, stop in zip(starts, [*starts[1:], np.inf], strict=True):
        yield start, np.flatnonzero((times >= start) & (times < stop))


@documented
@dataclass(frozen=True)
class ForwardFolds:
    """Forward chaining: test the last blocks of rows in turn, each after training on earlier rows.

    Rows with the same time always stay together.
    """

    n_splits: int = param(
        5, [COUNT], "Number of test blocks, each of `n_rows // (n_splits + 1)` rows."
    )
    gap: int = param(
        0,
        [Interval(whole=True, at_least=0)],
        "Number of rows just before a test block that are left out of training.",
    )
    time: Any = param(
        None,
        [COLUMN, LIST, None],
        "A column of X, or a time for each row. None uses the order of the rows.",
    )

    def __post_init__(self) -> None:
        check_values(self)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of folds."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Ints, Ints]]:
        """Yield the training and test rows of each fold."""
        times = _read_times(X, self.time, "time")
        ordered = np.sort(times)
        size = len(times) // (self.n_splits + 1)
        starts = ordered[len(times) - size * np.arange(self.n_splits, 0, -1)] if size else [np.inf]
        for start, test in _blocks(times, np.asarray(starts)):
            n_train = np.searchsorted(ordered, start) - self.gap
            if n_train < 1 or not len(test):
                raise DataError.of(
                    "{X} has too few distinct times for {n_splits:{}} and {gap:{}}.",
                    self.n_splits,
                    self.gap,
                )
            yield np.flatnonzero(times <= ordered[n_train - 1]), test


@documented
@dataclass(frozen=True)
class PurgedFolds:
    """Purged folds: each trains only on rows whose target was known when its test block began.

    After López de Prado, *Advances in Financial Machine Learning*, 2018.
    """

    time: Any = param(
        None, [COLUMN, LIST], "When each row is predicted: a column of X, or a time for each row."
    )
    label_end: Any = param(
        None, [COLUMN, LIST], "When each row's target becomes known, given like `time`."
    )
    n_splits: int = param(5, [COUNT], "Number of test blocks.")
    validation_fraction: float = param(
        0.2, [FRACTION], "Fraction of the distinct times that is tested."
    )
    starts: Any = param(
        None,
        [LIST, None],
        "The first time of each test block. It replaces `n_splits` and `validation_fraction`.",
    )
    min_train: int = param(
        1, [COUNT], "The first block waits until this many rows can be trained on."
    )

    def __post_init__(self) -> None:
        check_values(self)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of folds."""
        return self.n_splits if self.starts is None else len(self.starts)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Ints, Ints]]:
        """Yield the training and test rows of each fold."""
        times, ends = _read_times(X, self.time, "time"), _read_times(X, self.label_end, "label_end")
        readers.refuse_rows(ends < times, ends, "label_end", "no earlier than time")
        known = np.where(ends > times, ends, np.nextafter(times, np.inf))
        for fold, (start, test) in enumerate(_blocks(times, self._starts(times, known))):
            train = np.flatnonzero(known <= start)
            if len(train) < self.min_train or not len(test):
                raise ParameterError.of(
                    "{starts} leave fold {} with {} training and {} test rows.",
                    fold,
                    len(train),
                    len(test),
                )
            yield train, test

    def _starts(self, times: Floats, known: Floats) -> Floats:
        """Each block's first time, given when each row's target may first be trained on."""
        if self.starts is not None:
            if not len(self.starts):
                raise ParameterError.of("{starts} must list at least one time.")
            return _seconds(readers.from_array(np.asarray(self.starts), "starts"), "starts")
        distinct = np.unique(times)
        tested = distinct[-max(round(self.validation_fraction * len(distinct)), 1) :]
        tested = tested[np.searchsorted(np.sort(known), tested, "right") >= self.min_train]
        if len(tested) < self.n_splits:
            raise DataError.of(
                "{n_splits:{}} needs as many distinct times to test, but {validation_fraction} "
                "and {min_train} leave {}.",
                self.n_splits,
                len(tested),
            )
        return np.array([block[0] for block in np.array_split(tested, self.n_splits)])
