"""Reading and checking what comes with each row: targets, labels, weights and start margins."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood.data import readers
from slopewood.data.readers import open_frame, refuse_rows
from slopewood.errors import DataError
from slopewood.model.schema import ColumnKind

LARGEST_NUMBER = 1e290  # sums over all rows must stay finite
_MAX_COMPARED_LABELS = 16  # a search among so few mispredicts, and takes longer
_MAX_FRACTIONAL_CLASSES = 32


def _vector(given: Any, n_rows: int, what: str) -> Array:
    if given is None:
        raise DataError(f"fit requires {what} to be passed, but the target {what} is None.")
    if sparse.issparse(given):
        raise DataError(f"{what} must be dense; got a sparse matrix.")
    if np.ma.is_masked(given):
        raise DataError(f"{what} is missing (masked) in row {np.argmax(given.mask)}.")
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise DataError(f"the rows of {what} differ in length.") from error
    if isinstance(given, list | tuple) and array.dtype.kind == "U":
        # NumPy would turn NaN or numbers among the text into text.
        objects = np.asarray(given, object)
        array = array if all(isinstance(item, str) for item in objects.flat) else objects
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (n_rows,):
        raise DataError(
            f"{what} must hold one value for each of the {n_rows} rows; got shape {array.shape}."
        )
    return array


def read_numbers(given: Any, n_rows: int, what: str) -> Floats:
    """One finite number for each row."""
    found = readers.from_array(_vector(given, n_rows, what), what)
    if found.kind is not ColumnKind.NUMBERS and found.present().any():
        held = f"text such as {found.labels[found.data.max()]!r}" if found.labels else found.kind
        raise DataError(f"{what} must hold numbers, but holds {held}.")
    numbers = np.ascontiguousarray(found.data, np.float64)
    if found.kind is not ColumnKind.NUMBERS or found.missing is not None:
        numbers = np.where(found.present(), numbers, np.nan)
    is_finite = (numbers <= LARGEST_NUMBER) & (numbers >= -LARGEST_NUMBER)
    refuse_rows(~is_finite, numbers, what, f"finite, and at most {LARGEST_NUMBER} in size")
    return numbers


def read_weight(
    given: Any, n_rows: int, what: str = "sample_weight", comm: Communicator = LOCAL
) -> Floats | None:
    """Weights whose positive ones average 1, or None if all are equal."""
    if given is None:
        return None
    weight = read_numbers(np.full(n_rows, given) if np.isscalar(given) else given, n_rows, what)
    refuse_rows(weight < 0, weight, what, "zero or more")
    if not comm.allreduce_any(weight.any()):
        raise DataError(f"{what} is zero in every row.")
    return normalised(weight, comm)


def normalised(weight: Floats, comm: Communicator = LOCAL) -> Floats | None:
    """Weights scaled so that the positive ones average 1, or None if all are equal."""
    weight = weight / comm.allreduce_max(weight.max(initial=0))
    total, n_counted, n_lighter = comm.allreduce_sums(
        weight.sum(), np.count_nonzero(weight), (weight < 1).sum()
    )
    return weight / (total / n_counted) if n_lighter else None


def target_columns(given: Any) -> list[Any]:
    """The columns of a target that has several, or else the target itself."""
    array = np.asanyarray(given, object if isinstance(given, list | tuple) else None)
    if array.ndim != 2 or not array.shape[1]:
        return [given]
    return array.T.tolist() if isinstance(given, list | tuple) else list(array.T)


def read_targets(given: Any, n_rows: int) -> Floats:
    """Finite numbers, as (targets, rows)."""
    columns = [read_numbers(column, n_rows, "y") for column in target_columns(given)]
    return columns[0][None] if len(columns) == 1 else np.stack(columns)


def read_group(given: Any, n_rows: int) -> Ints | None:
    """Each row's group, numbered in the order in which groups first appear."""
    if given is None:
        return None
    codes = read_labels(given, n_rows, "group", "a label")[1]
    return np.argsort(np.argsort(np.unique(codes, return_index=True)[1]))[codes]


