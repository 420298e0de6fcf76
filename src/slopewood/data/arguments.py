"""Reading and checking the arguments of `fit` other than the table.

These are the targets, class labels, weights, groups, start margins and evaluation sets. An argument
called `what` is the name of the data in error messages.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood.config.declaration import COUNT, LIST
from slopewood.data import readers
from slopewood.data.readers import open_frame, refuse_rows
from slopewood.errors import DataError, ParameterError, message, parameter_text
from slopewood.model.schema import ColumnKind

Y = parameter_text("y")

_MAX_NUMBER = 1e290  # so that sums over all rows stay finite
# Up to this many labels, comparing with each is faster than a binary search, which mispredicts.
_MAX_COMPARED_LABELS = 16
_MAX_FRACTIONAL_CLASSES = 32  # with more, non-integer labels are taken for a continuous target


class FitArgs(NamedTuple):
    """A table and its per-row arguments, as the user passed them."""

    X: Any
    y: Any
    sample_weight: Any = None
    start_margin: Any = None
    group: Any = None

    def warn_of_other_order(self) -> None:
        """Warn if a pandas argument has X's index in another order, as rows pair by position."""
        if not nw.dependencies.is_pandas_dataframe(self.X):
            return
        index = self.X.index
        for name, value in zip(self._fields[1:], self[1:], strict=True):
            other: Any = getattr(value, "index", None)
            is_index = hasattr(other, "isin") and len(other) == len(index)
            if is_index and not index.equals(other) and index.isin(other).all():
                warnings.warn(
                    f"the index of {name} has the labels of X's index in another order, but rows "
                    f"are paired by position. To pair them by label, pass {name}.loc[X.index].",
                    stacklevel=3,
                )

    def named_columns(self, names: list[Any]) -> dict[str, list[Any]]:
        """The arguments that are given as column names of a lazy table, and those names."""
        found = {}
        for role, value in zip(self._fields[1:], self[1:], strict=True):
            is_list = role == "y" and isinstance(value, list) and 0 < len(value) < len(names)
            listed = value if is_list else [value]
            if all(isinstance(name, str) for name in listed):
                if absent := [name for name in listed if name not in names]:
                    raise ParameterError.of(
                        "{parameter} names {column}, which is not a column of {X}.",
                        parameter=role,
                        column=absent[0],
                    )
                found[role] = listed
        return found


def check_same_columns(parts: Mapping[Any, Mapping[str, Any]], where: str = "") -> None:
    """Refuse a table whose parts have different column names. The keys name the parts."""
    first, names = next(iter(parts.items()))
    for label, part_names in parts.items():
        if unshared := part_names.keys() ^ names.keys():
            name = min(unshared)
            has, lacks = (first, label) if name in names else (label, first)
            raise DataError.of(
                "{}{} has the column {column}, but {} lacks it.", where, has, lacks, column=name
            )


def as_eval_set(eval_set: Any, X_val: Any, y_val: Any, sample_weight_val: Any) -> Any:
    """`eval_set`, whether it was given as such or as scikit-learn's three arguments."""
    if X_val is None and y_val is None and sample_weight_val is None:
        return eval_set
    if eval_set is not None:
        raise ParameterError.of("{X_val} and {y_val} take the place of {eval_set}; give only one.")
    if X_val is None or y_val is None:
        raise ParameterError.of("a validation set needs both {X_val} and {y_val}.")
    return [(X_val, y_val, sample_weight_val)]


def list_eval_sets(eval_set: Any, eval_group: Any) -> list[FitArgs]:
    """The evaluation sets, from any form that `fit` takes."""
    is_single = isinstance(eval_set, tuple) and eval_set and not isinstance(eval_set[0], tuple)
    listed = [] if eval_set is None else [eval_set] if is_single else eval_set
    if not isinstance(listed, list | tuple) or not all(
        isinstance(entry, tuple | list) and 2 <= len(entry) <= 4 for entry in listed
    ):
        raise ParameterError.of("{eval_set} must be a tuple (X, y), or a list of such tuples.")
    groups = [None] * len(listed) if eval_group is None else eval_group
    is_list = isinstance(groups, list | tuple) and len(groups) == len(listed)
    if not is_list or any(
        np.isscalar(group) and not isinstance(group, str) for group in groups[:1]
    ):
        groups = [eval_group]
    if len(groups) != len(listed):
        raise ParameterError.of("{eval_group} must have one entry for each {eval_set}.")
    return [
        FitArgs(*entry)._replace(group=group) for entry, group in zip(listed, groups, strict=True)
    ]


def _as_vector(values: Any, n_rows: int, what: str) -> Array:
    if values is None:
        raise DataError.of("fit requires {} to be passed, but the target {} is None.", what, what)
    if sparse.issparse(values):
        raise DataError.of("{} must be dense; got a sparse matrix.", what)
    if np.ma.is_masked(values):
        raise DataError.of("{} is missing (masked) in row {row}.", what, row=np.argmax(values.mask))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError.of("the rows of {} differ in length.", what) from error
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        # NumPy would turn any NaN or number in a list of strings into a string.
        objects = np.asarray(values, object)
        array = array if all(isinstance(item, str) for item in objects.flat) else objects
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (n_rows,):
        raise DataError.of(
            "{} must hold one value for each of the {} rows; got shape {}.",
            what,
            n_rows,
            array.shape,
        )
    return array


