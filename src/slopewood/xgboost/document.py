"""XGBoost's model document as its `Booster` sees it: the objective, the categories and dumps.

`slopewood.formats.xgboost` reads and writes the trees.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood._standins.booster import edited
from slopewood._standins.data import Categories
from slopewood._standins.settings import Params
from slopewood.errors import ModelFileError
from slopewood.estimators.loading import load_xgboost
from slopewood.formats import files
from slopewood.formats.xgboost import ubjson, writer
from slopewood.losses.base import apply_link
from slopewood.model.model import Model
from slopewood.xgboost.params import OBJECTIVES, TABLE, levels, max_step

# The section in which an objective keeps its parameters, by slopewood's loss, and their names.
_SECTIONS = {
    "squared": "reg_loss_param scale_pos_weight",
    "log": "reg_loss_param scale_pos_weight",
    "gamma": "reg_loss_param scale_pos_weight",
    "huber": "pseudo_huber_param huber_slope",
    "quantile": "quantile_loss_param quantile_alpha",
    "poisson": "poisson_regression_param max_delta_step",
    "tweedie": "tweedie_regression_param tweedie_variance_power",
    "softmax": "softmax_multiclass_param num_class",
    "aft": "aft_loss_param aft_loss_distribution aft_loss_distribution_scale",
}


def encode(found: Params, is_json: bool) -> bytes:
    """A document's bytes."""
    if is_json:
        return json.dumps(found, default=np.ndarray.tolist, ensure_ascii=False).encode()
    return ubjson.dumps(found)


def decode(contents: bytes) -> Params:
    """The reverse of `encode`."""
    files.check_limit(len(contents), files.MAX_PEER_BYTES, "bytes")
    try:
        is_binary = contents[1:2] in (b"i", b"U", b"I", b"l", b"L", b"#")
        found = ubjson.loads(contents) if is_binary else files.parse_json(contents)
        if found["learner"]["objective"]["name"] in OBJECTIVES:
            return found
    except (ValueError, TypeError, LookupError) as error:
        raise ModelFileError(f"this is not a whole model of XGBoost ({error!r:.100}).") from None
    raise ModelFileError(f"the objective {found['learner']['objective']['name']} is not supported.")


def configuration(model: Model, params: Params) -> Params:
    """The parts of a document that describe the objective and the shape of the model."""
    name = params["objective"].replace("reg:linear", "reg:squarederror")
    objective, baseline = OBJECTIVES[name], model.ensemble.baseline
    values = params | {"quantile_alpha": levels(params), "max_delta_step": max_step(params)}
    section, *names = _SECTIONS.get(objective.loss, "lambdarank_param").split()
    if not objective.has_classes and name != "binary:logitraw":
        baseline = apply_link(objective.link, 1, baseline[:, None].copy())[:, 0]
    n_classes = len(baseline) if objective.has_classes else 0
    shape = {"base_score": baseline.tolist(), "boost_from_average": 0, "num_class": n_classes}
    shape |= {
        "num_feature": model.schema.n_columns,
        "num_target": 1 if n_classes else len(baseline),
    }
    return {
        "objective": {"name": name, section: {x: str(values[x]) for x in names}},
        "learner_model_param": {x: str(value).replace(" ", "") for x, value in shape.items()},
    }


def write(model: Model, params: Params) -> Params:
    """A model's document. As in XGBoost, `base_margin` replaces its baseline."""
    ensemble = model.ensemble
    trees_only = replace(ensemble, baseline=0 * ensemble.baseline)
    schema = replace(model.schema, profile=None)
    plain = Model(schema, trees_only)
    found = writer.to_document(plain)
    if ensemble.n_trees:
        stored = found["learner"]["gradient_booster"]["model"]
        stored["iteration_indptr"] = ensemble.round_starts.tolist()
        n_parallel = ensemble.round_starts[1] // ensemble.n_outputs
        stored["gbtree_model_param"]["num_parallel_tree"] = str(n_parallel)
    found["learner"] |= configuration(model, params)
    return found


