"""Writing a model for XGBoost."""

import json
import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats
from slopewood.data.table import Table
from slopewood.formats.inputs import Outputs, cannot_hold
from slopewood.formats.tree_export import (
    PlainTree,
    peer_input,
    peer_labels,
    plain_trees,
    refusal,
    refuse_extras,
)
from slopewood.formats.xgboost import ubjson
from slopewood.model.ensemble import NO_CATEGORIES, copy_records
from slopewood.model.model import Link, Model
from slopewood.model.schema import Label, Schema

_PEER = "XGBoost's format"
_VERSION = [3, 1, 0]  # the first that keeps the names of categories
_LARGEST = float(np.finfo(np.float32).max)
_NO_PARENT = 2**31 - 1
_INT64 = 15  # XGBoost's number for the type
# XGBoost refuses the first three in a table's names, and cannot read the others from JSON.
_BAD_IN_NAMES = re.compile(r"[\[\]<\0-\x08\x0b\x0c\x0e-\x1f]")
_MAX_MERGED = 0.1  # of a column's thresholds; a few coincide by chance in an average of models


def _round_up_to_float32(thresholds: Floats) -> Array:
    """A float32 reaches a threshold exactly when it reaches the next float32 up."""
    thresholds = thresholds.clip(-_LARGEST, _LARGEST)
    rounded = thresholds.astype(np.float32)
    return np.nextafter(rounded, np.float32(np.inf), out=rounded, where=rounded < thresholds)


def _refuse_beyond_float32(model: Model) -> None:
    schema = model.schema
    nodes = model.ensemble.nodes
    splits = nodes[(nodes["left"] > 0) & np.isfinite(nodes["threshold"])]
    for index in np.unique(splits["column"][splits["column"] < schema.n_columns]).tolist():
        thresholds = np.unique(splits["threshold"][splits["column"] == index])
        if len(np.unique(_round_up_to_float32(thresholds))) < (1 - _MAX_MERGED) * len(thresholds):
            name = schema.name(index)
            raise cannot_hold(_PEER, "whose thresholds float32 would merge", name)
    largest = np.abs(np.append(nodes["value"], model.ensemble.baseline)).max()
    if largest and not 1e-30 < largest < 1e30:
        raise cannot_hold(_PEER, "raw scores beyond the range of float32")


def _is_sparse_fit(schema: Schema) -> bool:
    return schema.profile is not None and not len(schema.profile.deciles)


def _with_absent_as_zero(model: Model) -> Model:
    """Send missing values the same way as 0, since XGBoost reads an absent cell as missing."""
    schema = model.schema
    assert schema.profile is not None
    nodes = copy_records(model.ensemble.nodes)
    is_moved = (nodes["left"] > 0) & (nodes["missing_left"] != (nodes["threshold"] > 0))
    spans = schema.profile.spans
    for index in np.intersect1d(nodes["column"][is_moved], spans["column"][spans["missing"] > 0]):
        raise cannot_hold(
            _PEER,
            f"the sparse column {schema.name(index)!r}, in which the model tells NaN from an "
            "absent cell",
        )
    nodes["missing_left"] ^= is_moved
    return replace(model, ensemble=replace(model.ensemble, nodes=nodes))


