"""slopewood's own model file. docs/model-file.md describes the format."""

import json
import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.errors import ModelFileError
from slopewood.model.ensemble import NODE, TERM, Ensemble
from slopewood.model.model import (
    Calibration,
    ConformalScores,
    IntervalScale,
    Link,
    Model,
    check_model,
    require,
)
from slopewood.model.schema import (
    N_DECILES,
    SPAN,
    ZEROS,
    Column,
    ColumnKind,
    DerivedFeature,
    Operation,
    Profile,
    Schema,
)

MAGIC = b"\x89SLOPE\r\n"
VERSION = 2
MAX_BYTES = 2**32
MAX_HEADER_BYTES = 2**28
_PREFIX = struct.Struct("<8sIIQQ")  # magic, version, CRC-32 of the rest, header size, body size
_LABEL_TYPES = (str, int, float, bool)
_PARTS = {
    "baseline": np.dtype("f8"),
    "starts": np.dtype("i8"),
    "nodes": NODE,
    "categories": np.dtype("i4"),
    "terms": TERM,
    "rates": np.dtype("f8"),
    "round_starts": np.dtype("i8"),
}
_LOOKUP_PARTS = {"keys": np.dtype("i8"), "values": np.dtype("f8")}
_PROFILE_PARTS = {"spans": SPAN, "deciles": np.dtype("f8")}
_BAND_PARTS = dict.fromkeys(["scores", "mass"], np.dtype("f8"))
_WIDTH_PARTS = dict.fromkeys(["knots", "below", "above", "limits"], np.dtype("f8"))


def _fields(array: Array) -> list[Array]:
    return [array[name] for name in array.dtype.names] if array.dtype.names else [array]


def _stored_type(field: Array) -> np.dtype:
    return np.dtype("u1") if field.dtype == bool else field.dtype.newbyteorder("<")


def _describe_classes(classes: Array) -> dict[str, Any]:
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


def _band_arrays(band: ConformalScores) -> dict[str, Array]:
    owners = (band, _BAND_PARTS), (band.width, _WIDTH_PARTS), (band.width.trees, _PARTS)
    return {name: getattr(owner, name) for owner, parts in owners for name in parts}


def _sizes(arrays: dict[str, Array]) -> dict[str, int]:
    return {name: array.size for name, array in arrays.items()}


def _model_arrays(model: Model) -> dict[str, Array]:
    arrays = {name: getattr(model.ensemble, name) for name in _PARTS}
    for name, dtype in _LOOKUP_PARTS.items():
        tables = (getattr(derived, name) for derived in model.schema.derived)
        arrays[name] = np.concatenate([np.empty(0, dtype), *tables])
    profile = model.schema.profile or Profile(np.empty(0, SPAN), np.empty(0))
    return arrays | {name: getattr(profile, name) for name in _PROFILE_PARTS}


def _describe_schema(schema: Schema) -> dict[str, Any]:
    return {
        "n_columns": schema.n_columns,
        "names": schema.names,
        "encoded": [
            [j, c.kind.name, c.origin, c.categories, c.is_text] for j, c in schema.encoded.items()
        ],
        "derived": [
            [
                d.operation.name,
                d.sources,
                len(d.keys),
                d.default,
                d.statistic,
                max(d.min_divisor, 0.0),
                d.abs_divisor,
                *d.masked,
            ]
            for d in schema.derived
        ],
        "unsplit": sorted(schema.unused_columns),
        "offset": schema.offset,
        "exposure": schema.exposure,
        "needs_dense": schema.needs_dense,
        "rounds_integers": schema.rounds_integers,
    }


def to_bytes(model: Model, estimator: dict[str, Any]) -> bytes:
    """A model and its estimator's description, as a file's contents."""
    arrays = _model_arrays(model)
    calibration = model.calibration or Calibration(model.ensemble, ())
    band_sets = calibration.bands, *calibration.new_categories.values()
    bands = [_band_arrays(band) for band_set in band_sets for band in band_set]
    description = {
        "estimator": estimator,
        **_describe_schema(model.schema),
        "link": model.link.name,
        "n_levels": model.n_levels,
        "classes": None if model.classes is None else _describe_classes(model.classes),
        "needs_start_margin": model.needs_start_margin,
        "distribution": model.distribution,
        "roles": dict(model.roles),
        "reading": None if model.reading is None else dict(model.reading),
        "sizes": _sizes(arrays),
        "bands": [*map(_sizes, bands)],
        "monotone_bands": calibration.is_monotone,
        "new_category_bands": [*calibration.new_categories],
    }
    header = json.dumps(description, separators=(",", ":")).encode()
    fields = (field for own in (arrays, *bands) for part in own.values() for field in _fields(part))
    body = b"".join(field.astype(_stored_type(field)).tobytes() for field in fields)
    _check_sizes(len(header), len(body))
    checksum = zlib.crc32(body, zlib.crc32(header))
    return _PREFIX.pack(MAGIC, VERSION, checksum, len(header), len(body)) + header + body


