"""LightGBM's parameters, objectives and metrics, and what they are in slopewood."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._standins import objectives
from slopewood._standins.objectives import BindMetric, Objective, mean_of, of_true_class, ours
from slopewood._standins.settings import Params, ParamTable, as_list
from slopewood.metrics import curves, formulas


def _fair(y: Floats, margin: Floats, params: Params) -> tuple[Floats, Floats]:
    damping = params["fair_c"] / (abs(margin - y) + params["fair_c"])
    return (margin - y) * damping, damping**2


def _huber_loss(y: Floats, predicted: Floats, params: Params) -> Floats:
    inner = np.minimum(abs(predicted - y), params["alpha"])
    return inner * (abs(predicted - y) - inner / 2)


def _fair_loss(y: Floats, predicted: Floats, params: Params) -> Floats:
    size = abs(predicted - y) / params["fair_c"]
    return params["fair_c"] ** 2 * (size - np.log1p(size))


def _multi_error(y: Floats, probabilities: Floats, params: Params) -> Any:
    n_as_high = (probabilities >= of_true_class(y, probabilities)[:, None]).sum(axis=1)
    return n_as_high > params["multi_error_top_k"]


def _average_precision(labels: Any, *_: Any) -> Any:
    from sklearn.metrics import average_precision_score

    return lambda p: average_precision_score(labels.y[0], p, sample_weight=labels.weight)


def _r2(labels: Any, *_: Any) -> Any:
    y, mean = labels.y[0], labels.allreduce_mean
    return lambda p: float(1 - mean((y - p) ** 2) / mean((y - mean(y)) ** 2))


def _gamma_deviance(labels: Any, params: Params, _: Any) -> Any:
    """LightGBM reports the sum over the rows, not the mean."""
    mean = ours(formulas.deviance(2))(labels, params, None)
    total_weight = len(labels) if labels.weight is None else float(labels.weight.sum())
    return lambda p: total_weight * mean(p)


def with_gains(y: Floats, params: Params) -> Floats:
    """The relevance whose gain in slopewood, 2 ** relevance - 1, is the one in `label_gain`."""
    gains = np.array(as_list(params["label_gain"]), float)
    return np.log2(gains[y.astype(np.intp)] + 1) if len(gains) else y


def _ndcg(labels: Any, params: Params, cutoff: Any) -> Any:
    graded = type(labels)(with_gains(labels.y, params), None, labels.group)
    return ours(formulas.ranking("ndcg", 1))(graded, params, cutoff)


OBJECTIVES = {
    "regression": Objective("squared", "l2"),
    "regression_l1": Objective("absolute", "l1"),
    "mape": Objective("absolute", "mape"),
    "quantile": Objective("quantile", "quantile"),
    "huber": Objective(
        "huber", "huber", lambda y, m, p: ((m - y).clip(-p["alpha"], p["alpha"]), 1)
    ),
    "fair": Objective("huber", "fair", _fair),
    "poisson": Objective(
        "poisson", "poisson", lambda y, m, p: objectives.poisson(y, m, p["poisson_max_delta_step"])
    ),
    "gamma": Objective("gamma", "gamma", lambda y, m, _: objectives.tweedie(y, m, 2)),
    "tweedie": Objective(
        "tweedie", "tweedie", lambda y, m, p: objectives.tweedie(y, m, p["tweedie_variance_power"])
    ),
    "binary": Objective("log", "binary_logloss"),
    "cross_entropy": Objective("log", "cross_entropy"),
    "multiclass": Objective("softmax", "multi_logloss", has_classes=True),
    "multiclassova": Objective("log", "multi_logloss", has_classes=True),
    "lambdarank": Objective("ndcg", "ndcg"),
    "rank_xendcg": Objective("xe_ndcg", "ndcg"),
    "custom": Objective("squared", "custom"),
}
METRICS: dict[str, BindMetric] = {
    "l2": mean_of(lambda y, p, _: (y - p) ** 2),
    "l1": ours(formulas.mae),
    "rmse": ours(formulas.rmse),
    "quantile": ours(formulas.asymmetric_error(1), "alpha"),
    "mape": mean_of(lambda y, p, _: abs(y - p) / np.maximum(abs(y), 1)),
    "huber": mean_of(_huber_loss),
    "fair": mean_of(_fair_loss),
    "poisson": mean_of(lambda y, p, _: p.clip(1e-10) - y * np.log(p.clip(1e-10))),
    "gamma": ours(formulas.gamma),
    "gamma_deviance": _gamma_deviance,
    "tweedie": ours(formulas.tweedie, "tweedie_variance_power"),
    "r2": _r2,
    "binary_logloss": ours(formulas.log_loss),
    "cross_entropy": ours(formulas.log_loss),
    "binary_error": ours(formulas.error),
    "auc": ours(formulas.auc(curves.roc_auc)),
    "average_precision": _average_precision,
    "multi_logloss": objectives.multiclass_log_loss,
    "multi_error": mean_of(_multi_error),
    "ndcg": _ndcg,
    "map": ours(formulas.ranking("map", 1)),
}
MAXIMISED = ("auc", "average_precision", "ndcg", "map", "r2")
_SYNONYMS = {
    "regression": "regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse",
    "regression_l1": "l1 mean_absolute_error mae",
    "mape": "mean_absolute_percentage_error",
    "multiclass": "softmax",
    "multiclassova": "multiclass_ova ova ovr",
    "cross_entropy": "xentropy",
    "rank_xendcg": "xendcg xe_ndcg xe_ndcg_mart xendcg_mart",
    "custom": "none null na",
}
OBJECTIVE_NAMES = {x: name for name in OBJECTIVES for x in [name, *_SYNONYMS.get(name, "").split()]}
# An objective's name also stands for its metric.
_METRIC_NAMES = {name: OBJECTIVES[main].metric for name, main in OBJECTIVE_NAMES.items()}
_METRIC_NAMES |= {name: name for name in METRICS}
_METRIC_NAMES |= {"l2_root": "rmse", "root_mean_squared_error": "rmse"}
_METRIC_NAMES |= {"mean_average_precision": "map"}
_UNSET = """
    feature_contri forcedsplits_filename forcedbins_filename max_bin_by_feature auc_mu_weights
    cegb_penalty_feature_lazy cegb_penalty_feature_coupled machines machine_list_filename
    label_column weight_column group_column ignore_column