def read_numbers(values: Any, n_rows: int, what: str) -> Floats:
    """One finite number for each row."""
    column = readers.from_array(_as_vector(values, n_rows, what), what)
    if column.kind is not ColumnKind.NUMBERS and column.present().any():
        held = (
            f"text such as {column.labels[column.data.max()]!r}" if column.labels else column.kind
        )
        raise DataError.of("{} must hold numbers, but holds {}.", what, held)
    numbers = np.ascontiguousarray(column.data, np.float64)
    if column.kind is not ColumnKind.NUMBERS or column.missing is not None:
        numbers = np.where(column.present(), numbers, np.nan)
    is_finite = (numbers <= _MAX_NUMBER) & (numbers >= -_MAX_NUMBER)
    refuse_rows(~is_finite, numbers, what, f"finite, and at most {_MAX_NUMBER} in size")
    return numbers


def read_weight(
    values: Any, n_rows: int, name: str = "sample_weight", comm: Communicator = LOCAL
) -> Floats | None:
    """Weights whose positive ones average 1, or None if all are equal."""
    if values is None:
        return None
    what = parameter_text(name)
    weight = read_numbers(np.full(n_rows, values) if np.isscalar(values) else values, n_rows, what)
    refuse_rows(weight < 0, weight, what, "zero or more")
    if not comm.allreduce_any(weight.any()):
        raise DataError.of("{} is zero in every row.", what)
    return normalised(weight, comm)


def normalised(weight: Floats, comm: Communicator = LOCAL) -> Floats | None:
    """Weights scaled so that the positive ones average 1, or None if all are equal."""
    weight = weight / comm.allreduce_max(weight.max(initial=0))
    total, n_active, n_lighter = comm.allreduce_sums(
        weight.sum(), np.count_nonzero(weight), (weight < 1).sum()
    )
    return weight / (total / n_active) if n_lighter else None


def target_columns(values: Any) -> list[Any]:
    """The columns of a target that has several, or else the target itself."""
    array = np.asanyarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim != 2 or not array.shape[1]:
        return [values]
    return array.T.tolist() if isinstance(values, list | tuple) else list(array.T)


def read_targets(values: Any, n_rows: int) -> Floats:
    """Finite numeric targets, shaped (targets, rows)."""
    columns = [read_numbers(column, n_rows, Y) for column in target_columns(values)]
    return columns[0][None] if len(columns) == 1 else np.stack(columns)


def read_group(values: Any, n_rows: int) -> Ints | None:
    """Each row's group, numbered in the order in which groups first appear."""
    if values is None:
        return None
    is_short = values in LIST and len(values) < n_rows
    if is_short and all(size in COUNT for size in values) and sum(map(int, values)) == n_rows:
        raise DataError.of(
            "{group} must hold one value for each of the {} rows, not the size of each group. "
            "Pass np.repeat(np.arange(len(sizes)), sizes).",
            n_rows,
        )
    codes = read_labels(values, n_rows, parameter_text("group"), "a label")[1]
    return np.argsort(np.argsort(np.unique(codes, return_index=True)[1]))[codes]


def read_times(values: Any, n_rows: int) -> Floats:
    """The lower and upper bound of each row's event time, from any accepted form of y."""
    if isinstance(values, Mapping):
        parts = dict(values)
    elif names := getattr(getattr(values, "dtype", None), "names", None):
        parts = {name: values[name] for name in names}
    elif frame := open_frame(values):
        parts = {name: values[label] for name, label in zip(frame.names, frame.labels, strict=True)}
    else:
        parts = dict(enumerate(target_columns(values)))
    if set(parts) == {"lower", "upper"}:
        lower = _read_time(parts["lower"], n_rows, message("the lower bound in {y}"))
        upper = _as_vector(parts["upper"], n_rows, message("the upper bound in {y}"))
        is_open = upper == np.inf
        upper = _read_time(
            np.where(is_open, lower, upper), n_rows, message("the upper bound in {y}")
        )
        refuse_rows(
            upper < lower, upper, message("the upper bound in {y}"), "at least the lower one"
        )
        return np.stack([lower, np.where(is_open, np.inf, upper)])
    if len(parts) not in (1, 2):
        raise DataError.of("{y} must hold a time and an event flag; got {} columns.", len(parts))
    first, *rest = parts
    if rest and (first == "event" or rest == ["time"] or np.asarray(parts[first]).dtype == bool):
        first, rest = rest[0], [first]
    time = _read_time(parts[first], n_rows, message("the time in {y}"))
    event = (
        read_numbers(parts[rest[0]], n_rows, message("the event in {y}"))
        if rest
        else np.ones(n_rows)
    )
    rule = "0 or 1 (for intervals, name the columns lower and upper)"
    refuse_rows((event != 0) & (event != 1), event, message("the event in {y}"), rule)
    return np.stack([time, np.where(event, time, np.inf)])


