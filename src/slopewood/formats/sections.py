"""A model as the named sections of a model file's header. docs/model-file.md describes them.

To store something new, write a pair of functions and list them in `_SECTIONS`. `write_model` and
`read_model` handle a whole model, so a section can hold other models.
"""

import warnings
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array
from slopewood.errors import ModelFileError
from slopewood.formats import tree_layout
from slopewood.formats.files import MAX_HEADER_BYTES
from slopewood.model.ensemble import NODE, TERM, Ensemble
from slopewood.model.inspect import DATE_KINDS
from slopewood.model.model import (
    BaselineHazard,
    Calibration,
    Conditional,
    ConformalScores,
    Flow,
    Inference,
    IntervalScale,
    Link,
    Model,
    TableModel,
    require,
)
from slopewood.model.schema import (
    DATE_ORDERS,
    N_DECILES,
    SPAN,
    UNKNOWN_ORDER,
    ZEROS,
    Column,
    ColumnKind,
    DerivedFeature,
    Operation,
    Profile,
    Schema,
)
from slopewood.model.text import Substrings

_LABEL_TYPES = (str, int, float, bool)
VERSION_1_TREES: dict[str, Any] = {
    "baseline": "f8",
    "starts": "i8",
    "nodes": NODE,
    "categories": "i4",
    "terms": TERM,
    "rates": "f8",
    "round_starts": "i8",
}
_SCALE_ARRAYS = ("knots", "below", "above", "limits")
_NO_DEFAULT: Any = object()

Json = dict[str, Any]  # its values may also be arrays
ArrayReader = Callable[[int, int, DTypeLike], Array]  # from the first byte, and the length
_Choice = TypeVar("_Choice", bound=Enum)


def needs_upgrade(what: str, name: str) -> ModelFileError:
    """The error for something that only a later release can have written."""
    return ModelFileError(
        f"the model has the {what} {name!r:.60}, which this slopewood does not know, and which "
        "may affect its predictions. Upgrade slopewood."
    )


class Entries:
    """A JSON object in the header. Reading an entry checks its type, and marks it as understood."""

    def __init__(self, entries: Any, read_array: ArrayReader, path: str = "") -> None:
        require(type(entries) is dict, f"a bad entry {path!r}")
        self._unread: dict[str, Any] = dict(entries)
        self._read_array = read_array
        self._prefix = path and f"{path}."
        self._children: list[Entries] = []

    def __iter__(self) -> Iterator[str]:
        """The names of the entries that have not been read."""
        return iter([*self._unread])

    def value(self, name: str, kind: type, default: Any = _NO_DEFAULT) -> Any:
        """An entry of a JSON type. Without a default, it must be present."""
        if name not in self._unread and default is not _NO_DEFAULT:
            return default
        value = self._unread.pop(name, None)
        require(type(value) is kind, f"a bad entry {self._prefix + name!r}")
        return value

    def values(self, name: str, *kinds: type) -> tuple[Any, ...]:
        """A list whose items have one of some JSON types. An absent one is empty."""
        items = self.value(name, list, [])
        require(all(type(item) in kinds for item in items), f"a bad entry {self._prefix + name!r}")
        return tuple(items)

    def choice(self, name: str, kind: type[_Choice], default: Any = _NO_DEFAULT) -> _Choice:
        """One of an enumeration's values, which is stored by its name."""
        if name not in self._unread and default is not _NO_DEFAULT:
            return default
        stored = self.value(name, str)
        if stored not in kind.__members__:
            raise needs_upgrade(name, stored)
        return kind[stored]

    def array(self, name: str, dtype: DTypeLike) -> Array:
        """A flat array from the body. An absent one is empty."""
        start, length = self.value(name, list, [0, 0])
        return self._read_array(start, length, dtype)

    def _open(self, name: str, entries: Any) -> "Entries":
        self._children.append(Entries(entries, self._read_array, self._prefix + name))
        return self._children[-1]

    def child(self, name: str) -> "Entries":
        """An object inside this one. An absent one is empty."""
        return self._open(name, self.value(name, dict, {}))

    def children(self, name: str) -> list["Entries"]:
        """A list of objects. An absent one is empty."""
        return [self._open(name, entries) for entries in self.value(name, list, [])]

    def refuse_unread(self) -> None:
        """Refuse any entry that was not read, here or below, as it may change the predictions."""
        for name in self._unread:
            raise needs_upgrade("entry", self._prefix + name)
        for child in self._children:
            child.refuse_unread()


def _is_blank(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, Sized) and len(value) == 0)


def present(**entries: Any) -> Json:
    """The entries that are worth storing. The reader has a default for the others."""
    return {name: value for name, value in entries.items() if not _is_blank(value)}


def _unless(value: Any, default: Any) -> Any:
    return None if value == default else value


