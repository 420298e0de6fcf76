"""An ensemble as the arrays of a model file, which leave out whatever follows from the others."""

from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Records
from slopewood.model.ensemble import NODE, TERM, Ensemble, copy_records
from slopewood.model.model import require

RULE = np.dtype([(name, NODE[name]) for name in ("column", "threshold", "missing_left", "size")])
RANGE = np.dtype([(name, TERM[name]) for name in ("column", "low", "high")])
ARRAYS: dict[str, Any] = {
    "baseline": "f8",
    "rates": "f8",
    "round_starts": "i8",
    "n_splits": "i8",
    "steps": "i8",
    "rules": RULE,
    "rule_ids": "i8",
    "splits": NODE,
    "leaves": NODE,
    "categories": "i4",
    "ranges": RANGE,
    "range_ids": "i8",
    "terms": TERM,
}


def _names(dtype: np.dtype) -> list[str]:
    return list(dtype.names or ())


def tabulated(records: Records, dtype: np.dtype) -> tuple[Records, Ints]:
    """The distinct combinations of some fields, and each record's position among them."""
    names = _names(dtype)
    # Floats are compared as bits, which tell -0.0 from 0.0.
    keys = [records[name].view(f"i{dtype[name].itemsize}") for name in reversed(names)]
    order = np.lexsort(keys)
    is_first = np.arange(len(order)) == 0
    for key in keys:
        is_first[1:] |= np.diff(key[order]) != 0
    positions = np.empty(len(order), np.int64)
    positions[order] = is_first.cumsum() - 1
    return records[names][order[is_first]].astype(dtype), positions


def _moved_to_table(records: Records, dtype: np.dtype) -> tuple[Records, Ints]:
    table, positions = tabulated(records, dtype)
    records[_names(dtype)] = 0
    return table, positions


def _list_starts(nodes: Records, roots: Ints) -> tuple[Ints, Ints]:
    """Where each tree's categories and terms begin, and each node's `first` if it has a list."""
    is_leaf = nodes["left"] == 0
    sizes = np.zeros((len(nodes) + 1, 2), np.int64)
    sizes[1:] = nodes["size"][:, None] * np.column_stack([~is_leaf, is_leaf])
    before = sizes.cumsum(axis=0)
    within = before[:-1] - before[roots[:-1]].repeat(np.diff(roots), axis=0)
    return before[roots], np.where(is_leaf, within[:, 1], within[:, 0]) * (nodes["size"] > 0)


def to_arrays(ensemble: Ensemble) -> dict[str, Array]:
    """The `ARRAYS` of an ensemble."""
    nodes, terms = copy_records(ensemble.nodes), copy_records(ensemble.terms)
    roots = ensemble.starts[:, 0]
    nodes["first"] -= _list_starts(nodes, roots)[1]
    n_splits = np.diff(roots) // 2
    # In the order of their children, a symmetric tree's splits come level by level.
    parents = np.flatnonzero(nodes["left"])
    parents = parents[np.argsort(nodes["left"][parents] + roots[:-1].repeat(n_splits))]
    splits, leaves = nodes[parents], nodes[nodes["left"] == 0]
    splits["left"] = 0
    rules, rule_ids = _moved_to_table(splits, RULE)
    ranges, range_ids = _moved_to_table(terms, RANGE)
    return {
        "baseline": ensemble.baseline,
        "rates": ensemble.rates,
        "round_starts": ensemble.round_starts,
        "n_splits": n_splits,
        "steps": np.diff(parents, prepend=0),
        "rules": rules,
        "rule_ids": rule_ids,
        "splits": splits,
        "leaves": leaves,
        "categories": ensemble.categories,
        "ranges": ranges,
        "range_ids": range_ids,
        "terms": terms,
    }


def from_arrays(arrays: dict[str, Array]) -> Ensemble:
    """The reverse of `to_arrays`. The result is not safe to use until it has been checked."""
    n_splits, splits, terms = arrays["n_splits"], arrays["splits"], arrays["terms"]
    require((n_splits >= 0) & (n_splits <= len(splits)), "bad tree offsets")
    require(n_splits.sum() == len(splits) == len(arrays["steps"]), "bad tree offsets")
    splits[_names(RULE)] = arrays["rules"][arrays["rule_ids"]]
    terms[_names(RANGE)] = arrays["ranges"][arrays["range_ids"]]
    roots = np.append(0, np.cumsum(2 * n_splits + 1))
    splits["left"] = (
        2 * (np.arange(len(splits)) - (n_splits.cumsum() - n_splits).repeat(n_splits)) + 1
    )
    nodes = np.zeros(roots[-1], NODE)
    nodes[arrays["steps"].cumsum()] = splits
    nodes[nodes["left"] == 0] = arrays["leaves"]
    lists, first = _list_starts(nodes, roots)
    nodes["first"] += first
    starts = np.column_stack([roots, lists])
    baseline, categories = arrays["baseline"], arrays["categories"]
    return Ensemble(
        baseline, nodes, categories, terms, starts, arrays["rates"], arrays["round_starts"]
    )