def _read_time(values: Any, n_rows: int, what: str) -> Floats:
    time = read_numbers(values, n_rows, what)
    refuse_rows(time < 0, time, what, "zero or more")
    return time


def read_start_margin(values: Any, n_rows: int, n_outputs: int) -> Floats:
    """Raw scores shaped (outputs, rows), from one for each row and output or a single number."""
    shape = np.shape(values)
    if shape not in [(), (n_rows, n_outputs)] and (n_outputs, shape) != (1, (n_rows,)):
        expected = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
        raise DataError.of(
            "{start_margin} must be a number or have shape {}; got {}.", expected, shape
        )
    shaped = (
        np.reshape(values, (n_rows, n_outputs)) if shape else np.full((n_rows, n_outputs), values)
    )
    return np.stack(
        [read_numbers(column, n_rows, parameter_text("start_margin")) for column in shaped.T]
    )


def _label_indices(distinct: Array, labels: Array) -> Array:
    if len(distinct) > _MAX_COMPARED_LABELS or labels.dtype.kind not in "biuf":
        return np.searchsorted(distinct, labels)
    positions = np.zeros(len(labels), np.uint8)
    for label in distinct[1:]:
        positions += labels >= label
    return positions.astype(np.intp)


def read_labels(
    values: Any, n_rows: int, what: str, rule: str = "a class label"
) -> tuple[Array, Array]:
    """The sorted distinct labels, and each row's index among them."""
    labels = _as_vector(values, n_rows, what)
    if labels.dtype.kind not in "OT":
        if labels.dtype.kind == "c":
            raise DataError.of("Complex data not supported: {} holds complex numbers.", what)
        unusable = ~np.isfinite(labels) if labels.dtype.kind in "fMm" else np.False_
        refuse_rows(np.asarray(unusable), labels, what, rule)
        if labels.dtype.kind in "biuf" and len(labels):
            ends = np.array([labels.min(), labels.max()])
            is_high = labels == ends[1]
            if np.count_nonzero(is_high) + np.count_nonzero(labels == ends[0]) == len(labels):
                return ends, is_high.astype(np.intp)  # two classes need no sorting
        # Sorting is several times faster than np.unique's hash table when labels are few.
        ordered = np.sort(labels)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]
        return distinct, _label_indices(distinct, labels)
    codes, items = readers.factorize(labels, what)
    refuse_rows(np.array([*map(readers.is_missing, items)])[codes], labels, what, rule)
    try:
        order = sorted(range(len(items)), key=items.__getitem__)
    except TypeError:
        order = sorted(range(len(items)), key=lambda index: repr(items[index]))
    return np.fromiter(items, object)[order], np.argsort(order)[codes]


def read_classes(
    values: Any, n_rows: int, weight: Floats | None, comm: Communicator = LOCAL
) -> tuple[Array, Floats]:
    """The classes that occur in rows of positive weight, and each row's class index."""
    classes, codes = read_labels(values, n_rows, Y)
    if not comm.is_local:
        local_classes = classes
        all_classes = comm.allgather_arrays(classes)
        classes = read_labels(all_classes, len(all_classes), Y)[0]
        n_rows = comm.allreduce_sum(n_rows)
        codes = match_classes(local_classes, len(local_classes), classes, Y).astype(np.intp)[codes]
    is_fractional = any(isinstance(c, float) and c % 1 for c in classes.tolist())
    if is_fractional and len(classes) > min(_MAX_FRACTIONAL_CLASSES, n_rows // 2):
        raise DataError.of(
            "Unknown label type: {y} is continuous, with {} distinct values. Use BoostRegressor "
            "for a numeric target, with {loss:'log'} for soft labels.",
            len(classes),
        )
    if len(classes) > 1 and not comm.allreduce_any(weight is not None):
        return classes, codes.astype(np.float64)
    is_present = comm.allreduce_sum(np.bincount(codes, weight, len(classes))) > 0
    if is_present.sum() < 2:
        only = classes[is_present].tolist()[0]
        raise DataError.of("{y} has only one class, {!r}; a classifier needs at least two.", only)
    return classes[is_present], np.maximum(np.cumsum(is_present) - 1.0, 0.0)[codes]


def match_classes(values: Any, n_rows: int, classes: Array, what: str) -> Floats:
    """Each row's index among classes that are already known."""
    labels, codes = read_labels(values, n_rows, what)
    position_of = {label: float(position) for position, label in enumerate(classes.tolist())}
    for label in labels.tolist():
        if label not in position_of:
            raise DataError.of("{} holds the class {!r}, which training did not have.", what, label)
    return np.array([position_of[label] for label in labels.tolist()]).take(codes)
