"""Settings that have no meaning together.

What "auto" stands for, unless a recipe chooses otherwise.
"""

import warnings
from collections.abc import Iterator
from copy import copy
from typing import TypeVar

from slopewood.config.declaration import is_set
from slopewood.config.parameters import Params
from slopewood.errors import ParameterError

_TREE_SETTINGS = """
    growth max_depth max_leaves min_samples_leaf min_child_weight min_gain path_smooth extra_trees
    splits max_bins subsample sampling class_subsample colsample colsample_bylevel colsample_bynode
    n_parallel_trees vector_leaves linear_lambda leaf_refit
"""
_LOSS_SETTINGS = {
    "quantile": ("quantile", "expectile"),
    "leaf_refit": ("absolute", "quantile"),
    "huber_delta": ("huber",),
    "tweedie_power": ("tweedie",),
    "aft_distribution": ("aft",),
    "aft_scale": ("aft",),
    "rank_cutoff": ("pairwise", "ndcg", "map"),
}
_MAX_GPU_BINS = 255


def stops_early(params: Params) -> bool:
    """Whether held-out rows decide the number of rounds."""
    return params.n_estimators == "auto" or params.early_stopping_rounds is not None


def uses_auto_ensemble(params: Params) -> bool:
    """Whether several fits are tried and blended, rather than only the rounds found."""
    is_usual = params.booster == "trees" and params.n_parallel_trees == 1
    return params.n_estimators == "auto" and is_usual


def _may_have_slopes(params: Params) -> bool:
    return has_linear_leaves(params) or (
        uses_auto_ensemble(params) and params.linear_leaves == "auto"
    )


def has_linear_leaves(params: Params) -> bool:
    """Whether leaves are linear in a plain fit."""
    return params.linear_leaves != "auto" and bool(params.linear_leaves)


def _unmet_needs(params: Params) -> Iterator[tuple[str, str]]:
    """Settings that would be ignored, and what each lacks."""
    for name, losses in _LOSS_SETTINGS.items():
        if getattr(params, "loss", None) not in losses:
            yield name, " or ".join(f"loss={loss!r}" for loss in losses)
    if params.booster == "linear":
        yield from ((name, "a booster with trees") for name in _TREE_SETTINGS.split())
        if has_linear_leaves(params):
            yield "linear_leaves", "a booster with trees"
    elif not _may_have_slopes(params):
        yield "linear_features", "linear_leaves=True"
    if not uses_auto_ensemble(params):
        yield "effort", "n_estimators='auto', with booster='trees' and n_parallel_trees=1"
    if params.booster != "dart":
        yield from ((name, "booster='dart'") for name in ("drop_rate", "skip_drop", "one_drop"))
    if not is_set(params, "subsample") or params.subsample == 1:
        yield "sampling", "subsample below 1"
    if params.sampling == "gradient":
        yield "class_subsample", "sampling other than 'gradient'"
    if {params.colsample, params.colsample_bylevel, params.colsample_bynode} <= {1, "auto"}:
        yield "feature_weights", "colsample, colsample_bylevel or colsample_bynode below 1"
    if not params.linear_guard and params.booster != "linear":
        yield "extrapolate", "linear_guard=True, as otherwise every slope goes on"
    if not stops_early(params) and not getattr(params, "intervals", False):
        yield from ((name, "early stopping") for name in ("validation_time", "validation_group"))
    if params.validation_group is not None and params.validation_time is not False:
        yield "validation_time", "validation_group=None"
    if params.checkpoint is None:
        yield "checkpoint_every", "checkpoint"
    elif params.random_state is None or hasattr(params.random_state, "randint"):
        yield "checkpoint", "an integer random_state"
    if params.time_limit is not None:
        yield "checkpoint", "time_limit=None, as a resumed fit could not be the same"


def _idle_details(params: Params) -> Iterator[tuple[str, str]]:
    """Details of something that is switched off. A grid search passes these in good faith."""
    if not _may_have_slopes(params) and params.booster != "linear":
        yield from ((name, "linear_leaves=True") for name in ("linear_guard", "linear_lambda"))
    if params.splits == "exact":
        yield "max_bins", "splits='histogram'"
    if not stops_early(params):
        yield "validation_fraction", "early stopping"


def _cpu_only_settings(params: Params) -> Iterator[str]:
    """Those that the GPU back end lacks, as a user would write them."""
    for name, usual in ("splits", "histogram"), ("booster", "trees"):
        if (value := getattr(params, name)) != usual:
            yield f"{name}={value!r}"
    if not isinstance(params.max_bins, str) and params.max_bins > _MAX_GPU_BINS:
        yield f"max_bins above {_MAX_GPU_BINS}"
    yield from (name for name in ("extrapolate", "checkpoint") if getattr(params, name) is not None)
    if getattr(params, "intervals", False):
        yield "intervals"


def require_cpu(params: Params, what: str) -> None:
    """Refuse something that has no GPU code, rather than run it on the CPU unasked."""
    if params.device != "cpu":
        raise ParameterError(f"{what} needs device='cpu'; it does not run on a GPU.")


def check_conflicts(params: Params) -> None:
    """Refuse, or warn of, any setting that would have no effect."""
    for setting in _cpu_only_settings(params):
        require_cpu(params, setting)
    for name, needed in _unmet_needs(params):
        if name in params.__dataclass_fields__ and is_set(params, name):
            raise ParameterError(f"{name} needs {needed}.")
    for name, needed in _idle_details(params):
        if is_set(params, name):
            warnings.warn(f"{name} has no effect without {needed}.", stacklevel=4)


Settings = TypeVar("Settings", bound=Params)

USUAL = {
    "learning_rate": 0.1,
    "growth": "depthwise",
    "min_child_weight": 1.0,
    "reg_lambda": 1.0,
    "extra_trees": False,
    "max_bins": 255,
    "subsample": 1.0,
    "colsample_bynode": 1.0,
    "vector_leaves": False,
}
_LINE = {"learning_rate": 0.5}


def settled(params: Settings, **choices: object) -> Settings:
    """A copy with the choices, and else the usual values, wherever the user has set nothing."""
    result = copy(params)
    for name, value in (USUAL | (_LINE if params.booster == "linear" else {}) | choices).items():
        if not is_set(params, name) and (name in choices or getattr(params, name) == "auto"):
            setattr(result, name, value)
    return result