def _read_labels(entries: Entries, name: str, *kinds: type) -> tuple[Any, ...]:
    labels = entries.values(name, *kinds)
    require(len(set(labels)) == len(labels), "repeated labels")
    return labels


def _write_columns(model: Model) -> Json:
    schema = model.schema
    encoded = [
        present(
            column=index,
            kind=column.kind.name,
            origin=_unless(column.origin, 0),
            categories=column.categories,
            has_numeric_labels=not column.categories and not column.is_text,
            date_order=column.date_order,
        )
        for index, column in schema.encoded.items()
    ]
    return present(
        count=schema.n_columns,
        names=schema.names,
        encoded=encoded,
        unused=sorted(schema.unused_columns),
        offset=schema.offset,
        exposure=schema.exposure,
        needs_dense=schema.needs_dense,
        rounds_integers=schema.rounds_integers,
    )


def _read_columns(model: Model, entries: Entries) -> Model:
    n_columns = entries.value("count", int)
    require(0 < n_columns < 2**31, "a bad number of columns")
    names = _read_labels(entries, "names", str)
    require(len(names) in (0, n_columns), "bad names")
    encoded = {
        column.value("column", int): Column(
            column.choice("kind", ColumnKind),
            _read_labels(column, "categories", *_LABEL_TYPES),
            column.value("origin", int, 0),
            not column.value("has_numeric_labels", bool, False),
            column.value("date_order", str, ""),
        )
        for column in entries.children("encoded")
    }
    schema = Schema(
        n_columns,
        names or None,
        encoded,
        unused_columns=frozenset(entries.values("unused", int)),
        offset=entries.value("offset", int, None),
        exposure=entries.value("exposure", int, None),
        needs_dense=entries.value("needs_dense", bool, False),
        rounds_integers=entries.value("rounds_integers", bool, False),
    )
    listed = *encoded, *schema.unused_columns, *schema.offset_columns
    require([0 <= index < n_columns for index in listed], "a bad column")
    require([abs(column.origin) <= 2**64 for column in encoded.values()], "a bad column")
    for column in encoded.values():
        is_known = column.date_order in (*DATE_ORDERS, UNKNOWN_ORDER) and column.kind in DATE_KINDS
        require(is_known or not column.date_order, "a bad column")
    return replace(model, schema=schema)


def _write_derived(model: Model) -> Json:
    features = [
        present(
            operation=feature.operation.name,
            sources=feature.sources,
            keys=feature.keys,
            values=feature.values,
            default=_unless(feature.default, 0.0),
            statistic=_unless(feature.statistic, 0),
            min_divisor=_unless(feature.min_divisor, -np.inf),
            abs_divisor=feature.abs_divisor,
            masked=_unless(feature.masked, ZEROS),
            substrings=feature.substrings,
            deciles=feature.deciles,
            inner=feature.inner and feature.inner.name,
        )
        for feature in model.schema.derived
    ]
    return present(features=features)


def _read_feature(entries: Entries) -> DerivedFeature:
    low, high = entries.values("masked", float) or ZEROS
    statistic = entries.value("statistic", int, 0)
    require(0 <= statistic <= 2**31, "a bad derived column")
    return DerivedFeature(
        entries.choice("operation", Operation),
        entries.values("sources", int),
        entries.array("keys", "i8"),
        entries.array("values", "f8"),
        entries.value("default", float, 0.0),
        statistic,
        entries.value("min_divisor", float, -np.inf),
        entries.value("abs_divisor", bool, False),
        (low, high),
        Substrings(_read_labels(entries, "substrings", str)),
        entries.array("deciles", "f8"),
        entries.choice("inner", Operation, None),
    )


def _read_derived(model: Model, entries: Entries) -> Model:
    derived = tuple(map(_read_feature, entries.children("features")))
    return replace(model, schema=replace(model.schema, derived=derived))


def _write_ensemble(ensemble: Ensemble) -> Json:
    return present(**tree_layout.to_arrays(ensemble))


def _read_ensemble(entries: Entries) -> Ensemble:
    dtypes = VERSION_1_TREES if "nodes" in entries else tree_layout.ARRAYS
    arrays = {name: entries.array(name, dtype) for name, dtype in dtypes.items()}
    if dtypes is VERSION_1_TREES:
        return Ensemble(**arrays | {"starts": arrays["starts"].reshape(-1, 3)})
    return tree_layout.from_arrays(arrays)


def _write_trees(model: Model) -> Json:
    return _write_ensemble(model.ensemble)


def _read_trees(model: Model, entries: Entries) -> Model:
    return replace(model, ensemble=_read_ensemble(entries))