def _tree(tree: PlainTree, index: int, n_columns: int) -> dict[str, Any]:
    nodes = tree.nodes
    lists = {}
    is_split = nodes["left"] > 0
    goes_left = nodes["missing_left"].copy()
    children = np.where(is_split, [nodes["left"], nodes["left"] + 1], -1).astype(np.int32)
    parents = np.full(len(nodes), _NO_PARENT, np.int32)
    parents[children[:, is_split]] = np.flatnonzero(is_split)
    for node, (goes_right, is_unseen_right) in tree.category_splits.items():
        if len(listed := np.flatnonzero(goes_right != is_unseen_right)):
            lists[node] = listed
        else:  # a list may not be empty, but a threshold can send all codes left
            nodes["threshold"][node] = np.inf
        if is_unseen_right:  # what is not listed goes left
            children[:, node] = children[::-1, node]
            goes_left[node] = not goes_left[node]
    owners = np.array([*lists], np.int32)
    sizes = np.array([*map(len, lists.values())], np.int64)
    values = nodes["value"].astype(np.float32)
    conditions = np.where(is_split, _round_up_to_float32(nodes["threshold"]), values)
    fields = {
        "base_weights": values,
        "default_left": (goes_left & is_split).astype(np.uint8),
        "left_children": children[0],
        "loss_changes": nodes["gain"].clip(max=_LARGEST).astype(np.float32),
        "parents": parents,
        "right_children": children[1],
        "split_conditions": conditions,
        "split_indices": np.where(is_split, nodes["column"], 0).astype(np.int32),
        "split_type": np.bincount(owners, minlength=len(nodes)).astype(np.uint8),
        "sum_hessian": nodes["hess_sum"].clip(max=_LARGEST).astype(np.float32),
    }
    shape = {"num_deleted": 0, "num_feature": n_columns, "num_nodes": len(nodes)}
    return fields | {
        "categories": np.concatenate([NO_CATEGORIES, *lists.values()]).astype(np.int32),
        "categories_nodes": owners,
        "categories_segments": sizes.cumsum() - sizes,
        "categories_sizes": sizes,
        "id": index,
        "tree_param": _as_text(shape | {"size_leaf_vector": 1}),
    }


def _as_text(settings: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in settings.items()}


def _stored_labels(labels: list[Label], name: str) -> dict[str, Any]:
    texts = [label.encode() for label in labels if isinstance(label, str)]
    if len(texts) == len(labels):
        offsets = np.cumsum([0, *map(len, texts)] if texts else [], dtype=np.int32)
        return {"offsets": offsets, "values": np.frombuffer(b"".join(texts), np.int8)}
    if any(type(label) is not int for label in labels):
        raise cannot_hold(_PEER, "whose categories are not text or whole numbers", name)
    return {"type": _INT64, "values": np.array(labels, np.int64)}


def _search_order(labels: list[Label]) -> list[int]:
    """XGBoost finds a name by bisection, and compares its bytes as signed numbers."""
    keys = [
        np.frombuffer(x.encode(), np.int8).tolist() if isinstance(x, str) else [x] for x in labels
    ]
    return sorted(range(len(labels)), key=keys.__getitem__)


def _named_columns(schema: Schema) -> dict[int, list[Label]]:
    """The columns whose categories the file names. XGBoost takes the others as numbers."""
    return {index: labels for index, labels in peer_labels(schema).items() if labels}


def _categories(schema: Schema) -> dict[str, Any]:
    known = _named_columns(schema)
    columns = [known.get(j, []) for j in range(schema.n_columns if known else 0)]
    return {
        "enc": [_stored_labels(labels, schema.name(j)) for j, labels in enumerate(columns)],
        "feature_segments": np.cumsum([0, *map(len, columns)] if known else [], dtype=np.int32),
        "sorted_idx": np.array([i for labels in columns for i in _search_order(labels)], np.int32),
    }


def _warn_of_categories(schema: Schema) -> None:
    unnamed = [repr(schema.name(j)) for j, labels in peer_labels(schema).items() if not labels]
    message = (
        "this model has categories, so it needs XGBoost 3.1 or later. Earlier versions ignore "
        "their names, and are silently wrong on a frame that lacks one."
    )
    if not all(str(x).isascii() for labels in peer_labels(schema).values() for x in labels):
        message += " Names beyond ASCII need XGBoost 3.4."
    if unnamed:
        message += f" Give NaN for {', '.join(unnamed)}, whose categories the model does not keep."
    warnings.warn(message, UserWarning, stacklevel=5)


