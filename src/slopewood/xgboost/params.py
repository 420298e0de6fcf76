"""XGBoost's parameters, objectives and metrics, and what they are in slopewood."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._standins import objectives
from slopewood._standins.objectives import BindMetric, Objective, mean_of, ours
from slopewood._standins.settings import Params, ParamTable, as_list
from slopewood.errors import ParameterError
from slopewood.losses.base import Labels, Loss
from slopewood.losses.classification import Softmax
from slopewood.losses.regression import Quantile
from slopewood.losses.survival import Cox, FailureTime
from slopewood.metrics import curves, formulas
from slopewood.model.schema import Schema, find_columns


def _squared_log(y: Floats, margin: Floats, _: Params) -> tuple[Floats, Floats]:
    shifted = np.maximum(margin + 1, 1e-6)
    error = np.log(shifted) - np.log1p(y)
    return error / shifted, np.maximum((1 - error) / shifted**2, 1e-6)


def _pseudo_huber(y: Floats, margin: Floats, params: Params) -> tuple[Floats, Floats]:
    root = np.hypot(1, (margin - y) / params["huber_slope"])
    return (margin - y) / root, root**-3


def _hinge(y: Floats, margin: Floats, _: Params) -> tuple[Floats, Floats]:
    is_active = (2 * y - 1) * margin < 1
    return (1 - 2 * y) * is_active, np.maximum(is_active, 1e-16)


def levels(params: Params) -> list[float]:
    """The quantile levels."""
    return [*map(float, as_list(params["quantile_alpha"]))]


def with_gains(y: Floats, params: Params) -> Floats:
    """The relevance whose gain in slopewood, 2 ** relevance - 1, is XGBoost's."""
    return y if params["ndcg_exp_gain"] else np.log2(y + 1)


def _aft(params: Params) -> Loss:
    return FailureTime(params["aft_loss_distribution"], params["aft_loss_distribution_scale"])


def _quantile(labels: Labels, params: Params, _: Any) -> Any:
    score = formulas.asymmetric_error(1)(labels, Quantile(tuple(levels(params) or [0.5])), None)
    return lambda p: score(np.atleast_2d(p.T))


def _ndcg(labels: Labels, params: Params, cutoff: Any) -> Any:
    graded = replace(labels, y=with_gains(labels.y, params))
    return ours(formulas.ranking("ndcg", 2**31))(graded, params, cutoff)


def _auc(area: Any) -> BindMetric:
    def bind(labels: Labels, params: Params, _: Any) -> Any:
        if labels.group is not None and labels.group.any():
            raise ParameterError.of("{eval_metric:'auc'} by query is not supported.")
        loss = (lambda p: Softmax(n_targets=p["num_class"])) if params["num_class"] > 1 else None
        return ours(formulas.auc(area), loss=loss)(labels, params, None)

    return bind


OBJECTIVES = {
    "reg:squarederror": Objective("squared", "rmse"),
    "reg:squaredlogerror": Objective("squared", "rmsle", _squared_log),
    "reg:pseudohubererror": Objective("huber", "mphe", _pseudo_huber),
    "reg:absoluteerror": Objective("absolute", "mae"),
    "reg:quantileerror": Objective("quantile", "quantile"),
    "reg:logistic": Objective("log", "rmse"),
    "count:poisson": Objective(
        "poisson", "poisson-nloglik", lambda y, m, p: objectives.poisson(y, m, max_step(p))
    ),
    "reg:gamma": Objective("gamma", "gamma-deviance", lambda y, m, _: objectives.tweedie(y, m, 2)),
    "reg:tweedie": Objective(
        "tweedie",
        "tweedie-nloglik@{tweedie_variance_power:g}",
        lambda y, m, p: objectives.tweedie(y, m, p["tweedie_variance_power"]),
    ),
    "binary:logistic": Objective("log", "logloss"),
    "binary:logitraw": Objective("log", "logloss"),
    "binary:hinge": Objective("squared", "error", _hinge),
    "multi:softprob": Objective("softmax", "mlogloss", has_classes=True),
    "multi:softmax": Objective("softmax", "mlogloss", has_classes=True),
    "rank:ndcg": Objective("ndcg", "ndcg@{lambdarank_num_pair_per_sample}"),
    "rank:map": Objective("map", "map@{lambdarank_num_pair_per_sample}"),
    "rank:pairwise": Objective("pairwise", "ndcg@{lambdarank_num_pair_per_sample}"),
    "survival:cox": Objective("cox", "cox-nloglik"),
    "survival:aft": Objective("aft", "aft-nloglik"),
}
OBJECTIVES["reg:linear"] = OBJECTIVES["reg:squarederror"]
METRICS: dict[str, BindMetric] = {
    "rmse": ours(formulas.rmse),
    "rmsle": ours(formulas.rmsle),
    "mae": ours(formulas.mae),
    "mape": ours(formulas.mape),
    "mphe": ours(formulas.pseudo_huber, "huber_slope"),
    "quantile": _quantile,
    "poisson-nloglik": ours(formulas.poisson),
    "gamma-nloglik": ours(formulas.gamma),
    "gamma-deviance": ours(formulas.deviance(2)),
    "tweedie-nloglik": ours(formulas.tweedie, "tweedie_variance_power"),
    "logloss": ours(formulas.log_loss),
    "error": ours(formulas.error),
    "mlogloss": objectives.multiclass_log_loss,
    "merror": mean_of(lambda y, p, _: p.argmax(axis=1) != y),
    "auc": _auc(curves.roc_auc),
    "aucpr": _auc(curves.pr_auc),
    "ndcg": _ndcg,
    "map": ours(formulas.ranking("map", 2**31)),
    "pre": ours(formulas.ranking("pre", 32)),
    "cox-nloglik": ours(formulas.cox_log_loss, loss=lambda _: Cox()),
    "aft-nloglik": ours(formulas.aft_log_loss, loss=_aft),
    "interval-regression-accuracy": ours(formulas.interval_accuracy, loss=_aft),
}
_SPLITS = {"exact": "exact", "approx": "approx"}

