"""Building a model from XGBoost's or LightGBM's trees, whatever their node order and codes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.formats.files import MAX_ENTRIES, MAX_TREES, check_limit
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, Ensemble, Tree, copy_records
from slopewood.model.model import Link, Model, require
from slopewood.model.schema import Column, ColumnKind, Label, Schema


class ImportedObjective(NamedTuple):
    """The estimator that stands for another library's objective."""

    kind: str
    loss: str
    link: Link = Link.IDENTITY


@dataclass
class ImportedTree:
    """A tree as its file lists it, root first. The nodes lack `left`, `first` and `size`."""

    nodes: Records
    children: Ints  # (nodes, 2); negative in a leaf
    codes: dict[int, Array] = field(default_factory=dict)  # by node: the categories that go right
    terms: dict[int, Records] = field(default_factory=dict)
    rate: float = 1.0


def numbers(values: Any, dtype: type, size: int | None = None) -> Array:
    """A flat list of numbers, of a known length."""
    array: Array = np.array(values, dtype)
    if array.ndim != 1 or size not in (None, len(array)):
        raise ValueError("a list of the wrong length")
    return array


def _breadth_first(children: list[list[int]]) -> list[int]:
    """The nodes that the root reaches, with each pair of children side by side."""
    order = [0]
    for index in order:
        if children[index][0] >= 0:
            order += children[index]
            if len(order) > len(children):
                break
    require(len(set(order)) == len(order) and min(order) == 0, "a tree that is not one")
    return order


def _fill_splits(nodes: Records) -> None:
    """Give each split the mean of its leaves, and their weight if it has none."""
    values = nodes["value"].tolist()
    weights = nodes["hess_sum"].tolist()
    for index, left in reversed(list(enumerate(nodes["left"].tolist()))):
        if left:
            total = weights[left] + weights[left + 1]
            share = min(max(0.0, weights[left] / total), 1.0) if total > 0 else 0.5
            values[index] = share * values[left] + (1 - share) * values[left + 1]
            weights[index] = weights[index] or total
    nodes["value"] = values
    nodes["hess_sum"] = weights


