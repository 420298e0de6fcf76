"""Reading LightGBM's models."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood.errors import ModelFileError
from slopewood.formats.files import MAX_TREES, check_limit, parse_json
from slopewood.formats.tree_import import (
    EnsembleBuilder,
    ImportedObjective,
    ImportedTree,
    described,
    numbers,
)
from slopewood.model.ensemble import NODE, TERM
from slopewood.model.model import Link, Model, require
from slopewood.model.schema import MIN_NONZERO, DerivedFeature, Label, Operation, Schema

_OBJECTIVES = {
    "regression": ImportedObjective("BoostRegressor", "squared"),
    "custom": ImportedObjective("BoostRegressor", "squared"),
    "regression_l1": ImportedObjective("BoostRegressor", "absolute"),
    "mape": ImportedObjective("BoostRegressor", "absolute"),
    "huber": ImportedObjective("BoostRegressor", "huber"),
    "fair": ImportedObjective("BoostRegressor", "huber"),
    "quantile": ImportedObjective("BoostRegressor", "quantile"),
    "poisson": ImportedObjective("BoostRegressor", "poisson", Link.LOG),
    "gamma": ImportedObjective("BoostRegressor", "gamma", Link.LOG),
    "tweedie": ImportedObjective("BoostRegressor", "tweedie", Link.LOG),
    "cross_entropy": ImportedObjective("BoostRegressor", "log", Link.LOGIT),
    "xentropy": ImportedObjective("BoostRegressor", "log", Link.LOGIT),  # its name before 2.3
    "binary": ImportedObjective("BoostClassifier", "log", Link.LOGIT),
    "multiclass": ImportedObjective("BoostClassifier", "log", Link.SOFTMAX),
    "multiclassova": ImportedObjective("BoostClassifier", "log", Link.LOGIT),
    "lambdarank": ImportedObjective("BoostRanker", "ndcg"),
    "rank_xendcg": ImportedObjective("BoostRanker", "xe_ndcg"),
}
# A split's decision_type: two flags, and then what counts as missing.
CATEGORICAL, DEFAULT_LEFT, ZERO_IS_MISSING, NAN_IS_MISSING = 1, 2, 4, 8
_PARAMS = {
    "quantile": ("alpha", "quantile"),
    "tweedie": ("tweedie_variance_power", "tweedie_power"),
}
_NEWEST_VERSION = 4
_FRAME_MARK = "\npandas_categorical:"
# Before version 2.2 there is no end mark, and the importances follow the trees.
_END_OF_TREES = re.compile("\nend of trees|\nfeature importances:")
Fields = dict[str, str]


def recognises(start: bytes) -> bool:
    """Whether a file begins as LightGBM's do."""
    return bool(re.match(rb"(\xef\xbb\xbf)?tree\r?\n", start))


def _fields(text: str) -> Fields:
    return dict(line.partition("=")[::2] for line in text.split("\n"))


def _list(fields: Fields, name: str, dtype: type, size: int | None = None) -> Array:
    return numbers(fields[name].split(), dtype, size)


def _setting(tail: str, name: str) -> str:
    found = re.search(rf"^\[{name}: (.*)\]$", tail, re.MULTILINE)
    return found[1] if found else ""


@dataclass(frozen=True)
class _ColumnInfo:
    """What the file says of a column's training values."""

    is_categorical: bool
    codes: list[float]  # its categories, or its minimum and maximum

    @classmethod
    def of(cls, info: str, is_declared: bool) -> "_ColumnInfo":
        codes = [] if info == "none" else [*map(float, info.strip("[]").split(":"))]
        is_listed = bool(codes) and not info.startswith("[")
        return cls(is_declared or is_listed, [x for x in codes if x >= 0] if is_listed else codes)

    def may_be(self, size: int) -> bool:
        return all(code.is_integer() and 0 <= code < size for code in self.codes)


def _earliest(
    columns: Iterable[int], sizes: Sequence[int], fits: Callable[[int, int], bool]
) -> list[int]:
    chosen: list[int] = []
    for column in columns:
        if len(chosen) < len(sizes) and fits(column, sizes[len(chosen)]):
            chosen.append(column)
    return chosen


