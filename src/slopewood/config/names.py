"""Unknown names of settings, and what to use in their place."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from slopewood.config.declaration import refuse
from slopewood.config.resolve import Config
from slopewood.errors import message

# Each of our parameters, and its names in XGBoost and LightGBM. Shared names are not listed.
RENAMED = {
    "n_estimators": "num_boost_round num_round num_iterations num_trees n_iter max_iter iterations",
    "learning_rate": "eta shrinkage_rate",
    "loss": "objective obj fobj application",
    "booster": "boosting boosting_type",
    "growth": "grow_policy",
    "max_leaves": "num_leaves max_leaf_nodes",
    "min_samples_leaf": "min_data_in_leaf min_child_samples min_data",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "reg_lambda": "lambda lambda_l2 l2_regularization",
    "reg_alpha": "alpha lambda_l1",
    "min_gain": "gamma min_split_loss min_gain_to_split min_split_gain",
    "splits": "tree_method",
    "max_bins": "max_bin",
    "subsample": "bagging_fraction",
    "subsample_every": "bagging_freq subsample_freq",
    "sampling": "sampling_method data_sample_strategy",
    "colsample": "colsample_bytree feature_fraction",
    "colsample_bynode": "feature_fraction_bynode max_features",
    "n_parallel_trees": "num_parallel_tree",
    "drop_rate": "rate_drop",
    "linear_leaves": "linear_tree",
    "categorical_features": "categorical_feature cat_features",
    "monotone_constraints": "monotone_constraint monotonic_cst",
    "interaction_constraints": "interaction_cst",
    "quantile": "quantile_alpha expectile_alpha",
    "huber_delta": "huber_slope",
    "tweedie_power": "tweedie_variance_power",
    "aft_distribution": "aft_loss_distribution",
    "aft_scale": "aft_loss_distribution_scale",
    "rank_cutoff": "lambdarank_num_pair_per_sample lambdarank_truncation_level",
    "metric": "eval_metric feval custom_metric",
    "early_stopping_rounds": "early_stopping_round n_iter_no_change",
    "random_state": "seed random_seed",
    "n_jobs": "nthread num_threads",
    "device": "device_type",
    "verbose": "verbosity",
}
# Their parameters whose values cannot be carried over, and what takes their place. Advice that
# starts with a parameter is given only by the estimators that have it.
REPLACED = {
    "class_weight={0: 1, 1: weight}, with your classes as the keys": "scale_pos_weight",
    "class_weight='balanced'": "is_unbalance",
    "class_subsample={class: fraction}": "pos_bagging_fraction neg_bagging_fraction",
    "sampling='gradient', with subsample as the whole fraction": "top_rate other_rate",
    "sampling='group'": "bagging_by_query",
    "vector_leaves=True": "multi_strategy",
    "verbose=False": "silent",
    "device='cuda', and CUDA_VISIBLE_DEVICES to choose the GPU": "gpu_id gpu_device_id",
    "warm_start=True, on the fitted or loaded estimator": "xgb_model init_model",
    "fit(start_margin=...) or offset": "base_score base_margin init_score",
    "refresh()": "process_type refresh_leaf",
    "importance(kind) on the fitted estimator": "importance_type",
    "drop_scaling='rate'": "xgboost_dart_mode",
    "nothing: a fit starts from the best constant": "boost_from_average",
    "nothing: strings and categorical types are recognised": "enable_categorical feature_types",
    "min_category_rows=rows or min_category_weight, to restrain categorical splits": (
        "cat_smooth cat_l2 max_cat_threshold max_cat_to_onehot min_data_per_group"
    ),
    "nothing: max_bins is the only setting of the bins": (
        "subsample_for_bin bin_construct_sample_cnt min_data_in_bin"
    ),
    "nothing: the classes are read from y": "num_class",
    "NaN in the table for every missing value": "missing use_missing zero_as_missing",
    "nothing: results never depend on the threads": "deterministic force_col_wise force_row_wise",
}
# The arguments of their `fit`, and ours.
_FIT_ARGUMENTS = {
    "start_margin": "base_margin init_score",
    "group": "qid groups",
    "eval_group": "eval_qid",
    "X_val": "eval_X",
    "y_val": "eval_y",
    "eval_set=(X, y, sample_weight)": "eval_sample_weight sample_weight_eval_set",
    "eval_set=(X, y, sample_weight, start_margin)": "eval_init_score base_margin_eval_set",
    "the column names of a data frame": "feature_name",
}
# LightGBM's alpha is a setting of these losses, and XGBoost's is the L1 penalty.
_ALPHA_BY_LOSS = {"quantile": "quantile", "expectile": "quantile", "huber": "huber_delta"}
_MIN_SIMILARITY = 0.75  # below this, difflib pairs unrelated names


def _by_their_name(table: Mapping[str, str]) -> dict[str, str]:
    return {name: ours for ours, names in table.items() for name in names.split()}


_PEER_NAMES = _by_their_name(RENAMED | REPLACED)


def counterpart(name: str, loss: Any = None) -> str:
    """What takes the place of another library's parameter, or "" if it is not known."""
    if name == "alpha" and isinstance(loss, str) and loss in _ALPHA_BY_LOSS:
        return _ALPHA_BY_LOSS[loss]
    return _PEER_NAMES.get(name, "")


def _misspelt(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=_MIN_SIMILARITY)
    return f" Did you mean {close[0]!r}?" if close else ""


def _unknown(name: str, known: Collection[str], owner: str, loss: Any) -> str:
    """Why a name is refused. It never leads to a parameter that the estimator lacks."""
    ours = counterpart(name, loss)
    needed = ours.partition("=")[0] or name
    if needed in Config.__dataclass_fields__ and needed not in known:
        hint = f" {owner} has no {needed}."
    elif ours:
        template = "'{parameter}' is another library's parameter; use {}."
        return message(template, ours, parameter=name)
    else:
        hint = _misspelt(name, known)
    return message("unknown parameter '{parameter}'.{}", hint, parameter=name)


def check_names(given: Mapping[str, Any], current: Mapping[str, Any], owner: str) -> None:
    """Refuse all the `given` parameters that are not among an estimator's `current` ones."""
    loss = given.get("loss", given.get("objective", current.get("loss")))
    refuse(_unknown(name, current, owner, loss) for name in given if name not in current)


def check_fit_arguments(
    unknown: Iterable[str], arguments: Collection[str], current: Mapping[str, Any], owner: str
) -> None:
    """Refuse all the `unknown` arguments of `fit`, which takes only `arguments`."""

    def explain(name: str) -> str:
        ours = counterpart(name, current.get("loss")) or name
        if argument := _by_their_name(_FIT_ARGUMENTS).get(name):
            hint = f" Use {argument}."
        elif ours.partition("=")[0] in current:
            hint = f" Give {owner} the parameter {ours}."
        else:
            hint = _misspelt(name, arguments)
        return message("fit has no argument '{parameter}'.{}", hint, parameter=name)

    refuse(map(explain, unknown))