def read(found: Params) -> tuple[Any, Params, Categories]:
    """A document's estimator, whose categories are codes, its parameters, and the categories."""
    learner = found["learner"]
    objective, shape = learner["objective"], learner.get("learner_model_param", {})
    params = {
        x: y for part in objective.values() if isinstance(part, dict) for x, y in part.items()
    }
    params = {x: y for x, y in params.items() if x in TABLE.defaults and "lambdarank" not in x}
    params["objective"] = objective["name"]
    # slopewood would merge the outputs of two classes, and cut the model at its best round.
    name = "reg:squarederror" if shape.get("num_class") == "2" else objective["name"]
    attributes = learner.get("attributes", {})
    plain = learner | {
        "objective": objective | {"name": name},
        "attributes": {x: y for x, y in attributes.items() if not x.startswith("best")},
    }
    estimator = load_xgboost(found | {"learner": plain})
    booster, schema = learner["gradient_booster"], estimator.model_.schema
    params["booster"] = "gblinear" if booster["name"] == "gblinear" else "gbtree"
    named = enumerate(booster.get("gbtree", booster)["model"].get("cats", {}).get("enc", ()))
    categories = {j: [*schema.column(j).categories] for j, x in named if len(x["values"])}
    coded = {
        j: replace(schema.column(j), categories=(*range(len(x)),)) for j, x in categories.items()
    }
    schema = replace(schema, encoded={**schema.encoded, **coded})
    return edited(estimator, schema=schema), params, categories


def trees(found: Params) -> list[Params]:
    """A document's trees."""
    booster = found["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)["model"]["trees"]


def nodes(stored: Params) -> Iterator[Params]:
    """A tree's nodes as a dump has them, depth first. A split has its column's position."""
    tree = {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in stored.items()}
    positions = {node: at for at, node in enumerate(tree.get("categories_nodes", ()))}
    waiting = [(0, 0)]
    while waiting:
        index, depth = waiting.pop()
        value, cover = float(tree["split_conditions"][index]), float(tree["sum_hessian"][index])
        left, right = tree["left_children"][index], tree["right_children"][index]
        if left < 0:
            yield {"nodeid": index, "depth": depth, "leaf": value, "cover": cover}
            continue
        test: Params = {"split_condition": value, "yes": left, "no": right}
        if (at := positions.get(index)) is not None:
            first = tree["categories_segments"][at]
            listed = tree["categories"][first : first + tree["categories_sizes"][at]]
            test = {"split_condition": listed, "yes": right, "no": left}
        yield {
            **{"nodeid": index, "depth": depth, "split": tree["split_indices"][index], **test},
            "missing": left if tree["default_left"][index] else right,
            **{"gain": float(tree["loss_changes"][index]), "cover": cover},
        }
        waiting += (right, depth + 1), (left, depth + 1)


def tree_text(tree: Params, names: list[str], with_stats: bool) -> str:
    """A tree as indented lines."""
    lines = []
    for node in nodes(tree):
        test, head = node.get("split_condition"), ""
        if test is not None:
            test = f":{{{','.join(map(str, test))}}}" if isinstance(test, list) else f"<{test:.9g}"
            head = f"[{names[node['split']]}{test}] "
        shown = ["leaf", "yes", "no", "missing", *(["gain", "cover"] if with_stats else [])]
        fields = ",".join(f"{name}={node[name]:.9g}" for name in shown if name in node)
        lines.append("\t" * node["depth"] + f"{node['nodeid']}:{head}{fields}\n")
    return "".join(lines)


def tree_json(tree: Params, names: list[str], with_stats: bool) -> str:
    """A tree as nested JSON."""
    by_id = {node["nodeid"]: node for node in nodes(tree)}
    for node in by_id.values():
        if "leaf" in node:
            del node["depth"]
        else:
            node |= {
                "split": names[node["split"]],
                "children": [by_id[x] for x in sorted([node["yes"], node["no"]])],
            }
        for name in () if with_stats else ("gain", "cover"):
            node.pop(name, None)
    return json.dumps(by_id[0])


def node_rows(found: Params, names: list[str]) -> Iterator[Params]:
    """A row of `trees_to_dataframe` for each node."""
    booster = found["learner"]["gradient_booster"]
    outputs = booster.get("gbtree", booster)["model"]["tree_info"]
    for index, tree in enumerate(trees(found)):
        for node in sorted(nodes(tree), key=lambda node: node["nodeid"]):
            test, is_leaf = node.get("split_condition"), "leaf" in node
            yield {
                **{"Tree": index, "Target": int(outputs[index]), "Node": node["nodeid"]},
                "ID": f"{index}-{node['nodeid']}",
                "Feature": "Leaf" if is_leaf else names[node["split"]],
                "Split": None if isinstance(test, list) else test,
                **{
                    x.title(): None if is_leaf else f"{index}-{node[x]}"
                    for x in ("yes", "no", "missing")
                },
                **{"Gain": node["leaf" if is_leaf else "gain"], "Cover": node["cover"]},
                "Category": test if isinstance(test, list) else None,
            }