def _frame_labels(lists: list[list[Label]], seen: list[_ColumnInfo]) -> dict[int, Sequence[Label]]:
    """Match pandas' lists of categories to columns. The file gives only their order.

    They are the categorical columns, and also any ordered ones, which were fitted as numbers.
    """
    require(all(type(labels) is list for labels in lists), "bad categories")
    sizes = [*map(len, lists)]
    columns = range(len(seen))
    rules: list[Callable[[int, int], bool]] = [
        lambda j, size: seen[j].may_be(size) and seen[j].is_categorical,
        lambda j, size: (
            seen[j].may_be(size) and (seen[j].is_categorical or seen[j].codes == [0, size - 1])
        ),
        lambda j, size: seen[j].may_be(size),
    ]
    for fits in rules:
        if len(chosen := _earliest(columns, sizes, fits)) == len(lists):
            if chosen == _earliest(columns[::-1], sizes[::-1], fits)[::-1]:
                return dict(zip(chosen, lists, strict=True))
            break
    raise ModelFileError(
        "the file does not say which columns its pandas_categorical lists belong to. Remove that "
        "line, and give those columns as their codes."
    )


def _boundaries(thresholds: Floats) -> Floats:
    """The smallest value that goes right, given that LightGBM first turns tiny ones into 0."""
    moved = np.where(thresholds < 0, np.nextafter(-MIN_NONZERO, -1), MIN_NONZERO)
    return np.nextafter(np.where(np.abs(thresholds) <= MIN_NONZERO, moved, thresholds), np.inf)


def _category_lists(
    fields: Fields, chosen: Array, positions: Floats, builder: EnsembleBuilder
) -> dict[int, Array]:
    words = _list(fields, "cat_threshold", np.uint32).astype("<u4")
    bounds = 32 * _list(fields, "cat_boundaries", np.int32).astype(np.int64)
    lists = {}
    builder.reserve(int(np.bitwise_count(words).sum()))
    bits = np.unpackbits(words.view(np.uint8), bitorder="little")
    require(np.diff(bounds, prepend=0) >= 0, "a stray list")
    require(len(np.unique(positions)) == len(positions) and (positions >= 0).all(), "a stray list")
    for node, position in zip(chosen.tolist(), positions.astype(np.int64), strict=True):
        lists[node] = np.flatnonzero(bits[bounds[position] : bounds[position + 1]])
    return lists


def _add_terms(listed: ImportedTree, fields: Fields, n_leaves: int, values: Floats) -> None:
    sizes = _list(fields, "num_features", np.int32, n_leaves)
    columns = _list(fields, "leaf_features", np.int32, sizes.sum())
    require(sizes >= 0, "a list of negative length")
    terms = np.zeros(len(columns), TERM)
    terms["column"] = columns
    terms["slope"] = _list(fields, "leaf_coeff", float, len(terms))
    terms["low"], terms["high"] = -np.inf, np.inf
    constants = _list(fields, "leaf_const", float, n_leaves)
    leaves = slice(n_leaves - 1, None)
    listed.nodes["intercept"][leaves] = constants * (sizes > 0)
    values[leaves] = np.where(sizes > 0, values[leaves], constants)
    listed.terms = dict(enumerate(np.split(terms, sizes.cumsum()[:-1]), n_leaves - 1))


