"""LightGBM's text format as its `Booster` sees it: parameters, categories and dumps.

`slopewood.formats.lightgbm` reads and writes the trees.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood._standins.booster import load_bytes, quietly
from slopewood._standins.data import Categories
from slopewood._standins.settings import Params
from slopewood.errors import ModelFileError
from slopewood.formats.lightgbm import reader, writer
from slopewood.formats.tree_export import peer_labels
from slopewood.lightgbm.params import OBJECTIVE_NAMES, TABLE
from slopewood.model.model import Model

_FRAME_MARK = "\npandas_categorical:"
_OBJECTIVE = re.compile(r"^objective=(.*)$", re.MULTILINE)
_OPTIONS = {
    "binary": " sigmoid:1",
    "multiclass": " num_class:{num_class}",
    "multiclassova": " num_class:{num_class} sigmoid:1",
}


def feature_names(names: list[str] | None, n_columns: int) -> list[str]:
    """The columns' names as LightGBM gives them."""
    return [x.replace(" ", "_") for x in names or [f"Column_{j}" for j in range(n_columns)]]


def write(model: Model, params: Params, categories: Categories, lists: list[list[Any]]) -> str:
    """The file of a model whose categories are codes."""
    for j, labels in peer_labels(model.schema).items():
        if labels != [*range(len(labels))]:
            raise ModelFileError.of(
                "codes of 65,536 or more cannot be saved; give column {column} the category type.",
                column=model.schema.name(j),
            )
    # Without a profile, the writer sends unlisted codes the way of missing values.
    model = replace(model, schema=replace(model.schema, profile=None))
    body = quietly(writer.to_bytes, model).decode().rpartition(_FRAME_MARK)[0]
    # Readers find the columns of ordered categories by their range.
    start, infos, end = re.split("(?<=\nfeature_infos=)(.*)", body, maxsplit=1)
    ranges = (
        f"[0:{len(categories[j]) - 1}]" if j in categories and info[0] == "[" else info
        for j, info in enumerate(infos.split())
    )
    body, name = start + " ".join(ranges) + end, params["objective"]
    body = _OBJECTIVE.sub(f"objective={name}{_OPTIONS.get(name, '').format(**params)}", body, 1)
    plain = {
        x: +y if isinstance(y, bool) else y
        for x, y in params.items()
        if TABLE.defaults[x] is not None
    }
    listed = "".join(f"[{name}: {value}]\n" for name, value in plain.items())
    return f"{body}\nparameters:\n{listed}\nend of parameters\n{_FRAME_MARK}{json.dumps(lists)}\n"


def read(text: str) -> tuple[Any, Params, list[list[Any]]]:
    """A file's estimator, its parameters, and the categories of its frame."""
    name, *options = (found[1] if (found := _OBJECTIVE.search(text)) else "custom").split()
    is_pair = name == "multiclass" and options == ["num_class:2"]  # slopewood would merge the two
    text = _OBJECTIVE.sub("objective=custom", text, 1) if is_pair else text
    body, has_mark, tail = text.rpartition(_FRAME_MARK)
    estimator = load_bytes((f"{body}\n" if has_mark else text).encode())
    try:
        categories = (json.loads(tail) if has_mark else None) or []
    except ValueError:
        raise ModelFileError("the model's pandas_categorical is corrupt or truncated.") from None
    params: Params = {}
    for key, value in re.findall(r"^\[(\w+): (.+)\]$", text, re.MULTILINE):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
        params[key] = value
    n_outputs = estimator.model_.ensemble.n_outputs
    params |= {"objective": OBJECTIVE_NAMES[name], "num_class": n_outputs}
    return estimator, params, categories


def _fields(block: str) -> dict[str, Any]:
    return dict(line.partition("=")[::2] for line in block.splitlines() if "=" in line)