def read_times(given: Any, n_rows: int) -> Floats:
    """The earliest and the latest that each row's event may be, from any accepted form of y."""
    if isinstance(given, Mapping):
        parts = dict(given)
    elif names := getattr(getattr(given, "dtype", None), "names", None):
        parts = {name: given[name] for name in names}
    elif frame := open_frame(given):
        parts = {name: given[label] for name, label in zip(frame.names, frame.labels, strict=True)}
    else:
        parts = dict(enumerate(target_columns(given)))
    if set(parts) == {"lower", "upper"}:
        lower = _read_time(parts["lower"], n_rows, "y's lower")
        upper = _vector(parts["upper"], n_rows, "y's upper")
        is_open = upper == np.inf
        upper = _read_time(np.where(is_open, lower, upper), n_rows, "y's upper")
        refuse_rows(upper < lower, upper, "y's upper", "at least its lower")
        return np.stack([lower, np.where(is_open, np.inf, upper)])
    if len(parts) not in (1, 2):
        raise DataError(f"y must hold a time and an event flag; got {len(parts)} columns.")
    first, *rest = parts
    if rest and (first == "event" or rest == ["time"] or np.asarray(parts[first]).dtype == bool):
        first, rest = rest[0], [first]
    time = _read_time(parts[first], n_rows, "y's time")
    event = read_numbers(parts[rest[0]], n_rows, "y's event") if rest else np.ones(n_rows)
    rule = "0 or 1 (for intervals, name the columns lower and upper)"
    refuse_rows((event != 0) & (event != 1), event, "y's event", rule)
    return np.stack([time, np.where(event, time, np.inf)])


def _read_time(given: Any, n_rows: int, what: str) -> Floats:
    time = read_numbers(given, n_rows, what)
    refuse_rows(time < 0, time, what, "zero or more")
    return time


def read_start_margin(given: Any, n_rows: int, n_outputs: int) -> Floats:
    """Margins (outputs, rows), from one for each row and output or from a single number."""
    shape = np.shape(given)
    if shape not in [(), (n_rows, n_outputs)] and (n_outputs, shape) != (1, (n_rows,)):
        expected = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
        raise DataError(f"start_margin must be a number or have shape {expected}; got {shape}.")
    shaped = (
        np.reshape(given, (n_rows, n_outputs)) if shape else np.full((n_rows, n_outputs), given)
    )
    return np.stack([read_numbers(column, n_rows, "start_margin") for column in shaped.T])


def _positions(distinct: Array, labels: Array) -> Array:
    if len(distinct) > _MAX_COMPARED_LABELS or labels.dtype.kind not in "biuf":
        return np.searchsorted(distinct, labels)
    positions = np.zeros(len(labels), np.uint8)
    for label in distinct[1:]:
        positions += labels >= label
    return positions.astype(np.intp)


def read_labels(
    given: Any, n_rows: int, what: str, rule: str = "a class label"
) -> tuple[Array, Array]:
    """The distinct labels in order, and each row's position among them."""
    labels = _vector(given, n_rows, what)
    if labels.dtype.kind not in "OT":
        if labels.dtype.kind == "c":
            raise DataError(f"Complex data not supported: {what} holds complex numbers.")
        unusable = ~np.isfinite(labels) if labels.dtype.kind in "fMm" else np.False_
        refuse_rows(np.asarray(unusable), labels, what, rule)
        # Sorting is several times faster than np.unique's hash table when labels are few.
        ordered = np.sort(labels)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]
        return distinct, _positions(distinct, labels)
    codes, items = readers.factorize(labels, what)
    refuse_rows(np.array([*map(readers.is_missing, items)])[codes], labels, what, rule)
    try:
        order = sorted(range(len(items)), key=items.__getitem__)
    except TypeError:
        order = sorted(range(len(items)), key=lambda index: repr(items[index]))
    return np.fromiter(items, object)[order], np.argsort(order)[codes]


def read_classes(
    given: Any, n_rows: int, weight: Floats | None, comm: Communicator = LOCAL
) -> tuple[Array, Floats]:
    """The classes of the rows of positive weight, and each row's class as a number."""
    classes, codes = read_labels(given, n_rows, "y")
    if not comm.is_local:
        own = classes
        listed = comm.allgather_arrays(classes)
        classes = read_labels(listed, len(listed), "y")[0]
        n_rows = comm.allreduce_sum(n_rows)
        codes = match_classes(own, len(own), classes, "y").astype(np.intp)[codes]
    is_fractional = any(isinstance(c, float) and c % 1 for c in classes.tolist())
    if is_fractional and len(classes) > min(_MAX_FRACTIONAL_CLASSES, n_rows // 2):
        raise DataError(
            f"Unknown label type: y is continuous, with {len(classes)} distinct values. "
            "Use BoostRegressor for a numeric target, with loss='log' for soft labels."
        )
    counted = comm.allreduce_sum(np.bincount(codes, weight, len(classes))) > 0
    if counted.sum() < 2:
        only = classes[counted].tolist()[0]
        raise DataError(f"y has only one class, {only!r}; a classifier needs at least two.")
    return classes[counted], np.maximum(np.cumsum(counted) - 1.0, 0.0)[codes]


def match_classes(given: Any, n_rows: int, classes: Array, what: str) -> Floats:
    """Each row's position among classes that are already known."""
    labels, codes = read_labels(given, n_rows, what)
    position_of = {label: float(position) for position, label in enumerate(classes.tolist())}
    for label in labels.tolist():
        if label not in position_of:
            raise DataError(f"{what} holds the class {label!r}, which training did not have.")
    return np.array([position_of[label] for label in labels.tolist()]).take(codes)