def _write_classes(classes: Array) -> Json:
    kind = classes.dtype.kind
    labels = (classes.astype(np.int64) if kind in "Mm" else classes).tolist()
    labels = [
        label.item() if isinstance(label, np.number | np.bool_) else label for label in labels
    ]
    if kind == "S":
        labels = [label.decode("latin-1") for label in labels]
    for label in labels:
        if type(label) not in (*_LABEL_TYPES, np.str_):
            raise ModelFileError(
                f"the class {label!r} cannot be saved: labels must be text, numbers, booleans or "
                "NumPy dates."
            )
    return {"dtype": "O" if kind == "T" else classes.dtype.str, "labels": labels}


def _read_classes(entries: Entries) -> Array:
    code = entries.value("dtype", str)
    require(code.lstrip("<>|")[0] in "biufUSOMm" and "," not in code, "bad labels")
    dtype = np.dtype(code)
    labels = _read_labels(entries, "labels", *_LABEL_TYPES)
    require(dtype.itemsize * len(labels) <= MAX_HEADER_BYTES, "bad labels")
    if dtype.kind == "S":
        labels = tuple(label.encode("latin-1") for label in labels)
    return np.array(labels, dtype)


def _write_outputs(model: Model) -> Json:
    return present(
        link=_unless(model.link.name, Link.IDENTITY.name),
        n_levels=_unless(model.n_levels, 1),
        classes=None if model.classes is None else _write_classes(model.classes),
        distribution=model.distribution,
        needs_start_margin=model.needs_start_margin,
    )


def _read_outputs(model: Model, entries: Entries) -> Model:
    return replace(
        model,
        link=entries.choice("link", Link, Link.IDENTITY),
        n_levels=entries.value("n_levels", int, 1),
        classes=_read_classes(entries.child("classes")) if "classes" in entries else None,
        distribution=entries.value("distribution", str, None),
        needs_start_margin=entries.value("needs_start_margin", bool, False),
    )


def _write_reading(model: Model) -> Json:
    if model.reading is None:
        return {"is_unknown": True}
    return present(options=dict(model.reading))


def _read_reading(model: Model, entries: Entries) -> Model:
    options = entries.value("options", dict, {})
    return replace(model, reading=None if entries.value("is_unknown", bool, False) else options)


def _write_flow(model: Model) -> Json:
    if (flow := model.flow) is None:
        return {}
    return present(
        velocity=_write_ensemble(flow.velocity),
        columns=flow.columns,
        residuals=flow.residuals,
        is_nonnegative=flow.floor == 0,
    )


def _read_flow(model: Model, entries: Entries) -> Model:
    flow = Flow(
        _read_ensemble(entries.child("velocity")),
        entries.array("columns", "i8"),
        entries.array("residuals", "f8"),
        0.0 if entries.value("is_nonnegative", bool, False) else -np.inf,
    )
    return replace(model, flow=flow)


def _write_table_model(model: Model) -> Json:
    if (table := model.table_model) is None:
        return {}
    parts = [
        present(**{k: write_model(v) if isinstance(v, Model) else v for k, v in vars(part).items()})
        for part in table.conditionals
    ]
    return {"conditionals": parts} | present(
        draws=table.draws, normal=table.normal, layout=dict(table.layout)
    )


def _read_conditional(entries: Entries) -> Conditional:
    classifier, regressor = (
        read_model(entries.child(name)) if name in entries else None
        for name in ("classifier", "regressor")
    )
    common, quantiles = entries.array("common", "f8"), entries.array("quantiles", "f8")
    column, step = entries.value("column", int), entries.value("step", float)
    return Conditional(column, common, classifier, regressor, quantiles, step)


def _read_table_model(model: Model, entries: Entries) -> Model:
    table = TableModel(
        tuple(map(_read_conditional, entries.children("conditionals"))),
        entries.value("draws", bool, False),
        entries.array("normal", "f8"),
        entries.value("layout", dict, {}),
    )
    return replace(model, table_model=table)


def _write_band(band: ConformalScores) -> Json:
    scale = {name: getattr(band.width, name) for name in _SCALE_ARRAYS}
    trees = _write_ensemble(band.width.trees)
    return {"scores": band.scores, "mass": band.mass, **scale, "trees": trees} | present(
        adapted=band.adapted
    )


def _read_bands(entries: Entries) -> tuple[ConformalScores, ...]:
    bands = []
    for band in entries.children("bands"):
        arrays = {name: band.array(name, "f8") for name in _SCALE_ARRAYS}
        scale = IntervalScale(trees=_read_ensemble(band.child("trees")), **arrays)
        scores, mass, adapted = (band.array(name, "f8") for name in ("scores", "mass", "adapted"))
        bands.append(ConformalScores(scores, mass, scale, adapted))
    return tuple(bands)


def _write_calibration(model: Model) -> Json:
    if (calibration := model.calibration) is None:
        return {}
    return present(
        bands=[*map(_write_band, calibration.bands)],
        is_monotone=calibration.is_monotone,
        time_column=calibration.time_column,
        new_categories=[
            {"column": column, "bands": [*map(_write_band, bands)]}
            for column, bands in calibration.new_categories.items()
        ],
    )


