"""Reading XGBoost's models."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.errors import ModelFileError
from slopewood.formats.files import MAX_TREES, check_limit, parse_json
from slopewood.formats.tree_import import (
    EnsembleBuilder,
    ImportedObjective,
    ImportedTree,
    described,
    numbers,
)
from slopewood.formats.xgboost import ubjson
from slopewood.model.ensemble import NODE, TERM, copy_records
from slopewood.model.model import Link, Model, require
from slopewood.model.schema import ColumnKind, DerivedFeature, Label, Operation, Schema

_OBJECTIVES = {
    "reg:squarederror": ImportedObjective("BoostRegressor", "squared"),
    "reg:squaredlogerror": ImportedObjective("BoostRegressor", "squared"),  # it has no log link
    "reg:pseudohubererror": ImportedObjective("BoostRegressor", "huber"),
    "reg:absoluteerror": ImportedObjective("BoostRegressor", "absolute"),
    "reg:quantileerror": ImportedObjective("BoostRegressor", "quantile"),
    "reg:expectileerror": ImportedObjective("BoostRegressor", "expectile"),
    "reg:logistic": ImportedObjective("BoostRegressor", "log", Link.LOGIT),
    "count:poisson": ImportedObjective("BoostRegressor", "poisson", Link.LOG),
    "reg:gamma": ImportedObjective("BoostRegressor", "gamma", Link.LOG),
    "reg:tweedie": ImportedObjective("BoostRegressor", "tweedie", Link.LOG),
    "binary:logistic": ImportedObjective("BoostClassifier", "log", Link.LOGIT),
    "binary:logitraw": ImportedObjective("BoostClassifier", "log", Link.LOGIT),
    "binary:hinge": ImportedObjective("BoostClassifier", "hinge"),
    "multi:softprob": ImportedObjective("BoostClassifier", "log", Link.SOFTMAX),
    "multi:softmax": ImportedObjective("BoostClassifier", "log", Link.SOFTMAX),
    "rank:pairwise": ImportedObjective("BoostRanker", "pairwise"),
    "rank:ndcg": ImportedObjective("BoostRanker", "ndcg"),
    "rank:map": ImportedObjective("BoostRanker", "map"),
    "survival:cox": ImportedObjective("BoostSurvival", "cox", Link.LOG),
    "survival:aft": ImportedObjective("BoostSurvival", "aft", Link.LOG),
}
_NEWEST_MAJOR = 3
_NO_CODE = -1  # stands for a missing marker that is no valid code of a category
_DEFAULT_RATE = 0.3  # the file does not keep the one that was used
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


def recognises(start: bytes) -> bool:
    """Whether a file begins as JSON or UBJSON does."""
    return bool(_JSON_START.match(start) or re.match(rb"\{[iUIlL#]", start))


def _float32s(values: Any, size: int | None = None) -> Floats:
    """Numbers rounded to float32, as XGBoost holds them, whatever digits the file has."""
    return numbers(values, np.float32, size).astype(np.float64)


def _parse_list(text: str) -> Floats:
    return _float32s(text.strip("[]()").split(","))


def _boundaries(thresholds: Floats) -> Floats:
    """The smallest float64 that reaches each threshold once it is rounded to float32."""
    below = np.nextafter(thresholds.astype(np.float32), np.float32(-np.inf))
    middle = (below + thresholds) / 2
    return np.where(middle.astype(np.float32) >= thresholds, middle, np.nextafter(middle, np.inf))


def _read_tree(tree: dict[str, Any], marker: float) -> ImportedTree:
    left = numbers(tree["left_children"], np.int64)
    size = len(left)
    codes = {}
    nodes = np.zeros(size, NODE)
    nodes["column"] = numbers(tree["split_indices"], np.int32, size)
    nodes["threshold"] = _boundaries(_float32s(tree["split_conditions"], size))
    nodes["missing_left"] = numbers(tree["default_left"], bool, size)
    # Before version 3.2, trees with vector leaves have neither of these.
    nodes["gain"] = _float32s(tree.get("loss_changes", np.zeros(size)), size)
    nodes["hess_sum"] = _float32s(tree.get("sum_hessian", left < 0), size)
    if len(owners := numbers(tree.get("categories_nodes", []), np.int64)):
        every = numbers(tree["categories"], np.int32)
        firsts = numbers(tree["categories_segments"], np.int64, len(owners))
        stops = firsts + numbers(tree["categories_sizes"], np.int64, len(owners))
        bounds = np.concatenate([[0], np.column_stack([firsts, stops]).ravel(), [len(every)]])
        require((bounds[1:] >= bounds[:-1]).all() and (every >= 0).all(), "a stray list")
        listed = every.tolist()
        for node, first, stop in np.column_stack([owners, firsts, stops]).tolist():
            codes[node] = np.array(sorted({*listed[first:stop]}), np.int32)
            if not np.isnan(marker):  # the marker goes the same way as missing values
                code = marker if marker.is_integer() and 0 <= marker < 2**31 else _NO_CODE
                move = np.setdiff1d if nodes["missing_left"][node] else np.union1d
                codes[node] = move(codes[node], np.array([code], np.int32))
    children = np.column_stack([left, numbers(tree["right_children"], np.int64, size)])
    return ImportedTree(nodes, children, codes, rate=_DEFAULT_RATE)


def _add_tree(
    builder: EnsembleBuilder, tree: dict[str, Any], output: int, weight: float, marker: float
) -> None:
    listed = _read_tree(tree, marker)
    width = int(tree["tree_param"]["size_leaf_vector"])
    if width <= 1:
        builder.add(listed, [output], weight * _float32s(tree["split_conditions"])[:, None])
        return
    size = len(listed.nodes)
    is_leaf = listed.children[:, 0] < 0
    values = _float32s(tree["base_weights"], size * width).reshape(size, width)
    if "leaf_weights" in tree:
        vectors = _float32s(tree["leaf_weights"]).reshape(-1, width)
        values[is_leaf] = vectors[listed.children[is_leaf, 1]]
    builder.add(listed, range(width), weight * values)


def _add_lines(builder: EnsembleBuilder, weights: Array) -> None:
    """The linear booster's weights are (columns and then a bias, outputs)."""
    for output, (*slopes, bias) in enumerate(weights.T):
        node = np.zeros(1, NODE)
        terms = np.zeros(len(slopes), TERM)
        node["intercept"] = bias
        node["fills_missing"] = True
        terms["slope"] = slopes
        terms["column"] = np.arange(len(slopes))
        terms["low"], terms["high"] = -np.inf, np.inf
        builder.add(
            ImportedTree(node, np.full((1, 2), -1), terms={0: terms}), [output], np.array([[bias]])
        )