def _check_sizes(header_size: int, body_size: int) -> None:
    if header_size > MAX_HEADER_BYTES or body_size > MAX_BYTES:
        raise ModelFileError(
            f"the model is over the limit of {MAX_BYTES >> 30} GiB of trees and "
            f"{MAX_HEADER_BYTES >> 20} MiB of names."
        )


def parse(file: BinaryIO) -> tuple[Model, dict[str, Any]]:
    """A checked model, and its estimator's description."""
    prefix = file.read(_PREFIX.size)
    if not prefix or not MAGIC.startswith(prefix[: len(MAGIC)]):
        raise ModelFileError("this is not a slopewood model file.")
    if len(prefix) < _PREFIX.size:
        raise ModelFileError("the file is truncated.")
    _, version, checksum, header_size, body_size = _PREFIX.unpack(prefix)
    if version > VERSION:
        raise ModelFileError(
            f"the file has format version {version}, which is newer than this slopewood "
            f"reads ({VERSION}). Upgrade slopewood."
        )
    require(version > 0, "an unknown format version")
    surplus = file.seek(0, os.SEEK_END) - _PREFIX.size - header_size - body_size
    if surplus:
        raise ModelFileError(f"the file is {'truncated' if surplus < 0 else 'too long'}.")
    _check_sizes(header_size, body_size)
    file.seek(_PREFIX.size)
    header = file.read(header_size)
    body = file.read(body_size)
    require(zlib.crc32(body, zlib.crc32(header)) == checksum, "the checksum does not match")
    try:
        description = json.loads(header)
        if version == 1:
            _migrate_version_1(description)
        model = _parse(description, body)
        estimator = dict(description["estimator"])
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        raise ModelFileError(f"the model is corrupt: its header is malformed ({e!r:.80}).") from e
    check_model(model)
    return model, estimator


def _migrate_version_1(description: dict[str, Any]) -> None:
    """Add what version 2 has, with the values that leave a model's behaviour as it was."""
    params = description["estimator"]["params"]
    if params.get("validation_fraction") == 0.2:  # which was the default
        params["validation_fraction"] = "auto"
    if params.get("loss") == "cox":  # its aft_scale was the default of that time, not a setting
        params.pop("aft_scale", None)
    description["reading"] = None
    description["new_category_bands"] = []
    description["rounds_integers"] = False
    description["encoded"] = [[*entry, True] for entry in description["encoded"]]
    description["derived"] = [
        ["MASKED" if operation == "NONZERO" else operation, *rest, 0.0, False, *ZEROS]
        for operation, *rest in description["derived"]
    ]


def _is_count(value: Any, limit: int) -> bool:
    return type(value) is int and 0 <= value <= limit