"""
_SEEDS = ("seed", "bagging_seed", "feature_fraction_seed", "extra_seed", "drop_seed")

# fmt: off
TABLE = ParamTable(
    "LightGBM",
    defaults={
        "objective": "regression", "boosting": "gbdt", "data_sample_strategy": "bagging",
        "num_iterations": 100, "learning_rate": 0.1, "num_leaves": 31, "max_depth": -1,
        "min_data_in_leaf": 20, "min_sum_hessian_in_leaf": 1e-3, "min_gain_to_split": 0.0,
        "lambda_l1": 0.0, "lambda_l2": 0.0, "max_delta_step": 0.0, "path_smooth": 0.0,
        "bagging_fraction": 1.0, "bagging_freq": 0, "bagging_by_query": False,
        "pos_bagging_fraction": 1.0, "neg_bagging_fraction": 1.0,
        "top_rate": 0.2, "other_rate": 0.1,
        "feature_fraction": 1.0, "feature_fraction_bynode": 1.0, "extra_trees": False,
        "drop_rate": 0.1, "max_drop": 50, "skip_drop": 0.5, "xgboost_dart_mode": False,
        "monotone_constraints": None, "interaction_constraints": None,
        "linear_tree": False, "linear_lambda": 0.0, "max_bin": 255, "min_data_in_bin": 3,
        "categorical_feature": None, "cat_smooth": 10.0,
        "num_class": 1, "is_unbalance": False,
        "scale_pos_weight": 1.0, "boost_from_average": True, "alpha": 0.9, "fair_c": 1.0,
        "poisson_max_delta_step": 0.7, "tweedie_variance_power": 1.5,
        "lambdarank_truncation_level": 30, "label_gain": None,
        "metric": None, "eval_at": None, "multi_error_top_k": 1,
        "early_stopping_round": 0, "early_stopping_min_delta": 0.0, "first_metric_only": False,
        "num_threads": 0, "device_type": "cpu", "verbosity": 1, **dict.fromkeys(_SEEDS, 0),
    },
    choices={
        "objective": OBJECTIVE_NAMES,
        "metric": _METRIC_NAMES,
        "boosting": ("gbdt", "gbrt", "dart", "goss", "rf", "random_forest"),
        "data_sample_strategy": ("bagging", "goss"),
        "device_type": ("cpu", "gpu", "cuda"),
        "min_data_in_bin": ("1", "2", "3"),
    },
    fixed={
        "cat_l2": 10.0, "max_cat_threshold": 32, "max_cat_to_onehot": 4,
        "min_data_per_group": 100, "monotone_constraints_method": "basic", "monotone_penalty": 0.0,
        "cegb_tradeoff": 1.0, "cegb_penalty_split": 0.0, "use_missing": True,
        "zero_as_missing": False, "sigmoid": 1.0, "reg_sqrt": False, "lambdarank_norm": True,
        "lambdarank_position_bias_regularization": 0.0, "num_machines": 1, "task": "train",
        **dict.fromkeys(_UNSET.split()),
    },
    harmless="""
        deterministic force_col_wise force_row_wise histogram_pool_size tree_learner top_k
        bin_construct_sample_cnt data_random_seed objective_seed is_enable_sparse enable_bundle
        feature_pre_filter pre_partition two_round header precise_float_parser save_binary
        use_quantized_grad num_grad_quant_bins quant_train_renew_leaf stochastic_rounding
        gpu_platform_id gpu_device_id gpu_use_dp num_gpu metric_freq is_provide_training_metric
        saved_feature_importance_type refit_decay_rate uniform_drop predict_disable_shape_check
        pred_early_stop pred_early_stop_freq pred_early_stop_margin local_listen_port time_out
    """,
    aliases="""\
        objective objective_type app application loss
        boosting boosting_type boost
        num_iterations num_iteration n_iter num_tree num_trees num_round num_rounds nrounds
        num_iterations num_boost_round n_estimators max_iter
        learning_rate shrinkage_rate eta
        num_leaves num_leaf max_leaves max_leaf max_leaf_nodes
        min_data_in_leaf min_data_per_leaf min_data min_child_samples min_samples_leaf
        min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian
        min_sum_hessian_in_leaf min_child_weight
        min_gain_to_split min_split_gain
        lambda_l1 reg_alpha l1_regularization
        lambda_l2 reg_lambda lambda l2_regularization
        max_delta_step max_tree_output max_leaf_output
        bagging_fraction sub_row subsample bagging
        bagging_freq subsample_freq
        bagging_seed bagging_fraction_seed
        pos_bagging_fraction pos_sub_row pos_subsample pos_bagging
        neg_bagging_fraction neg_sub_row neg_subsample neg_bagging
        feature_fraction sub_feature colsample_bytree
        feature_fraction_bynode sub_feature_bynode colsample_bynode
        extra_trees extra_tree
        drop_rate rate_drop
        monotone_constraints mc monotone_constraint monotonic_cst
        monotone_constraints_method monotone_constraining_method mc_method
        monotone_penalty monotone_splits_penalty ms_penalty mc_penalty
        feature_contri feature_contrib fc fp feature_penalty
        forcedsplits_filename fs forced_splits_filename forced_splits_file forced_splits
        linear_tree linear_trees
        max_bin max_bins
        categorical_feature cat_feature categorical_column cat_column categorical_features
        num_class num_classes
        is_unbalance unbalance unbalanced_sets
        metric metrics metric_types
        eval_at ndcg_eval_at ndcg_at map_eval_at map_at
        early_stopping_round early_stopping_rounds early_stopping n_iter_no_change
        num_threads num_thread nthread nthreads n_jobs
        device_type device
        seed random_seed random_state
        verbosity verbose
        task task_type
        num_machines num_machine
        tree_learner tree tree_type tree_learner_type
        histogram_pool_size hist_pool_size
        bin_construct_sample_cnt subsample_for_bin
        data_random_seed data_seed
        is_enable_sparse is_sparse enable_sparse sparse
        enable_bundle is_enable_bundle bundle
        two_round two_round_loading use_two_round_loading
        save_binary is_save_binary is_save_binary_file
        metric_freq output_freq
        is_provide_training_metric training_metric is_training_metric train_metric""",
    peer_names={
        "max_leaves": "num_leaves", "min_child_weight": "min_sum_hessian_in_leaf",
        "min_gain": "min_gain_to_split", "reg_alpha": "lambda_l1", "reg_lambda": "lambda_l2",
        "path_smooth": "path_smooth", "extra_trees": "extra_trees", "max_bins": "max_bin",
        "subsample": "bagging_fraction", "subsample_every": "bagging_freq",
        "colsample": "feature_fraction", "colsample_bynode": "feature_fraction_bynode",
        "drop_rate": "drop_rate", "skip_drop": "skip_drop", "linear_lambda": "linear_lambda",
        "quantile": "alpha", "rank_cutoff": "lambdarank_truncation_level", "n_jobs": "num_threads",
        "y": "label", "sample_weight": "weight", "start_margin": "init_score",
    },
)
# fmt: on


def is_forest(params: Params) -> bool:
    """Whether the trees are averaged, not boosted."""
    return params["boosting"] in ("rf", "random_forest")


def listed_metrics(params: Params, default: str) -> Iterator[tuple[str, BindMetric, Any]]:
    """Each metric's name in the results, its formula and its cutoff."""
    names = [_METRIC_NAMES[x] for x in as_list(params["metric"])] or [default]
    for name in dict.fromkeys(names):
        if name in ("ndcg", "map"):
            cutoffs = sorted(map(int, as_list(params["eval_at"]) or range(1, 6)))
            yield from ((f"{name}@{cutoff}", METRICS[name], cutoff) for cutoff in cutoffs)
        elif name == "multi_error" and params["multi_error_top_k"] > 1:
            yield f"{name}@{params['multi_error_top_k']}", METRICS[name], None
        elif name != "custom":
            yield name, METRICS[name], None