class _TreeReader:
    """Reads trees, and collects the masked features that they need."""

    def __init__(
        self, builder: EnsembleBuilder, labels: dict[int, Sequence[Label]], n_columns: int
    ) -> None:
        self._builder = builder
        self._labels = labels
        self._n_columns = n_columns
        self.nonzero: dict[int, int] = {}  # each masked feature's position, by its source

    def add(self, fields: Fields, output: int) -> None:
        """Splits come first among the nodes, and then leaves."""
        leaves = _list(fields, "leaf_value", float, int(fields["num_leaves"]))
        n_splits = len(leaves) - 1
        values = np.append(np.zeros(n_splits), leaves)
        nodes = np.zeros(len(values), NODE)
        listed = ImportedTree(
            nodes, np.full((len(values), 2), -1), rate=float(fields.get("shrinkage", 1))
        )
        if n_splits:
            self._read_splits(listed, fields, n_splits)
        if int(fields.get("is_linear", 0)):
            _add_terms(listed, fields, len(leaves), values)
            self._check_columns(_list(fields, "leaf_features", np.int32), is_slope=True)
        self._builder.add(listed, [output], values[:, None])

    def _check_columns(self, columns: Array, is_slope: bool = False) -> None:
        require((columns >= 0) & (columns < self._n_columns), "an unknown column")
        if is_slope and self._labels.keys() & columns.tolist():
            raise ModelFileError("slopes on the codes of ordered categories are not supported.")

    def _read_splits(self, listed: ImportedTree, fields: Fields, n_splits: int) -> None:
        splits: Records = listed.nodes[:n_splits]
        for side, name in enumerate(("left_child", "right_child")):
            child = _list(fields, name, np.int32, n_splits).astype(np.int64)
            listed.children[:n_splits, side] = np.where(child < 0, n_splits + ~child, child)
        of_splits = _list(fields, "internal_count", np.int64, n_splits)
        of_leaves = _list(fields, "leaf_count", np.int64, n_splits + 1)
        # LightGBM's SHAP values weigh branches by their rows.
        listed.nodes["n_rows"] = listed.nodes["hess_sum"] = np.append(of_splits, of_leaves)
        splits["column"] = _list(fields, "split_feature", np.int32, n_splits)
        self._check_columns(splits["column"])
        splits["gain"] = _list(fields, "split_gain", float, n_splits)
        self._read_conditions(listed, fields, n_splits)

    def _read_conditions(self, listed: ImportedTree, fields: Fields, n_splits: int) -> None:
        """Set which values go right. Swap the children where only the opposite can be expressed."""
        splits: Records = listed.nodes[:n_splits]
        kinds = _list(fields, "decision_type", np.int8, n_splits)
        thresholds = _list(fields, "threshold", float, n_splits)
        splits["threshold"] = _boundaries(thresholds)
        is_zero_left = thresholds >= 0
        has_list = kinds & CATEGORICAL > 0
        has_default = kinds & (ZERO_IS_MISSING | NAN_IS_MISSING) > 0
        splits["missing_left"] = np.where(has_default, kinds & DEFAULT_LEFT > 0, is_zero_left)
        moves_zero = (
            ~has_list & (kinds & ZERO_IS_MISSING > 0) & (splits["missing_left"] != is_zero_left)
        )
        if has_list.any():
            chosen = np.flatnonzero(has_list)
            listed.codes = _category_lists(fields, chosen, thresholds[chosen], self._builder)
            listed.children[chosen] = listed.children[chosen, ::-1]
            splits["missing_left"][chosen] = True
        # No threshold here keeps infinity on the left, but one sends every number right.
        is_turned = ~has_list & (thresholds == np.inf)
        listed.children[:n_splits][is_turned] = listed.children[:n_splits][is_turned, ::-1]
        splits["threshold"][is_turned] = -np.inf
        splits["missing_left"] ^= is_turned
        is_ordered = ~has_list & np.isin(splits["column"], [*self._labels])
        for node in np.flatnonzero(is_ordered).tolist():
            self._list_ordered(listed, node, moves_zero[node])
        for node in np.flatnonzero(moves_zero & ~is_ordered).tolist():
            position = self.nonzero.setdefault(int(splits["column"][node]), len(self.nonzero))
            splits["column"][node] = self._n_columns + position

    def _list_ordered(self, listed: ImportedTree, node: int, moves_zero: bool) -> None:
        """List a split's ordered categories, so that new ones go the same way as missing ones."""
        split = listed.nodes[node]
        n_categories = len(self._labels[split["column"]])
        self._builder.reserve(n_categories)
        goes_left = np.arange(n_categories) < split["threshold"]
        goes_left[:1] ^= moves_zero
        listed.codes[node] = np.flatnonzero(goes_left != split["missing_left"])
        if not split["missing_left"]:
            listed.children[node] = listed.children[node, ::-1]
            split["missing_left"] = True


def _parse_objective(text: str) -> tuple[ImportedObjective, float]:
    """The objective, and the factor by which its margins are multiplied before the link."""
    name, *options = text.split()
    if name not in _OBJECTIVES or "sqrt" in options:
        raise ModelFileError(f"LightGBM's objective {text!r:.60} is not supported.")
    return _OBJECTIVES[name], float(
        dict(option.partition(":")[::2] for option in options).get("sigmoid", 1)
    )


def _params(objective: ImportedObjective, tail: str) -> dict[str, float]:
    if objective.loss not in _PARAMS:
        return {}
    theirs, ours = _PARAMS[objective.loss]
    value = float(_setting(tail, theirs) or 0)
    # LightGBM allows the whole numbers at the ends of both ranges, which slopewood refuses.
    return {ours: value} if value % 1 else {}