def _labels(stored: dict[str, Any], version: list[int]) -> list[Label]:
    if "offsets" not in stored:
        return numbers(stored["values"], np.int64).tolist()
    text = numbers(stored["values"], np.int64).astype(np.uint8).tobytes()
    if version < [3, 4] and not text.isascii():
        raise ModelFileError(
            "XGBoost before 3.4 cuts the names of categories short if any is not ASCII, as in this "
            "file. Fit the model with a later version."
        )
    offsets = numbers(stored["offsets"], np.int64)
    require((offsets >= 0).all() and (offsets[1:] >= offsets[:-1]).all(), "bad categories")
    return [text[first:stop].decode() for first, stop in pairwise(offsets.tolist())]


def _baseline(
    learner: dict[str, Any], version: list[int], n_outputs: int, objective: ImportedObjective
) -> Floats:
    score = np.broadcast_to(_parse_list(learner["learner_model_param"]["base_score"]), n_outputs)
    if learner["gradient_booster"]["name"] == "gblinear":  # which reads only the first
        score = score[:1].repeat(n_outputs)
    if objective.link is Link.LOG:
        return np.log(score)
    is_margin = learner["objective"]["name"] == "binary:logitraw" and version >= [1, 3, 1]
    is_probability = objective.link is Link.LOGIT and not is_margin
    return np.log(score / (1 - score)) if is_probability else score.copy()