def _read_calibration(model: Model, entries: Entries) -> Model:
    by_column = entries.children("new_categories")
    calibration = Calibration(
        model.ensemble,
        _read_bands(entries),
        entries.value("is_monotone", bool, False),
        {column.value("column", int): _read_bands(column) for column in by_column},
        entries.value("time_column", int, None),
    )
    return replace(model, calibration=calibration)


def _write_baseline_hazard(model: Model) -> Json:
    hazard = model.baseline_hazard
    return {"times": hazard.times, "log_hazard": hazard.log_hazard} if hazard else {}


def _read_baseline_hazard(model: Model, entries: Entries) -> Model:
    times, log_hazard = entries.array("times", "f8"), entries.array("log_hazard", "f8")
    return replace(model, baseline_hazard=BaselineHazard(model.ensemble, times, log_hazard))


def _write_inference(model: Model) -> Json:
    if (inference := model.inference) is None:
        return {}
    return {"degrees_of_freedom": inference.degrees_of_freedom} | present(
        log_errors=inference.log_errors and _write_ensemble(inference.log_errors),
        leaf_errors=inference.leaf_errors,
        leaf_exposure=inference.leaf_exposure,
    )


def _read_inference(model: Model, entries: Entries) -> Model:
    inference = Inference(
        model.ensemble,
        _read_ensemble(entries.child("log_errors")) if "log_errors" in entries else None,
        entries.array("leaf_errors", "f8"),
        entries.array("leaf_exposure", "f8"),
        entries.value("degrees_of_freedom", int),
    )
    return replace(model, inference=inference)


def _write_profile(model: Model) -> Json:
    profile = model.schema.profile
    return present(spans=profile.spans, deciles=profile.deciles) if profile else {}


def _read_profile(model: Model, entries: Entries) -> Model:
    deciles = entries.array("deciles", "f8").reshape(-1, N_DECILES)
    spans = entries.array("spans", SPAN)
    profile = Profile(spans, deciles) if len(spans) else None
    return replace(model, schema=replace(model.schema, profile=profile))


def _write_roles(model: Model) -> Json:
    return dict(model.roles)


def _read_roles(model: Model, entries: Entries) -> Model:
    return replace(model, roles={role: entries.values(role, str) for role in entries})


class _Section(NamedTuple):
    write: Callable[[Model], Json]  # it gives no entries if the model lacks the feature
    read: Callable[[Model, Entries], Model]  # it adds to what the earlier sections gave
    # A release that does not know a "required" section refuses the file. It skips an "optional"
    # one, so `predict` must not depend on that.
    group: str


_SECTIONS = {
    "columns": _Section(_write_columns, _read_columns, "required"),
    "derived": _Section(_write_derived, _read_derived, "required"),
    "trees": _Section(_write_trees, _read_trees, "required"),
    "outputs": _Section(_write_outputs, _read_outputs, "required"),
    "reading": _Section(_write_reading, _read_reading, "required"),
    "flow": _Section(_write_flow, _read_flow, "required"),
    "table_model": _Section(_write_table_model, _read_table_model, "required"),
    "calibration": _Section(_write_calibration, _read_calibration, "optional"),
    "baseline_hazard": _Section(_write_baseline_hazard, _read_baseline_hazard, "optional"),
    "inference": _Section(_write_inference, _read_inference, "optional"),
    "profile": _Section(_write_profile, _read_profile, "optional"),
    "roles": _Section(_write_roles, _read_roles, "optional"),
}


def write_model(model: Model) -> Json:
    """A model's sections, by group."""
    groups: dict[str, Json] = {"required": {}, "optional": {}}
    for name, section in _SECTIONS.items():
        if entries := section.write(model):
            groups[section.group][name] = entries
    return present(**groups)


def read_model(entries: Entries) -> Model:
    """A model from its sections. It is not safe to use until `check_model` has passed it."""
    groups = {name: entries.child(name) for name in ("required", "optional")}
    for name in groups["required"]:
        if name not in _SECTIONS:
            raise needs_upgrade("section", name)
    require({"columns", "trees"} <= {*groups["required"]}, "it has no columns or no trees")
    for name in groups["optional"]:
        if name not in _SECTIONS:
            groups["optional"].value(name, dict)
            warnings.warn(
                f"the model file has the optional section {name!r:.60}, which this slopewood does "
                "not know. Predictions do not depend on it, but saving the model will drop it.",
                UserWarning,
                stacklevel=4,
            )
    model = Model(Schema(0), Ensemble.of(np.zeros(0)))
    for name, section in _SECTIONS.items():
        if name in groups[section.group]:
            model = section.read(model, groups[section.group].child(name))
    return model