def _with_baseline(model: Model, factor: float) -> Model:
    """Scale the trees, and take the starting value out of the first round."""
    ensemble = replace(model.ensemble.scaled(factor), rates=model.ensemble.rates)
    for output in range(ensemble.n_outputs if ensemble.n_trees else 0):
        nodes = ensemble.tree(output).nodes
        ensemble.baseline[output] = start = nodes["value"][0]
        nodes["value"] -= start
        nodes["intercept"] -= start * (nodes["size"] > 0) * (nodes["left"] == 0)
    return replace(model, ensemble=ensemble)


def _trees_and_tail(text: str) -> tuple[str, str]:
    """Split a whole file after its last tree."""
    body, *tails = _END_OF_TREES.split(text, maxsplit=1)
    tail = "".join(tails)
    is_open = "\nparameters:" in tail and "\nend of parameters" not in tail
    if is_open or not (tail.endswith("\n") or _FRAME_MARK in tail):
        raise ModelFileError("the file is truncated.")
    return body, tail


def _check_version(header: Fields, blocks: list[str], objective: ImportedObjective) -> None:
    """Refuse a file whose meaning depends on a release of LightGBM that is not followed here."""
    version = int(header.get("version", "v1").removeprefix("v"))
    if version > _NEWEST_VERSION:
        raise ModelFileError(
            f"the file has LightGBM's format version {version}, whose meaning may have changed; "
            f"this slopewood reads up to {_NEWEST_VERSION}. Upgrade slopewood."
        )
    if version > 2:
        return
    trees = [*map(_fields, blocks)]
    if any("default_value" in tree for tree in trees):
        raise ModelFileError("the files of LightGBM before 2.0.6 are not supported.")
    is_forest = "average_output" in header
    # If a forest has a negative leaf, its leaves must hold margins.
    if is_forest and any((_list(tree, "leaf_value", float) < 0).any() for tree in trees):
        return
    # No forest had a link before 2.2.3, nor had Poisson regression before 2.0.7.
    if (is_forest and objective.link is not Link.IDENTITY) or (
        version == 1 and objective.link is Link.LOG
    ):
        raise ModelFileError(
            "this model's leaves hold predictions in some releases of LightGBM 2 and raw scores in "
            "others, and the file does not name its release. Fit it with LightGBM 2.3 or later."
        )


def parse(contents: bytes) -> tuple[Model, dict[str, Any]]:
    """A model, and its estimator's description."""
    body, tail = _trees_and_tail(contents.decode("utf-8-sig").replace("\r\n", "\n"))
    check_limit(body.count("\nTree="), MAX_TREES, "trees")
    head, *blocks = body.split("\nTree=")
    header = _fields(head)
    objective, factor = _parse_objective(header.get("objective") or "custom")
    _check_version(header, blocks, objective)
    n_columns = int(header["max_feature_idx"]) + 1
    n_outputs = int(header["num_tree_per_iteration"])
    names = header["feature_names"].split(" ")
    infos = header["feature_infos"].split()
    require(len(names) == len(infos) == n_columns, "bad names")
    declared = set(_setting(tail, "categorical_feature").split(","))
    seen = [_ColumnInfo.of(info, str(j) in declared) for j, info in enumerate(infos)]
    _, is_frame, lists = tail.rpartition(_FRAME_MARK)
    labels = _frame_labels((parse_json(lists.encode()) if is_frame else None) or [], seen)
    builder = EnsembleBuilder(n_outputs, labels)
    for column, info in enumerate(seen):
        if info.is_categorical:
            builder.add_codes(column, numbers(info.codes, np.int32).tolist())
    trees = _TreeReader(builder, labels, n_columns)
    for index, block in enumerate(blocks):
        trees.add(_fields(block), index % n_outputs)
    is_unnamed = names == [f"Column_{j}" for j in range(n_columns)]
    derived = tuple(DerivedFeature(Operation.MASKED, (source,)) for source in trees.nonzero)
    schema = Schema(
        n_columns, None if is_unnamed else tuple(names), derived=derived, rounds_integers=True
    )
    if "average_output" in header and blocks:
        factor *= n_outputs / len(blocks)
    model = builder.model(schema, np.zeros(n_outputs), objective)
    return described(objective, _with_baseline(model, factor), **_params(objective, tail))
