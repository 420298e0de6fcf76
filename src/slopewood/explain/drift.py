"""Data drift: how new rows differ from the training data, as a report and as warnings."""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Record
from slopewood.data.table import Table
from slopewood.errors import message
from slopewood.model.inspect import plain_value, value_text
from slopewood.model.schema import Column, ColumnKind, Label, Profile, Schema

_PACKAGE = str(Path(__file__).parent.parent)
_EXAMPLES = 5
_SHOWN_COLUMNS = 5
_SHOWN_FINDINGS = 40
_MAX_P_VALUE = 1e-4
_SAMPLE_SLACK = 0.02  # a training share comes from 256 rows, which can miss one of this size


@dataclass(frozen=True)
class Finding:
    """One way in which one column differs from its training data.

    `kind` is "below range", "above range", "new categories", "new missing", "more missing",
    "more rare categories" or "new values" (in a column that was empty). `examples` has the farthest
    values or the commonest categories, and `limit` the training value or share that they exceed.
    """

    column: str
    kind: str
    n_rows: int
    first_rows: list[int]
    examples: list[Label | None]
    limit: Label | None
    message: str


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `check`. `flagged` says which rows have any of the `findings`."""

    findings: list[Finding]
    flagged: Array = field(repr=False)
    notes: list[str]  # on what could not be checked

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    @property
    def columns(self) -> list[str]:
        """The columns that have findings."""
        return list(dict.fromkeys(finding.column for finding in self.findings))

    def to_dict(self) -> dict[str, Any]:
        """The report as dicts and lists, which can be written as JSON."""
        return {
            "ok": self.ok,
            "n_rows": len(self.flagged),
            "n_flagged": int(self.flagged.sum()),
            "findings": [*map(asdict, self.findings)],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        n_rows = len(self.flagged)
        lines = [f"Rows outside the training data: {self.flagged.sum():,} of {n_rows:,}."]
        shown = self.findings[:_SHOWN_FINDINGS]
        width = min(30, max((len(finding.column) for finding in shown), default=0))
        digits = len(f"{max((finding.n_rows for finding in shown), default=0):,}")
        for finding in shown:
            rows = f"{finding.n_rows:>{digits},} {'row ' if finding.n_rows == 1 else 'rows'}"
            lines.append(f"  {finding.column:<{width}}  {rows}  {finding.message}")
        if len(shown) < len(self.findings):
            lines.append(f"  and {len(self.findings) - len(shown):,} more, in `findings`")
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True)
class _Found:
    """A finding before its rows are counted."""

    kind: str
    is_bad: Array
    message: str
    examples: list[Label | None] = field(default_factory=list)
    limit: Label | None = None


def _has_surged(is_bad: Array, usual_share: float) -> bool:
    """Whether a share of rows is significantly more than twice what it was in training."""
    from scipy.special import bdtrc

    share = min(1.0, 2 * usual_share + _SAMPLE_SLACK, (1 + usual_share) / 2)
    return bool(bdtrc(np.count_nonzero(is_bad) - 1, len(is_bad), share) < _MAX_P_VALUE)


def _check_missing(is_missing: Array, usual: float) -> Iterator[_Found]:
    if usual == 0:
        yield _Found("new missing", is_missing, "missing, which no training row was")
    elif is_missing.any() and _has_surged(is_missing, usual):
        text = f"missing: {is_missing.mean():.0%} of rows, against about {usual:.1%} in training"
        yield _Found("more missing", is_missing, text, limit=usual)


def _check_range(values: Array, column: Column, span: Record) -> Iterator[_Found]:
    for side, sign, limit in ("below", -1, span["low"]), ("above", 1, span["high"]):
        # The training data itself must pass, even after rounding to single precision.
        with np.errstate(over="ignore"):
            rounded = np.float32(limit) if values.dtype == np.float32 else limit
        is_out = values < rounded if sign < 0 else values > rounded
        if is_out.any():
            farthest = (sign * np.unique(sign * values[is_out].astype(float))[::-1])[:_EXAMPLES]
            digits = 6 if value_text(column, limit) != value_text(column, farthest[0]) else 17
            edge, far = value_text(column, limit, digits), value_text(column, farthest[0], digits)
            text = f"{side} {edge}, where the training data ends; as far as {far}"
            examples = [plain_value(column, value) for value in farthest]
            yield _Found(f"{side} range", is_out, text, examples, plain_value(column, limit))


def _quoted(labels: list[Label]) -> str:
    """The first few labels."""
    more = f" and {len(labels) - _EXAMPLES:,} more" if len(labels) > _EXAMPLES else ""
    return ", ".join(f"{label!r:.60}" for label in labels[:_EXAMPLES]) + more


def _check_categories(table: Table, index: int, codes: Array, rare: float) -> Iterator[_Found]:
    is_new = codes == len(table.schema.column(index).categories)
    if not is_new.any() or (rare and not _has_surged(is_new, rare)):
        return
    labels = table.labels(index, is_new)
    examples: list[Label | None] = [*labels[:_EXAMPLES]]
    if rare:
        text = f"new or rare categories, against {rare:.1%} in training: {_quoted(labels)}"
        yield _Found("more rare categories", is_new, text, examples, rare)
    else:
        yield _Found("new categories", is_new, f"new categories: {_quoted(labels)}", examples)


def _rare_share(schema: Schema, index: int) -> float:
    """The share of training rows whose category the model does not list."""
    if schema.profile is None or (at := schema.profile.find(index)) is None:
        return 0.0
    return float(schema.profile.spans["rare"][at])


def _check_column(table: Table, index: int, values: Array) -> Iterator[_Found]:
    column = table.schema.column(index)
    profile = table.schema.profile
    if column.kind is ColumnKind.CATEGORIES:
        if not column.categories:  # no tree uses the column, so the model does not describe it
            return
        yield from _check_categories(table, index, values, _rare_share(table.schema, index))
    if profile is None or (at := profile.find(index)) is None:
        return
    span = profile.spans[at]
    if span["missing"] == 1 and np.isnan(span["low"]) and column.kind is not ColumnKind.CATEGORIES:
        text = "not missing, which every training row was"
        yield _Found("new values", table.present(index), text)
    else:
        yield from _check_range(values, column, span)
        yield from _check_missing(np.isnan(values), float(span["missing"]))


def _sparse_suspects(rows: Any, profile: Profile) -> Ints:
    """The columns of a sparse table that may have findings, found without a loop over columns."""
    spans = profile.spans
    cells = rows[:, profile.spans["column"]]
    limits = spans[["low", "high"]][cells.indices]
    is_inside = (limits["low"] <= cells.data) & (cells.data <= limits["high"])
    lacks_zero = ~((spans["low"] <= 0) & (spans["high"] >= 0))
    return spans["column"][np.union1d(cells.indices[~is_inside], np.flatnonzero(lacks_zero))]


def _columns(table: Table) -> Iterator[tuple[int, Array]]:
    profile = table.schema.profile
    rows = table.sparse
    if profile is None or rows is None:
        indices = table.schema.encoded if profile is None else range(table.schema.n_columns)
        yield from ((index, table.column(index)) for index in indices)
    else:
        suspects = _sparse_suspects(rows, profile)
        picked = rows[:, suspects].tocsc()
        for place, index in enumerate(suspects.tolist()):
            values = np.zeros(table.n_rows)
            stored = slice(*picked.indptr[place : place + 2])
            values[picked.indices[stored]] = picked.data[stored]
            yield index, values


def _notes(schema: Schema) -> list[str]:
    if schema.profile is None:
        return [
            "Only categories were checked, against those that the model names: it has no record "
            "of its training data."
        ]
    if (n_listed := len(schema.profile.spans)) < schema.n_columns:
        return [f"Only the {n_listed:,} fullest of the {schema.n_columns:,} columns were checked."]
    return []


def check(table: Table) -> Report:
    """Compare each column with its training profile."""
    findings = []
    flagged = np.zeros(table.n_rows, bool)
    for index, values in _columns(table):
        for found in _check_column(table, index, values):
            if len(rows := np.flatnonzero(found.is_bad)):
                flagged[rows] = True
                finding = Finding(
                    column=table.schema.name(index),
                    kind=found.kind,
                    n_rows=len(rows),
                    first_rows=rows[:_EXAMPLES].tolist(),
                    examples=found.examples,
                    limit=found.limit,
                    message=found.message,
                )
                findings.append(finding)
    findings.sort(key=lambda finding: -finding.n_rows)
    return Report(findings, flagged, _notes(table.schema))


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        depth += 1
    return depth


def _warn(template: str, *values: object) -> None:
    warnings.warn(message(template, *values), UserWarning, stacklevel=_depth_of_caller())


def warn_of_lost_names(schema: Schema) -> None:
    """Call this for a table without names, whose columns can only be taken by position."""
    # pandas calls unnamed columns 0, 1 and so on.
    if schema.names and any(name != str(index) for index, name in enumerate(schema.names)):
        _warn(
            "{X} has no column names, but the model was fitted with names. Its columns are taken "
            "to be in the training order: {}.",
            _quoted([*schema.names]),
        )


def _warn_of_empty(table: Table) -> None:
    schema, profile = table.schema, table.schema.profile
    if profile is None or not table.n_rows or table.sparse is not None or table.remote is not None:
        return
    # Only a column that is missing in the first row needs a closer look.
    if table.array is not None:
        first_row = table.array[0]
    else:
        first_row = np.array([table.kept_column(index)[0] for index in range(schema.n_columns)])
    names: list[Label] = []
    for index in np.isnan(first_row).nonzero()[0].tolist():
        column, at = schema.column(index), profile.find(index)
        if at is not None and (column.categories or column.kind is not ColumnKind.CATEGORIES):
            is_missing = np.isnan(table.kept_column(index))
            if is_missing.all() and _has_surged(is_missing, profile.spans["missing"][at]):
                names.append(schema.name(index))
    if names:
        _warn(
            "{X} has nothing but missing values in columns that had values in training: "
            "{}. The predictions are less reliable.",
            _quoted(names),
        )


class DriftMonitor:
    """Warns when a table to be predicted is so unlike the training data that it may be misread."""

    def __init__(self, schema: Schema) -> None:
        encoded = schema.encoded if schema.profile else {}
        listed = [index for index, column in encoded.items() if column.categories]
        # The columns in which any unseen category is still worth a warning.
        self.watched = {index for index in listed if not _rare_share(schema, index)}
        # The others had categories too rare to be listed, so only a surge of unseen ones is.
        self._watched_for_surges = set(listed) - self.watched
        self._warns_of_empty = True

    def silence(self) -> None:
        """Give no further warnings."""
        self.watched.clear()
        self._watched_for_surges.clear()
        self._warns_of_empty = False

    def inspect(self, table: Table) -> None:
        """Warn of unseen categories, once for each column, and of columns that are empty."""
        if self.watched or self._watched_for_surges:
            self._warn_of_unseen(table)
        if self._warns_of_empty:
            _warn_of_empty(table)

    def _warn_of_unseen(self, table: Table) -> None:
        schema, parts, columns = table.schema, [], []
        for index in sorted(self.watched | self._watched_for_surges):
            is_new = table.kept_column(index) == len(schema.column(index).categories)
            rare = _rare_share(schema, index)
            if is_new.any() and (not rare or _has_surged(is_new, rare)):
                labels = _quoted(table.labels(index, is_new))
                parts.append(f"column {schema.name(index)!r} has {labels}")
                columns.append(index)
        if len(parts) > _SHOWN_COLUMNS:
            parts[_SHOWN_COLUMNS:] = [f"{len(parts) - _SHOWN_COLUMNS} more columns have others"]
        if parts:
            _warn(
                "{X} holds categories unseen in training: {}. Predictions for those rows are less "
                "reliable, and `check` lists them. Each column is reported once.",
                "; ".join(parts),
            )
            # This comes last, so that a filter which makes the warning an error does so every time.
            self.watched.difference_update(columns)
            self._watched_for_surges.difference_update(columns)