def interactions(params: Params) -> list[list[int]]:
    """The lists of columns that may interact."""
    given = params["interaction_constraints"]
    if isinstance(given, str):
        given = json.loads(given if given.startswith("[[") else f"[{given}]")
    return [[*map(int, columns)] for columns in given or ()]


def _row_sampling(params: Params) -> Params:
    if "goss" in (params["boosting"], params["data_sample_strategy"]):
        share = params["top_rate"] + params["other_rate"]
        return {"subsample": share, "sampling": "gradient"} if share < 1 else {}
    shares = {1: params["pos_bagging_fraction"], 0: params["neg_bagging_fraction"]}
    if params["bagging_freq"] <= 0:
        return {}
    if params["objective"] == "binary" and min(shares.values()) < 1:
        return {"class_subsample": shares} | TABLE.renamed(params, "subsample_every")
    by_query = {"sampling": "group"} if params["bagging_by_query"] else {}
    is_all = params["bagging_fraction"] == 1
    return {} if is_all else TABLE.renamed(params, "subsample subsample_every") | by_query


def settings(params: Params, n_columns: int) -> Params:
    """The parameters of slopewood's estimator, other than its loss."""
    found = TABLE.renamed(params, "max_leaves min_child_weight min_gain reg_alpha reg_lambda")
    found |= TABLE.renamed(params, "path_smooth extra_trees max_bins") | _row_sampling(params)
    found |= {
        "growth": "leafwise",
        "max_depth": params["max_depth"] if params["max_depth"] > 0 else None,
        "min_samples_leaf": params["min_data_in_leaf"] or 1,
        "estimate_leaf_rows": True,
        "min_category_rows": max(round(params["cat_smooth"]), 2),
        "max_delta_step": max(params["max_delta_step"], 0) or None,
        "monotone_constraints": [*map(int, as_list(params["monotone_constraints"]))] or None,
        "interaction_constraints": interactions(params) or None,
        "random_state": hash(tuple(params[name] for name in _SEEDS)) % 2**63,
        "device": "cpu" if params["device_type"] == "cpu" else "cuda",
    }
    # LightGBM rounds the number of features to the nearest, and slopewood rounds it down.
    for name, share in TABLE.renamed(params, "colsample colsample_bynode").items():
        n_kept = max(int(share * n_columns + 0.5), 1)
        found[name] = n_kept / n_columns if 0 < share < 1 else share
        n_columns = n_kept
    if params["boosting"] == "dart":
        found |= TABLE.renamed(params, "drop_rate skip_drop") | {"booster": "dart"}
        found["max_drop"] = max(params["max_drop"], 0) or None
        found["drop_scaling"] = "rate" if params["xgboost_dart_mode"] else "equal"
    if is_forest(params):
        found["n_parallel_trees"] = params["num_iterations"]
    if params["linear_tree"]:
        found |= TABLE.renamed(params, "linear_lambda")
        found |= {"linear_leaves": True, "linear_guard": False}
    own = {"quantile": "quantile", "lambdarank": "rank_cutoff"}.get(params["objective"], "")
    return found | TABLE.renamed(params, own)