# fmt: off
TABLE = ParamTable(
    "XGBoost",
    defaults={
        "objective": "reg:squarederror", "booster": "gbtree", "tree_method": "auto",
        "learning_rate": 0.3, "max_depth": 6, "max_leaves": 0, "grow_policy": "depthwise",
        "min_child_weight": 1.0, "min_split_loss": 0.0, "reg_lambda": 1.0, "reg_alpha": 0.0,
        "max_delta_step": None, "max_bin": 256, "subsample": 1.0, "sampling_method": "uniform",
        "colsample_bytree": 1.0, "colsample_bylevel": 1.0, "colsample_bynode": 1.0,
        "num_parallel_tree": 1, "multi_strategy": "one_output_per_tree",
        "monotone_constraints": None, "interaction_constraints": None,
        "rate_drop": 0.0, "skip_drop": 0.0, "one_drop": False,
        "base_score": None, "boost_from_average": True, "scale_pos_weight": 1.0, "num_class": 0,
        "huber_slope": 1.0, "quantile_alpha": None, "tweedie_variance_power": 1.5,
        "aft_loss_distribution": "normal", "aft_loss_distribution_scale": 1.0,
        "lambdarank_num_pair_per_sample": 32, "ndcg_exp_gain": True,
        "eval_metric": None, "disable_default_eval_metric": False,
        "nthread": 0, "device": "cpu", "seed": 0, "updater": "shotgun",
    },
    choices={
        "objective": OBJECTIVES,
        "eval_metric": METRICS,
        "booster": ("gbtree", "dart", "gblinear"),
        "tree_method": ("auto", "hist", "gpu_hist", *_SPLITS),
        "grow_policy": ("depthwise", "lossguide"),
        "sampling_method": ("uniform", "gradient_based"),
        "multi_strategy": ("one_output_per_tree", "multi_output_tree"),
        "device": ("cpu", "cuda", "cuda:0", "gpu", "gpu:0"),
        "updater": ("shotgun", "coord_descent", "grow_quantile_histmaker"),
    },
    fixed={
        "max_cat_to_onehot": 4, "max_cat_threshold": 64, "process_type": "default",
        "refresh_leaf": True, "sample_type": "uniform", "normalize_type": "tree",
        "feature_selector": "cyclic", "top_k": 0, "lambdarank_pair_method": "topk",
        "lambdarank_unbiased": False, "lambdarank_bias_norm": 1.0, "lambdarank_normalization": True,
        "lambdarank_score_normalization": True, "expectile_alpha": None,
    },
    harmless="""
        verbosity validate_parameters predictor gpu_id use_rmm max_cached_hist_node
        seed_per_iteration single_precision_histogram sparse_threshold num_feature num_target
    """,
    aliases="""\
        learning_rate eta
        min_split_loss gamma
        reg_lambda lambda
        reg_alpha alpha
        nthread n_jobs
        seed random_state""",
    peer_names={
        "min_child_weight": "min_child_weight", "min_gain": "min_split_loss",
        "reg_lambda": "reg_lambda", "reg_alpha": "reg_alpha", "subsample": "subsample",
        "colsample": "colsample_bytree", "colsample_bylevel": "colsample_bylevel",
        "colsample_bynode": "colsample_bynode", "n_parallel_trees": "num_parallel_tree",
        "drop_rate": "rate_drop", "skip_drop": "skip_drop", "one_drop": "one_drop",
        "rank_cutoff": "lambdarank_num_pair_per_sample", "quantile": "quantile_alpha",
        "aft_distribution": "aft_loss_distribution", "aft_scale": "aft_loss_distribution_scale",
        "max_bins": "max_bin", "n_jobs": "nthread",
        "y": "label", "sample_weight": "weight", "start_margin": "base_margin",
    },
)
# fmt: on
LINEAR_DEFAULTS = {"learning_rate": 0.5, "reg_lambda": 0.0}


