"""A student's file as two columns of coordinates and one of classes. `tables` does the reading."""

import base64
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.special import xlogy

from slopewood.errors import DataError, UsageError
from slopewood.playground.settings import InputError, quote
from slopewood.tables.cells import Batch, present, sampled
from slopewood.tables.options import AmbiguityError, Assumption, Choice, Question, Reading
from slopewood.tables.reader import Reader

MAX_BYTES = 2_000_000  # The browser's storage must hold the file across a reload.
_MIN_ROWS, _MAX_ROWS = 12, 3_000
_MAX_COLUMNS = 200
_VALIDATION_SHARE = 1 / 3
# A column puts its points on a few lines of the map if it has few distinct values, or if outliers
# leave its middle 90% only a small share of the axis.
_MIN_VARIED_VALUES = 8
_MIN_SPREAD = 0.1
_N_BINS = 4
_CLASS_NAME = re.compile(r"(?i)^y$|target|label|outcome|churn|surviv|^class$")
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|no|nr|index|zip|code)\.?$|^id[\W_])|[a-z]I[Dd]$")
_NUMBER_WITH_TEXT = r"^\W*\d[\d.,'’\s]*\D*\d?$"

# How well a column suits an axis, from best to worst.
_VARIED, _UNCLEAR, _BUNCHED, _IDENTIFIER, _CONSTANT, _TEXT = range(6)


@dataclass(frozen=True)
class File:
    """A file's bytes, with the student's answers to the reader's questions."""

    name: str
    content: bytes
    answers: tuple[Choice, ...] = ()

    @classmethod
    def from_json(cls, file: Mapping[str, Any]) -> Self:
        """The file in a request of the page."""
        answers = tuple(
            Choice(label, option, tuple(value) if isinstance(value, list) else value)
            for label, option, value in file["answers"]
        )
        return cls(file["name"], base64.b64decode(file["content"]), answers)