def _objective(model: Model) -> tuple[dict[str, Any], float]:
    """An objective with the model's link, and the base score at which its margin is 0."""
    is_classifier = model.classes is not None
    n_outputs = model.ensemble.n_outputs
    is_exclusive = model.classes is not None and len(model.classes) > 2
    if model.link is Link.LOGIT and is_exclusive:
        raise cannot_hold(_PEER, "classes that each have a logistic model of their own")
    if model.link is Link.SOFTMAX or is_exclusive:
        name = "multi:softprob" if model.link is Link.SOFTMAX else "multi:softmax"
        return {"name": name, "softmax_multiclass_param": {"num_class": str(n_outputs)}}, 0.0
    if model.link is Link.LOG:
        return {"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}, 1.0
    plain = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if model.link is Link.LOGIT:
        return {"name": "binary:logistic" if is_classifier else "reg:logistic", **plain}, 0.5
    return {"name": "binary:hinge"} if is_classifier else {"name": "reg:squarederror", **plain}, 0.0


def _booster(model: Model) -> dict[str, Any]:
    schema = model.schema
    n_outputs = model.ensemble.n_outputs
    plain = plain_trees(model, _PEER, has_zero_rule=False)
    trees = [_tree(tree, index, schema.n_columns) for index, tree in enumerate(plain)]
    stored = {
        "cats": _categories(schema),
        "gbtree_model_param": _as_text({"num_parallel_tree": 1, "num_trees": len(trees)}),
        "iteration_indptr": [*range(0, len(trees) + 1, n_outputs)],
        "tree_info": [index % n_outputs for index in range(len(trees))],
        "trees": trees,
    }
    return {"model": stored, "name": "gbtree"}


def _learner(model: Model) -> dict[str, Any]:
    schema = model.schema
    n_outputs = model.ensemble.n_outputs
    booster = _booster(model)
    objective, base_score = _objective(model)
    is_multiclass = objective["name"].startswith("multi")
    shape = {
        "base_score": base_score,
        "boost_from_average": 0,
        "num_class": n_outputs if is_multiclass else 0,
        "num_feature": schema.n_columns,
        "num_target": 1 if is_multiclass else n_outputs,
    }
    labels = peer_labels(schema)
    types = ["c" if j in labels else "float" for j in range(schema.n_columns if labels else 0)]
    return {
        "attributes": {},
        "feature_names": [*(schema.names or ())],
        "feature_types": types,
        "gradient_booster": booster,
        "learner_model_param": _as_text(shape),
        "objective": objective,
    }


def to_document(model: Model) -> dict[str, Any]:
    """What the file holds, with NumPy arrays for its lists of numbers."""
    if len(model.ensemble.terms):
        raise cannot_hold(_PEER, "the slopes of linear leaves or lines")
    refuse_extras(model, _PEER)
    _refuse_beyond_float32(model)
    for name in filter(_BAD_IN_NAMES.search, model.schema.names or ()):
        raise cannot_hold(_PEER, "whose name has [, ], < or a control character", name)
    if _is_sparse_fit(model.schema):
        model = _with_absent_as_zero(model)
    return {"learner": _learner(model), "version": _VERSION}


def to_bytes(model: Model, is_binary: bool) -> bytes:
    """The file's contents, as UBJSON or JSON."""
    document = to_document(model)
    if _named_columns(model.schema):
        _warn_of_categories(model.schema)
    if is_binary:
        return ubjson.dumps(document)
    # XGBoost does not decode escapes such as \u00e9.
    text = json.dumps(
        document, default=np.ndarray.tolist, ensure_ascii=False, separators=(",", ":")
    )
    return text.encode()


def _advice(schema: Schema, error: Exception) -> str:
    """What to do about the column that XGBoost's error gives by its position."""
    if not (found := re.search(r"(\d+)th (feature )?\(0-based\)", str(error))):
        return ""
    index = int(found[1])
    if index in _named_columns(schema):
        needed = "pandas' category type, with text or int64 categories that the file lists"
        needed += "; make rare and new ones missing"
    else:
        needed = "numbers or NaN, as the file lists no categories for it"
    return f" Column {schema.name(index)!r} needs {needed}."


def run(contents: bytes, model: Model, table: Table, X: Any) -> Outputs:
    """Predict with XGBoost."""
    import xgboost

    schema = model.schema
    booster = xgboost.Booster(model_file=bytearray(contents))
    given = peer_input(X, table, _named_columns(schema), "XGBoost")
    try:
        rows = xgboost.DMatrix(given, enable_categorical=True)
        has_names = rows.feature_names is not None
        margins, linked = (
            booster.predict(rows, output_margin=x, validate_features=has_names)
            for x in (True, False)
        )
    except (ValueError, TypeError) as error:
        raise refusal("XGBoost", error, _advice(schema, error)) from error
    caveat = ""
    if _is_sparse_fit(schema):
        caveat = "The model was fitted on a sparse table, so XGBoost reads NaN as 0."
    elif sparse.issparse(X):
        caveat = "XGBoost reads absent cells as missing; fit on a sparse table, or give it dense."
    return Outputs(margins, None if model.link is Link.IDENTITY else linked, caveat=caveat)