def trees(text: str) -> list[dict[str, Any]]:
    """Each tree's fields, as arrays."""
    blocks = text.partition("end of trees")[0].split("\nTree=")[1:]
    return [{x: np.array(y.split(), float) for x, y in _fields(block).items()} for block in blocks]


def _node(tree: dict[str, Any], index: int) -> Params:
    """A split and all below it, or the leaf of a negative index."""
    kind, at = ("leaf", ~index) if index < 0 else ("internal", index)
    node: Params = {"leaf_index" if index < 0 else "split_index": at}
    for name, type_ in ("value", float), ("weight", float), ("count", int):
        values = tree.get(f"{kind}_{name}", ())
        node[f"{kind}_{name}"] = type_(values[at] if len(values) else 0)
    if index < 0:
        return node
    flags, threshold = int(tree["decision_type"][at]), tree["threshold"][at].item()
    if flags & reader.CATEGORICAL:
        first, stop = tree["cat_boundaries"][int(threshold) :][:2].astype(int)
        words = tree["cat_threshold"][first:stop].astype("<u4").view(np.uint8)
        threshold = "||".join(map(str, np.flatnonzero(np.unpackbits(words, bitorder="little"))))
    return node | {
        "split_feature": int(tree["split_feature"][at]),
        "split_gain": tree["split_gain"][at].item(),
        "threshold": threshold,
        "decision_type": "==" if flags & reader.CATEGORICAL else "<=",
        "default_left": bool(flags & reader.DEFAULT_LEFT),
        "missing_type": ("None", "Zero", "NaN")[flags >> 2],
        **{side: _node(tree, int(tree[side][at])) for side in ("left_child", "right_child")},
    }


def dump(text: str) -> Params:
    """A file as `dump_model` gives it."""
    header = _fields(text.partition("\nTree=")[0])
    found: Params = {x: int(y) if y.isdecimal() else y for x, y in header.items()}
    del found["feature_infos"], found["tree_sizes"]
    found |= {"name": "tree", "feature_names": header["feature_names"].split(" ")}
    found["average_output"] = "\naverage_output" in text
    found["tree_info"] = [
        {
            "tree_index": index,
            "num_leaves": len(tree["leaf_value"]),
            "num_cat": int(*tree["num_cat"]),
        }
        | {"shrinkage": tree["shrinkage"].item()}
        | {"tree_structure": _node(tree, 0 if len(tree["leaf_value"]) > 1 else -1)}
        for index, tree in enumerate(trees(text))
    ]
    _, has_mark, tail = text.rpartition(_FRAME_MARK)
    return found | {"pandas_categorical": json.loads(tail) if has_mark else None}


def node_rows(model: Params) -> Iterator[Params]:
    """A row of `trees_to_dataframe` for each node of a dump."""

    def name(tree: int, node: Params) -> str:
        is_leaf = "leaf_index" in node
        return f"{tree}-L{node['leaf_index']}" if is_leaf else f"{tree}-S{node['split_index']}"

    def rows(tree: int, node: Params, depth: int, parent: str | None) -> Iterator[Params]:
        is_split, kind = ("split_index" in node), "internal" if "split_index" in node else "leaf"
        sides = ("left_child", "right_child")
        yield {
            **{"tree_index": tree, "node_depth": depth, "node_index": name(tree, node)},
            **{side: name(tree, node[side]) if is_split else None for side in sides},
            "parent_index": parent,
            "split_feature": model["feature_names"][node["split_feature"]] if is_split else None,
            **{key: node.get(key) for key in ("split_gain", "threshold", "decision_type")},
            "missing_direction": ("right", "left")[node["default_left"]] if is_split else None,
            "missing_type": node.get("missing_type"),
            **{key: node[f"{kind}_{key}"] for key in ("value", "weight", "count")},
        }
        for side in sides if is_split else ():
            yield from rows(tree, node[side], depth + 1, name(tree, node))

    for tree in model["tree_info"]:
        yield from rows(tree["tree_index"], tree["tree_structure"], 1, None)