def _params(stored: dict[str, Any], objective: ImportedObjective) -> dict[str, Any]:
    if objective.loss in ("quantile", "expectile"):
        levels = stored[f"{objective.loss}_loss_param"][f"{objective.loss}_alpha"]
        return {"quantile": [round(level, 7) for level in _parse_list(levels).tolist()]}
    if objective.loss == "tweedie":
        power = float(stored["tweedie_regression_param"]["tweedie_variance_power"])
        return {"tweedie_power": round(power, 7)} if power > 1 else {}
    if objective.loss == "aft":
        aft = stored["aft_loss_param"]
        scale = float(aft["aft_loss_distribution_scale"])
        return {"aft_distribution": aft["aft_loss_distribution"], "aft_scale": scale}
    return {}


def _trees_per_round(
    stored: dict[str, Any], attributes: dict[str, str], estimator: dict[str, Any]
) -> int:
    """The trees that a round adds to each output. Files give it directly only from version 1.6."""
    if "trees" not in stored:
        return 1
    if "num_parallel_tree" in stored["gbtree_model_param"]:
        return int(stored["gbtree_model_param"]["num_parallel_tree"])
    if 1 in stored["tree_info"]:  # the first output's trees come first
        return stored["tree_info"].index(1)
    best = estimator | attributes
    if "best_ntree_limit" in best:
        return int(best["best_ntree_limit"]) // (int(best["best_iteration"]) + 1)
    return int(estimator.get("num_parallel_tree") or 1)


def _with_marker(model: Model, missing: float) -> Model:
    """Make the trees read copies of the numeric columns in which the marker is missing."""
    schema = model.schema
    nodes, terms = copy_records(model.ensemble.nodes), copy_records(model.ensemble.terms)
    used = model.ensemble.used_features()
    require([0 <= j < schema.n_columns for j in used], "an unknown column")
    numeric = [j for j in used if schema.column(j).kind is ColumnKind.NUMBERS]
    for part, is_read in (nodes, nodes["left"] > 0), (terms, True):
        is_moved = is_read & np.isin(part["column"], numeric)
        part["column"][is_moved] = schema.n_columns + np.searchsorted(
            numeric, part["column"][is_moved]
        )
    # XGBoost compares after rounding to float32, so a range of values equals the marker.
    marker = _float32s([missing]).item()
    low, high = _boundaries(np.array([marker, -marker])) * [1, -1]
    masked = (marker, marker) if np.isinf(marker) else (float(low), float(high))
    derived = tuple(DerivedFeature(Operation.MASKED, (j,), masked=masked) for j in numeric)
    encoded = {
        j: replace(column, categories=(missing, *column.categories[1:]))
        for j, column in schema.encoded.items()
        if column.categories[:1] == (_NO_CODE,)
    }
    schema = replace(schema, derived=derived, encoded={**schema.encoded, **encoded})
    return replace(model, schema=schema, ensemble=replace(model.ensemble, nodes=nodes, terms=terms))


def _classes(model: Model, name: str, estimator: dict[str, Any]) -> Array | None:
    """The estimators of XGBoost 1 encode their labels, and save the encoder."""
    if name.startswith("binary") and model.ensemble.n_outputs > 1:  # several labels
        return np.arange(2)
    if model.classes is None or not (labels := estimator.get("_le", {}).get("classes_")):
        return model.classes
    is_plain = all(type(label) in (str, int, float, bool) for label in labels)
    require(is_plain and len(set(labels)) == len(model.classes) == len(labels), "bad labels")
    return np.array(labels)