def _read_arrays(
    parts: dict[str, np.dtype], sizes: dict[str, int], body: bytes, offset: int
) -> tuple[dict[str, Array], int]:
    """Some arrays that include an ensemble's, and where they end."""
    arrays = {}
    for name, dtype in parts.items():
        size = sizes[name]
        require(_is_count(size, 2 * len(body) // dtype.itemsize), "bad sizes")
        arrays[name] = np.zeros(size, dtype)
        for field in _fields(arrays[name]):
            field[:] = np.frombuffer(body, _stored_type(field), size, offset)
            offset += field.size * field.itemsize
    arrays["starts"] = arrays["starts"].reshape(-1, 3)
    return arrays, offset


def _parse_bands(listed: Any, body: bytes, offset: int) -> tuple[ConformalScores, ...]:
    bands = []
    for sizes in listed:
        arrays, offset = _read_arrays(_BAND_PARTS | _WIDTH_PARTS | _PARTS, sizes, body, offset)
        scores = [arrays.pop(name) for name in _BAND_PARTS]
        curves = {name: arrays.pop(name) for name in _WIDTH_PARTS}
        bands.append(
            ConformalScores(scores[0], scores[1], IntervalScale(trees=Ensemble(**arrays), **curves))
        )
    require(offset == len(body), "bad sizes")
    return tuple(bands)


def _calibration(
    ensemble: Ensemble, bands: tuple[ConformalScores, ...], description: dict[str, Any]
) -> Calibration:
    """The usual bands come first, and then as many for each column's new categories."""
    columns = description["new_category_bands"]
    size, rest = divmod(len(bands), len(columns) + 1)
    require(not rest and all(_is_count(column, 2**31) for column in columns), "a bad calibration")
    usual, *others = (bands[start : start + size] for start in range(0, len(bands), size))
    return Calibration(
        ensemble, usual, description["monotone_bands"], dict(zip(columns, others, strict=True))
    )


def _parse_roles(roles: Any) -> dict[str, tuple[str, ...]]:
    for names in roles.values():
        require(type(names) is list and all(type(name) is str for name in names), "bad roles")
    return {role: tuple(names) for role, names in roles.items()}


def _parse(description: dict[str, Any], body: bytes) -> Model:
    parts = _PARTS | _LOOKUP_PARTS | _PROFILE_PARTS
    arrays, offset = _read_arrays(parts, description["sizes"], body, 0)
    bands = _parse_bands(description["bands"], body, offset)
    for flag in "needs_start_margin", "needs_dense", "rounds_integers", "monotone_bands":
        require(type(description[flag]) is bool, "a bad flag")
    require(_is_count(description["n_levels"], 2**31), "bad levels")
    require(isinstance(description["distribution"], str | None), "a bad distribution")
    require(isinstance(description["reading"], dict | None), "bad reading options")
    ensemble = Ensemble(**{name: arrays[name] for name in _PARTS})
    classes = description["classes"]
    return Model(
        _parse_schema(description, arrays),
        ensemble,
        None if classes is None else _parse_classes(classes["dtype"], classes["labels"]),
        description["needs_start_margin"],
        Link[description["link"]],
        description["n_levels"],
        description["distribution"],
        _calibration(ensemble, bands, description) if bands else None,
        _parse_roles(description["roles"]),
        description["reading"],
    )


def _parse_labels(labels: Any) -> tuple[Any, ...]:
    require(type(labels) is list and all(type(x) in _LABEL_TYPES for x in labels), "bad labels")
    require(len(set(labels)) == len(labels), "repeated labels")
    return tuple(labels)


def _parse_derived(listed: Any, keys: Array, values: Array) -> tuple[DerivedFeature, ...]:
    derived = []
    start = 0
    for operation, sources, size, default, statistic, floor, is_absolute, low, high in listed:
        counts = [_is_count(number, 2**31) for number in (*sources, size, statistic)]
        floats = [type(number) is float for number in (default, floor, low, high)]
        require([*counts, *floats, type(is_absolute) is bool], "a bad derived column")
        table = keys[start : start + size], values[start : start + size]
        constants: Any = default, statistic, floor or -np.inf, is_absolute, (low, high)
        derived.append(DerivedFeature(Operation[operation], tuple(sources), *table, *constants))
        start += size
    require(start == len(keys), "a bad derived column")
    return tuple(derived)


def _parse_schema(description: dict[str, Any], arrays: dict[str, Array]) -> Schema:
    n_columns = description["n_columns"]
    require(_is_count(n_columns, 2**31 - 1) and n_columns > 0, "a bad number of columns")
    if (names := description["names"]) is not None:
        names = _parse_labels(names)
        require(len(names) == n_columns and all(type(n) is str for n in names), "bad names")
    encoded = {}
    for index, kind, origin, categories, is_text in description["encoded"]:
        require(_is_count(index, n_columns - 1) and _is_count(abs(origin), 2**64), "a bad column")
        encoded[index] = Column(ColumnKind[kind], _parse_labels(categories), origin, bool(is_text))
    unused_columns = frozenset(description["unsplit"])
    roles = {role: description[role] for role in ("offset", "exposure")}
    listed = [*unused_columns, *(index for index in roles.values() if index is not None)]
    require(all(_is_count(index, n_columns - 1) for index in listed), "a bad column")
    profile = Profile(arrays["spans"], arrays["deciles"].reshape(-1, N_DECILES))
    return Schema(
        n_columns,
        names,
        encoded,
        _parse_derived(description["derived"], arrays["keys"], arrays["values"]),
        unused_columns,
        **roles,
        profile=profile if len(profile.spans) else None,
        needs_dense=description["needs_dense"],
        rounds_integers=description["rounds_integers"],
    )


def _parse_classes(code: str, labels: Any) -> Array:
    is_plain = type(code) is str and code.lstrip("<>|")[0] in "biufUSOMm" and "," not in code
    require(is_plain, "bad labels")
    dtype = np.dtype(code)
    labels = _parse_labels(labels)
    require(dtype.itemsize * len(labels) <= MAX_HEADER_BYTES, "bad labels")
    if dtype.kind == "S":
        labels = tuple(label.encode("latin-1") for label in labels)
    return np.array(labels, dtype)
