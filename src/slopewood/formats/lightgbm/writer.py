"""Writing a model for LightGBM."""

import json
import re
import warnings
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood.data.table import Table
from slopewood.formats.inputs import Outputs, cannot_hold
from slopewood.formats.lightgbm.reader import (
    CATEGORICAL,
    DEFAULT_LEFT,
    NAN_IS_MISSING,
    ZERO_IS_MISSING,
)
from slopewood.formats.tree_export import (
    PlainTree,
    peer_input,
    peer_labels,
    plain_trees,
    refusal,
    refuse_extras,
)
from slopewood.model.model import Link, Model
from slopewood.model.schema import MIN_NONZERO, Schema
from slopewood.predict.reference import linear_intercepts

_PEER = "LightGBM's format"


def _lines(fields: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return " ".join(map(str, value.tolist())) if isinstance(value, np.ndarray) else str(value)

    return "".join(f"{name}={text(value)}\n" for name, value in fields.items())


def _refuse_slopes(model: Model) -> None:
    schema = model.schema
    terms = model.ensemble.terms
    if np.isfinite([terms["low"], terms["high"]]).any():
        raise cannot_hold(_PEER, "slopes that are clamped to a range (see linear_guard)")
    if len(terms) and model.ensemble.is_line.any():
        raise cannot_hold(_PEER, "a line that fills in missing values")
    for index in terms["column"][terms["column"] >= schema.n_columns][:1]:
        raise cannot_hold(_PEER, f"the derived feature {schema.name(index)}")


def _thresholds(model: Model, splits: Records, is_numeric: Any) -> Floats:
    """The largest value that goes left. LightGBM takes tiny ones for 0."""
    sizes = np.abs(splits["threshold"])
    for index in splits["column"][is_numeric & (sizes > 0) & (sizes < MIN_NONZERO)][:1]:
        name = model.schema.name(index)
        raise cannot_hold(_PEER, "whose values it would take for 0", name)
    return np.nextafter(np.where(sizes == 0, -MIN_NONZERO, splits["threshold"]), -np.inf)


def _slopes(tree: PlainTree, leaves: Records) -> dict[str, Any]:
    terms = tree.terms
    owners = np.arange(len(leaves)).repeat(leaves["size"])
    shifts = np.bincount(owners, terms["slope"] * terms["centre"], len(leaves))
    return {
        "leaf_const": linear_intercepts(leaves) - shifts,
        "num_features": leaves["size"],
        "leaf_features": terms["column"],
        "leaf_coeff": terms["slope"],
    }


def _category_words(goes_left: Array) -> Array:
    """A set of codes, as the bits of 32-bit words."""
    bits = np.append(goes_left, np.zeros(32 - len(goes_left) % 32, bool))
    return np.packbits(bits, bitorder="little").view("<u4")


def _follows_unseen(schema: Schema, index: int) -> bool:
    """Whether a column had unlisted categories in training, but no missing values.

    LightGBM has one branch for both, so it should be the correct one for the case that occurs.
    """
    if schema.profile is None or (position := schema.profile.find(index)) is None:
        return False
    span = schema.profile.spans[position]
    return bool(span["rare"] > 0 and span["missing"] == 0)


def _splits(
    model: Model, tree: PlainTree, ambiguous: set[int]
) -> tuple[dict[str, Any], list[Array]]:
    """The fields of a tree's splits, and their sets of categories."""
    is_split = tree.nodes["left"] > 0
    splits = tree.nodes[is_split]
    ids = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
    children = ids[[splits["left"], splits["left"] + 1]]
    of_categories = ids[[*tree.category_splits]]
    # No LightGBM threshold sends minus infinity right, but one keeps every number on the left.
    is_turned = splits["threshold"] == -np.inf
    is_turned[of_categories] = False
    children[:, is_turned] = children[::-1, is_turned]
    kinds = np.where(tree.misses_zero[is_split], ZERO_IS_MISSING, NAN_IS_MISSING)
    kinds += DEFAULT_LEFT * (splits["missing_left"] != is_turned)
    kinds[of_categories] = CATEGORICAL + NAN_IS_MISSING
    thresholds = _thresholds(model, splits, kinds & CATEGORICAL == 0)
    thresholds[is_turned] = np.inf
    words: list[Array] = []
    for split, (goes_right, is_unseen_right) in zip(
        of_categories, tree.category_splits.values(), strict=True
    ):
        # The listed categories go left, and missing ones always right.
        is_missing_right = not splits["missing_left"][split]
        if is_unseen_right != is_missing_right:
            ambiguous.add(column := splits["column"][split])
            is_missing_right ^= _follows_unseen(model.schema, column)
        thresholds[split] = len(words)
        words.append(_category_words(goes_right != is_missing_right))
        if not is_missing_right:
            children[:, split] = children[::-1, split]
    fields = {
        "split_feature": splits["column"],
        "split_gain": splits["gain"],
        "threshold": thresholds,
        "decision_type": kinds,
        "left_child": children[0],
        "right_child": children[1],
    }
    return fields, words


def _tree(model: Model, tree: PlainTree, ambiguous: set[int]) -> str:
    """A tree's block. Add to `ambiguous` each column whose unseen and missing values differ."""
    is_split = tree.nodes["left"] > 0
    splits, leaves = tree.nodes[is_split], tree.nodes[~is_split]
    of_splits, words = _splits(model, tree, ambiguous)
    fields = {"num_leaves": len(leaves), "num_cat": len(words), **of_splits}
    for name, part in ("leaf", leaves), ("internal", splits):
        counts = np.where(part["n_rows"] > 0, part["n_rows"], np.ceil(part["hess_sum"]))
        fields[f"{name}_value"] = part["value"]
        fields[f"{name}_weight"] = part["hess_sum"]
        fields[f"{name}_count"] = counts.clip(1, 2**31 - 1).astype(np.int64)
    if words:
        fields["cat_boundaries"] = np.cumsum([0, *map(len, words)])
        fields["cat_threshold"] = np.concatenate(words)
    # LightGBM requires that either all trees are linear or none is.
    fields["is_linear"] = is_linear = int(len(model.ensemble.terms) > 0)
    return _lines(fields | (_slopes(tree, leaves) if is_linear else {}) | {"shrinkage": 1})


def _objective(model: Model) -> str:
    """An objective with the model's link."""
    n_outputs = model.ensemble.n_outputs
    if model.link is Link.IDENTITY:
        return "regression" if n_outputs == 1 else "custom"
    if model.link is Link.SOFTMAX:
        return f"multiclass num_class:{n_outputs}"
    if model.link is Link.LOGIT and n_outputs > 1:
        return f"multiclassova num_class:{n_outputs} sigmoid:1"
    if model.link is Link.LOGIT:
        return "cross_entropy" if model.classes is None else "binary sigmoid:1"
    if n_outputs > 1:
        raise cannot_hold(_PEER, "several targets with a log link")
    return "poisson"


def _warn_of_ambiguous(schema: Schema, ambiguous: list[int]) -> None:
    differing = (
        f"{'missing values' if _follows_unseen(schema, j) else 'unseen or rare categories'} in "
        f"{schema.name(j)!r}"
        for j in ambiguous
    )
    warnings.warn(
        f"LightGBM treats an unseen category as a missing one, and this model tells them apart in "
        f"{', '.join(repr(schema.name(j)) for j in ambiguous)}. Only rows with "
        f"{' or '.join(differing)} will differ.",
        UserWarning,
        stacklevel=5,
    )


def to_bytes(model: Model) -> bytes:
    """The file's contents."""
    schema = model.schema
    n_outputs = model.ensemble.n_outputs
    labels = peer_labels(model.schema)
    _refuse_slopes(model)
    refuse_extras(model, _PEER)
    ambiguous: set[int] = set()
    trees = enumerate(plain_trees(model, _PEER, has_zero_rule=True))
    blocks = [f"Tree={index}\n{_tree(model, tree, ambiguous)}\n\n" for index, tree in trees]
    columns = range(schema.n_columns)
    # Spaces separate the names, and LightGBM puts them into JSON without escaping them.
    names = [re.sub(r'[\s\0-\x1f"\\]', "_", name) for name in schema.names or ()]
    if len({*names} - {""}) < len(names):
        name = next(schema.name(j) for j, x in enumerate(names) if not x or names.count(x) > 1)
        raise cannot_hold(_PEER, "whose name would be empty or another's there", name)
    infos = (
        ":".join(map(str, range(-1, len(labels[j])))) if j in labels else "[-inf:inf]"
        for j in columns
    )
    header = {
        "version": "v4",
        "num_class": n_outputs,
        "num_tree_per_iteration": n_outputs,
        "label_index": 0,
        "max_feature_idx": schema.n_columns - 1,
        "objective": _objective(model),
        "feature_names": " ".join(names or (f"Column_{j}" for j in columns)),
        "feature_infos": " ".join(infos),
        "tree_sizes": np.array([*map(len, blocks)]),
    }
    if ambiguous:
        _warn_of_ambiguous(schema, sorted(ambiguous))
    lists = json.dumps([*labels.values()] if any(labels.values()) else None)
    text = f"tree\n{_lines(header)}\n{''.join(blocks)}end of trees\n\npandas_categorical:{lists}\n"
    return text.encode()


def run(contents: bytes, model: Model, table: Table, X: Any) -> Outputs:
    """Predict with LightGBM."""
    import lightgbm

    booster = lightgbm.Booster(model_str=contents.decode())
    categorical = [*peer_labels(model.schema)] if booster.pandas_categorical else []
    rows = peer_input(X, table, categorical, "LightGBM")
    try:
        margins, linked = (np.asarray(booster.predict(rows, raw_score=x)) for x in (True, False))
    except (ValueError, TypeError, lightgbm.basic.LightGBMError) as error:
        names = ", ".join(repr(model.schema.name(j)) for j in categorical)
        advice = f" It needs pandas' category type in just these columns: {names}."
        raise refusal("LightGBM", error, advice if names else "") from error
    is_rounded = isinstance(rows, np.ndarray) and rows.dtype.kind in "iu"
    caveat = "LightGBM rounds an array of integers to float32, but not one of float64."
    return Outputs(margins, linked, caveat=caveat if is_rounded else "")