def _build(
    learner: dict[str, Any],
    version: list[int],
    objective: ImportedObjective,
    estimator: dict[str, Any],
) -> Model:
    missing = np.nan if estimator.get("missing") is None else float(estimator["missing"])
    shape = learner["learner_model_param"]
    booster = learner["gradient_booster"]
    n_columns = int(shape["num_feature"])
    n_outputs = max(int(shape["num_class"]), int(shape.get("num_target", 1)))
    stored = booster.get("gbtree", booster)["model"]
    named = enumerate(
        _labels(encoding, version) for encoding in stored.get("cats", {}).get("enc", [])
    )
    builder = EnsembleBuilder(n_outputs, {column: labels for column, labels in named if labels})
    for column, kind in enumerate(learner.get("feature_types", [])):
        if kind == "c":
            builder.add_codes(column, ())
    if booster["name"] == "gblinear":
        _add_lines(builder, _float32s(stored["weights"]).reshape(n_columns + 1, n_outputs))
    else:
        trees = stored["trees"]
        check_limit(len(trees), MAX_TREES, "trees")
        outputs = numbers(stored["tree_info"], np.int64, len(trees)).tolist()
        weights = booster.get("weight_drop", stored.get("weight_drop", np.ones(len(trees))))
        for tree, output, weight in zip(trees, outputs, _float32s(weights), strict=True):
            _add_tree(builder, tree, output, weight, missing)
    schema = Schema(n_columns, tuple(learner.get("feature_names", ())) or None, needs_dense=True)
    n_parallel = _trees_per_round(stored, learner.get("attributes", {}), estimator)
    model = builder.model(
        schema, _baseline(learner, version, n_outputs, objective), objective, n_parallel
    )
    return model if np.isnan(missing) else _with_marker(model, missing)


def parse(contents: bytes) -> tuple[Model, dict[str, Any]]:
    """A model, and its estimator's description."""
    is_json = _JSON_START.match(contents)
    return parse_document(parse_json(contents) if is_json else ubjson.loads(contents))


def parse_document(document: Any) -> tuple[Model, dict[str, Any]]:
    """Like `parse`, for contents that are already decoded."""
    if "gradient_booster" not in document.get("learner", ()):
        raise ModelFileError("this JSON is not a model that XGBoost's save_model wrote.")
    learner = document["learner"]
    version = numbers(document["version"], int).tolist()
    if version[0] > _NEWEST_MAJOR:
        raise ModelFileError(
            f"the file is from XGBoost {'.'.join(map(str, version[:3]))}, where its meaning may "
            f"have changed; this slopewood reads versions 1 to {_NEWEST_MAJOR}. Upgrade slopewood."
        )
    name = learner["objective"]["name"]
    attributes = learner.get("attributes", {})
    estimator = parse_json(attributes.get("scikit_learn", "{}").encode())
    if name not in _OBJECTIVES:
        raise ModelFileError(f"XGBoost's objective {name!r:.60} is not supported.")
    objective = _OBJECTIVES[name]
    model = _build(learner, version, objective, estimator)
    ensemble = model.ensemble
    params = _params(learner["objective"], objective)
    n_levels = len(params.get("quantile", [0]))
    require(ensemble.n_outputs % n_levels == 0, "bad levels")
    if n_levels > 1 and objective.loss == "expectile":
        raise ModelFileError("XGBoost's expectiles are supported only one level at a time.")
    model = replace(model, classes=_classes(model, name, estimator))
    # XGBoost's estimators, unlike its Booster, predict with the best round.
    if "scikit_learn" in attributes and "best_iteration" in attributes:
        n_rounds = int(attributes["best_iteration"]) + 1
        ensemble = ensemble.sliced(0, min(max(n_rounds, 1), ensemble.n_rounds))
    n_sorted = n_levels if version >= [3, 4] else 1
    return described(objective, replace(model, ensemble=ensemble, n_levels=n_sorted), **params)