def max_step(params: Params) -> float:
    """`max_delta_step`, whose default depends on the objective."""
    default = 0.7 if params["objective"] == "count:poisson" else 0.0
    return default if params["max_delta_step"] is None else float(params["max_delta_step"])


def listed_metrics(params: Params, default: str) -> Iterator[tuple[str, BindMetric, Any]]:
    """Each metric's name, its formula and the number after its @."""
    defaults = [] if params["disable_default_eval_metric"] else [default.format(**params)]
    for name in dict.fromkeys(as_list(params["eval_metric"]) or defaults):
        stem, _, number = name.partition("@")
        if number.endswith("-"):
            raise ParameterError.of("{eval_metric:{!r}} is not supported.", name)
        yield name, METRICS[stem], float(number) if number else None


def _constraints(params: Params, columns: Schema) -> Params:
    signs, groups = params["monotone_constraints"], params["interaction_constraints"]
    if isinstance(signs, Mapping):
        signs = {find_columns(columns, x, "monotone_constraints")[0]: y for x, y in signs.items()}
    else:
        signs = dict(enumerate(map(int, as_list(signs))))
    groups = json.loads(groups or "[]") if isinstance(groups, str) else groups
    return {
        "monotone_constraints": signs if any(signs.values()) else None,
        "interaction_constraints": [
            find_columns(columns, group, "interaction_constraints") for group in groups or ()
        ]
        or None,
    }


def _tree_settings(params: Params, columns: Schema) -> Params:
    found = TABLE.renamed(params, "min_child_weight min_gain reg_lambda reg_alpha subsample")
    found |= TABLE.renamed(params, "colsample colsample_bylevel colsample_bynode n_parallel_trees")
    found |= _constraints(params, columns) | {
        "growth": "leafwise" if params["grow_policy"] == "lossguide" else "depthwise",
        "max_depth": params["max_depth"] or None,
        "max_leaves": params["max_leaves"] or None,
        "max_delta_step": max_step(params) or None,
        "splits": _SPLITS.get(params["tree_method"], "histogram"),
        "vector_leaves": params["multi_strategy"] == "multi_output_tree",
    }
    if found["splits"] != "exact":  # one of 256 bins is needed for missing values
        found["max_bins"] = 255 if params["max_bin"] == 256 else params["max_bin"]
    if params["sampling_method"] == "gradient_based" and params["subsample"] < 1:
        found["sampling"] = "gradient"
    if params["rate_drop"] or params["one_drop"]:
        found |= TABLE.renamed(params, "drop_rate skip_drop one_drop") | {"booster": "dart"}
    return found


def settings(params: Params, columns: Schema, total_weight: float) -> Params:
    """The parameters of slopewood's estimator, other than its loss."""
    if params["booster"] == "gblinear":  # its penalties are for each unit of weight
        found: Params = {name: params[name] * total_weight for name in ("reg_lambda", "reg_alpha")}
        found |= {"booster": "linear", "linear_guard": False}
    else:
        found = _tree_settings(params, columns)
    is_on_gpu = params["device"] != "cpu" or params["tree_method"] == "gpu_hist"
    found |= {"random_state": params["seed"] % 2**63, "device": "cuda" if is_on_gpu else "cpu"}
    objective = OBJECTIVES[params["objective"]]
    if objective.loss in ("absolute", "quantile") and params["booster"] != "gblinear":
        found["leaf_refit"] = False  # from version 3.4, XGBoost keeps the Newton steps
    if objective.loss == "quantile":
        return found | {
            "quantile": levels(params) if len(levels(params)) != 1 else levels(params)[0]
        }
    own = "aft_distribution aft_scale" if objective.loss == "aft" else ""
    return found | TABLE.renamed(params, "rank_cutoff" if objective.is_ranking else own)