@dataclass(frozen=True)
class Selection:
    """The complete rows of three columns. `X` is scaled so that each column spans [-1, 1]."""

    names: list[str]
    classes: list[str]
    ranges: list[list[float]]
    X: np.ndarray
    y: np.ndarray
    notes: list[Question]

    def split(self, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Training and validation rows."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        valid, train = np.split(order, [round(len(order) * _VALIDATION_SHARE)])
        return [(self.X[rows], self.y[rows]) for rows in (train, valid)]

    def summary(self) -> dict[str, Any]:
        """What the page says about the data."""
        return {key: getattr(self, key) for key in ("names", "classes", "ranges", "notes")}


def suggest_columns(file: File) -> tuple[list[str], list[int]]:
    """The columns' names, and the positions of the two axes and the class to start with.

    If no choice of numbers can work, the closest is returned, and `select` says what is wrong.
    """
    with _opened(file) as (reader, raw):
        names = reader.names
    # Looking for totals once for every column would be slow, and `select` does it anyway.
    with _opened(file, keep_totals=True) as (reader, raw):
        raw = raw.where(sampled(len(raw.rows), _MAX_ROWS))
        labels = {}
        for position in range(len(names)):
            with suppress(UsageError):
                (labels[position],) = reader.learn_as(raw, [], [position])

        def class_rank(position: int) -> tuple[bool, bool, bool, int]:
            n_values = labels[position].drop_nulls().n_unique()
            return n_values == 2, n_values > 0, bool(_CLASS_NAME.search(names[position])), position

        label = max(labels, key=class_rank)
        axes = {i: _rate_axis(reader, raw, i) for i in range(len(names))}
    numeric = [quote(names[i]) for i, (grade, _) in axes.items() if grade != _TEXT]
    if len(numeric) < 2:
        found = f"only {numeric[0]}" if numeric else "none"
        raise InputError(f"The playground needs two columns of numbers. This table has {found}.")
    del axes[label]
    y = (labels[label] == labels[label].drop_nulls().first()).cast(pl.Float64).to_numpy()
    grades = sorted(grade for grade, _ in axes.values())[:2]
    pairs = [
        pair
        for pair in combinations(axes, 2)
        if sorted(axes[position][0] for position in pair) == grades
    ]
    across, up = max(pairs, key=lambda pair: _information(axes[pair[0]][1], axes[pair[1]][1], y))
    return names, [across, up, label]


@lru_cache(maxsize=4)
def select(file: File, across: int, up: int, label: int) -> Selection:
    """Read three columns, leaving out the rows where one of them is missing."""
    if len({across, up, label}) < 3:
        raise InputError("Choose three different columns.")
    with _opened(file) as (reader, raw):
        columns = reader.learn_as(raw, [across, up], [label])
        notes = [*map(_as_question, reader.notes())]
    names = [column.name for column in columns]
    table = pl.DataFrame(dict(zip(["x1", "x2", "label", "row"], [*columns, raw.rows], strict=True)))
    table = table.filter(*map(present, columns))
    if n_dropped := len(raw.rows) - len(table):
        notes.append(
            _as_question(f"Left out {n_dropped:,} of {len(raw.rows):,} rows for missing values.")
        )
    if len(table) > _MAX_ROWS:
        notes.append(_as_question(f"The map uses a random {_MAX_ROWS:,} of {len(table):,} rows."))
        table = table.filter(sampled(len(table), _MAX_ROWS))
    if len(table) < _MIN_ROWS:
        chosen = ", ".join(map(quote, names))
        raise InputError(
            f"At least {_MIN_ROWS} complete rows are needed; {chosen} have {len(table)}."
        )
    classes = sorted(table["label"].unique())
    if len(classes) != 2:
        raise InputError(
            f"The class column {quote(names[2])} must hold exactly two values; it holds "
            f"{len(classes):,}: {', '.join(map(quote, classes[:4]))}"
            + (" and more." if len(classes) > 4 else ".")
        )
    X = table.select("x1", "x2").to_numpy().astype(float)
    for name, values in zip(names, X.T, strict=False):
        if np.isinf(values).any():
            row = table["row"].filter(np.isinf(values))[0]
            raise InputError(f"Row {row}, column {quote(name)}: the number is infinite.")
        if values.min() == values.max():
            raise InputError(f"Column {quote(name)} holds only one value.")
    low, high = X.min(axis=0), X.max(axis=0)
    return Selection(
        names=names,
        classes=classes,
        ranges=np.column_stack([low, high]).tolist(),
        # Halving first keeps the widest finite ranges from overflowing.
        X=(X / 2 - low / 2) / (high / 2 - low / 2) * 2 - 1,
        y=(table["label"] == classes[1]).cast(pl.Float64).to_numpy(),
        notes=notes,
    )


@contextmanager
def _opened(file: File, **options: Any) -> Iterator[tuple[Reader, Batch]]:
    """A reader and all its rows. Its errors become messages that name no flag and no path."""
    if len(file.content) > MAX_BYTES:
        raise InputError(f"The file is over the limit of {MAX_BYTES / 1e6:g} MB.")
    suffix = re.search(r"\.[A-Za-z]{3,7}$", file.name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table" + (suffix[0] if suffix else ""))
        path.write_bytes(file.content)
        try:
            reader = Reader(path, [], replace(Reading().answering(file.answers), **options))
            if reader.lazy is not None:
                raise InputError("The table is too large. Save a part of it.")
            _check_width(reader.names)
            reader.names = [name or f"column {i + 1}" for i, name in enumerate(reader.names)]
            yield reader, reader.read_raw()
        except AmbiguityError as error:
            raise InputError(_sentence(error.question.text), error.question.choices) from None
        except (UsageError, DataError) as error:
            message = str(error).removeprefix(f"{path}: ").replace(str(path), "the file")
            raise InputError(_sentence(message)) from None


def _check_width(names: list[str]) -> None:
    if len(names) > _MAX_COLUMNS:
        raise InputError(f"The file is over the limit of {_MAX_COLUMNS} columns.")
    if len(names) < 3:
        raise InputError(
            "The playground needs three columns, two of numbers and one of classes. This table "
            f"has only {' and '.join(map(quote, names))}."
        )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _as_question(note: str) -> Question:
    return note.question if isinstance(note, Assumption) else Question(note, [])


def _rate_axis(reader: Reader, raw: Batch, position: int) -> tuple[int, np.ndarray]:
    """How well a column suits an axis, and each row's quantile bin, or NaN."""
    bins = np.full(len(raw.rows), np.nan)
    try:
        (column,) = reader.learn_as(raw, [position], [])
    except UsageError:
        cells = raw.frame.to_series(position).drop_nulls()
        is_unclear = cells.dtype == pl.String and 2 * cells.str.contains(
            _NUMBER_WITH_TEXT
        ).sum() > len(cells)
        return _UNCLEAR if is_unclear else _TEXT, bins
    values = column.cast(pl.Float64).to_numpy()
    is_known = np.isfinite(values)
    known = values[is_known]
    n_distinct = len(np.unique(known))
    if n_distinct < 2 or len(known) < min(_MIN_ROWS, len(values)):
        return _CONSTANT, bins
    bins[is_known] = np.searchsorted(np.quantile(known, np.arange(1, _N_BINS) / _N_BINS), known)
    if _is_identifier(column.name, known):
        return _IDENTIFIER, bins
    # Halved, so that the widest finite ranges do not overflow.
    middle, whole = (np.ptp(np.quantile(known / 2, [tail, 1 - tail])) for tail in (0.05, 0))
    is_varied = n_distinct >= _MIN_VARIED_VALUES and middle >= _MIN_SPREAD * whole
    return _VARIED if is_varied else _BUNCHED, bins


def _is_identifier(name: str, values: np.ndarray) -> bool:
    """In a file that is sorted by class, an identifier would seem the most informative column."""
    if (values != values.round()).any():
        return False
    is_unique = len(np.unique(values)) == len(values)
    is_ordered = (np.diff(values) > 0).all() or (np.diff(values) < 0).all()
    is_counter = is_unique and (is_ordered or np.ptp(values) < 2 * len(values))
    return bool(is_counter or _IDENTIFIER_NAME.search(name))


def _information(across: np.ndarray, up: np.ndarray, y: np.ndarray) -> float:
    """How much a grid of two columns' bins raises the log-likelihood of the classes.

    Each filled cell of the grid costs 1, as in Akaike's criterion.
    """
    cells = (across * _N_BINS + up) * 2 + y
    flat = np.bincount(cells[~np.isnan(cells)].astype(int), minlength=2 * _N_BINS**2)
    counts = flat.reshape(-1, 2)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(int(counts.sum()), 1)
    gain = (xlogy(counts, counts) - xlogy(counts, expected)).sum()
    return float(gain - counts.any(axis=1).sum())