class EnsembleBuilder:
    """Collects trees, output by output. `labels` has the categories that the file names."""

    def __init__(self, n_outputs: int, labels: dict[int, Sequence[Label]]) -> None:
        require(n_outputs > 0, "no outputs")
        check_limit(n_outputs, MAX_TREES, "outputs")
        self._outputs: list[list[Tree]] = [[] for _ in range(n_outputs)]
        self._labels = labels
        self._n_trees = 0
        self._n_entries = 0
        self._codes: dict[int, set[int]] = {}  # of the columns whose categories have no names

    def reserve(self, n_entries: int) -> None:
        """Count nodes or categories against the limit, before memory is allocated for them."""
        self._n_entries += n_entries
        check_limit(self._n_entries, MAX_ENTRIES, "nodes and listed categories")

    def add_codes(self, column: int, codes: Iterable[int]) -> None:
        """Note that a column is categorical, and has these codes."""
        if column not in self._labels:
            self._codes.setdefault(column, set()).update(codes)

    def add(self, listed: ImportedTree, outputs: Sequence[int], values: Floats) -> None:
        """Add a tree to each of some outputs. `values` is (nodes, outputs)."""
        self._n_trees += len(outputs)
        check_limit(self._n_trees, MAX_TREES, "trees")
        require(0 <= min(outputs) <= max(outputs) < len(self._outputs), "an unknown output")
        order = _breadth_first(listed.children.tolist())
        nodes = listed.nodes.view(f"V{listed.nodes.itemsize}")[order].view(listed.nodes.dtype)
        is_split = listed.children[order, 0] >= 0
        nodes["left"][is_split] = 1 + 2 * np.arange(is_split.sum())
        for name in "column", "threshold":
            nodes[name][~is_split] = 0
        categories = _gather(nodes, is_split, order, listed.codes, NO_CATEGORIES)
        terms = _gather(nodes, ~is_split, order, listed.terms, NO_TERMS)
        for node in np.flatnonzero(is_split).tolist() if listed.codes else ():
            if (codes := listed.codes.get(order[node])) is not None:
                self.add_codes(int(nodes["column"][node]), codes.tolist())
                nodes["threshold"][node] = 0.0 if len(codes) else np.inf
        self.reserve(len(outputs) * (len(nodes) + len(categories)))
        for output, output_values in zip(outputs, values[order].T, strict=True):
            nodes = copy_records(nodes)
            nodes["value"] = output_values
            _fill_splits(nodes)
            self._outputs[output].append(Tree(nodes, categories, terms, listed.rate))

    def model(
        self, schema: Schema, baseline: Floats, objective: ImportedObjective, n_parallel: int = 1
    ) -> Model:
        """The model. A round has `n_parallel` trees for each output."""
        require(
            len({len(trees) for trees in self._outputs}) == 1 and n_parallel > 0, "a partial round"
        )
        if (
            objective.kind == "BoostClassifier"
            and objective.link is Link.SOFTMAX
            and len(baseline) == 2
        ):
            # Two classes have one margin here: the second one's minus the first one's.
            pairs = zip(*self._outputs, strict=True)
            self._outputs = [[tree for one, two in pairs for tree in (one.scaled(-1), two)]]
            return self.model(
                schema, np.diff(baseline), objective._replace(link=Link.LOGIT), 2 * n_parallel
            )
        trees = [tree for by_output in zip(*self._outputs, strict=True) for tree in by_output]
        size = n_parallel * len(baseline)
        ensemble = Ensemble.of(baseline, [trees[i : i + size] for i in range(0, len(trees), size)])
        labels = {column: sorted(codes) for column, codes in self._codes.items()}
        _renumber(ensemble, labels)
        encoded = {
            j: Column(ColumnKind.CATEGORIES, tuple(x)) for j, x in (self._labels | labels).items()
        }
        for index, column in encoded.items():
            is_distinct = len(column.codes) == len(column.categories)
            is_plain = all(type(label) in (str, int, float, bool) for label in column.categories)
            require(0 <= index < schema.n_columns and is_distinct and is_plain, "bad categories")
        names = schema.names or ()
        require(0 < schema.n_columns < 2**31, "a bad number of columns")
        require(all(type(name) is str for name in names), "bad names")
        require(not names or len(set(names)) == len(names) == schema.n_columns, "bad names")
        classes = np.arange(max(2, len(baseline))) if objective.kind == "BoostClassifier" else None
        ensemble = replace(ensemble, rates=np.abs(ensemble.rates))
        return Model(replace(schema, encoded=encoded), ensemble, classes, link=objective.link)


def _gather(
    nodes: Records, is_owner: Array, order: list[int], lists: dict[int, Array], empty: Array
) -> Array:
    """Join some nodes' lists in their new order, and point the nodes to them."""
    if not lists:
        return empty
    owners = np.flatnonzero(is_owner)
    parts = [lists.get(order[node], empty) for node in owners.tolist()]
    sizes = np.array([*map(len, parts)], np.int64)
    nodes["size"][owners] = sizes
    nodes["first"][owners] = sizes.cumsum() - sizes
    return np.concatenate([empty, *parts], dtype=empty.dtype, casting="same_kind")


def _renumber(ensemble: Ensemble, labels: dict[int, list[int]]) -> None:
    """Where a file's codes are the categories themselves, replace them by their positions."""
    splits = ensemble.nodes[ensemble.nodes["left"] > 0]
    columns = splits["column"].astype(np.int64).repeat(splits["size"])
    known = np.array([(j << 32) + code for j in sorted(labels) for code in labels[j]], np.int64)
    is_coded = np.isin(columns, [*labels])
    firsts = columns[is_coded] << 32
    found = np.searchsorted(known, firsts + ensemble.categories[is_coded])
    ensemble.categories[is_coded] = found - np.searchsorted(known, firsts - 2**31)


def described(
    objective: ImportedObjective, model: Model, **params: Any
) -> tuple[Model, dict[str, Any]]:
    """A model with its estimator's description, as `native.parse` returns them."""
    params |= {"loss": objective.loss, "n_estimators": max(model.ensemble.n_rounds, 1)}
    return model, {"class": objective.kind, "params": params, "evals_result": []}
