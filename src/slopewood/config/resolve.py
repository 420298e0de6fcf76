"""The frozen configuration that all training code reads, and the settings that conflict in it."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slopewood.config import parameters
from slopewood.config.declaration import is_default
from slopewood.errors import ParameterError, message, parameter_text

_DEFAULT_DEPTH = 6
_DEFAULT_LEAVES = 31
_MAX_SYMMETRIC_DEPTH = 16
_MAX_GPU_BINS = 255
# The linear booster needs numbers throughout, and has no leaves to refit.
_LINEAR_BOOSTER_AUTO = {"learning_rate": 0.5, "target_statistics": True, "leaf_refit": False}
# Random thresholds and linear leaves make the average smooth, and a high rate lowers its bias.
_BOULEVARD_AUTO = {
    "n_estimators": 50,
    "learning_rate": 16.0,
    "extra_trees": True,
    "linear_leaves": True,
}
_BOOSTER_AUTO: dict[str, dict[str, Any]] = {
    "linear": _LINEAR_BOOSTER_AUTO,
    "boulevard": _BOULEVARD_AUTO,
}
# These would carry targets from one half of the rows to the other, add a bias that the intervals
# cannot measure, or stop before the average is complete.
_NOT_FOR_BOULEVARD = """
    loss target_statistics text_features reg_alpha max_delta_step monotone_constraints extrapolate
    n_parallel_trees early_stopping_rounds callbacks time_limit checkpoint warm_start
"""
_OTHER_BOOSTER = "a {booster} other than 'boulevard'"
_TREE_SETTINGS = """
    growth max_depth max_leaves min_samples_leaf min_child_weight min_gain path_smooth extra_trees
    splits max_bins subsample sampling class_subsample colsample colsample_bylevel colsample_bynode
    n_parallel_trees vector_leaves linear_lambda leaf_refit min_category_weight estimate_leaf_rows
"""
_ENLARGING = ("intervals", "warm_start", "updatable")  # they would outgrow `max_bytes`
_LOSS_SETTINGS = {
    "quantile": ("quantile", "expectile"),
    "leaf_refit": ("absolute", "quantile"),
    "huber_delta": ("huber",),
    "tweedie_power": ("tweedie",),
    "aft_distribution": ("aft",),
    "aft_scale": ("aft",),
    "rank_cutoff": ("pairwise", "ndcg", "map"),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Config(
    parameters.RegressorParams,
    parameters.ClassifierParams,
    parameters.RankerParams,
    parameters.SurvivalParams,
    parameters.DistributionParams,
    parameters.AdditiveParams,
):
    """The parameters of all estimators, with each "auto" replaced by what it stands for.

    "auto" remains only where the data or the terminal decide: in `n_estimators`, `metric`,
    `huber_delta`, `aft_scale`, `text_features`, `pairs` and `verbose`. Explainable boosting has
    `booster="additive"`.

    Examples
    --------
    >>> config = Config.of(learning_rate=0.03)
    >>> candidate = config.with_defaults(learning_rate=0.2, growth="leafwise")
    >>> candidate.learning_rate, candidate.max_leaves, candidate.max_depth
    (0.03, 31, None)
    """

    max_depth: int | None
    max_leaves: int | None
    task: str = "regression"  # or "classification", "ranking", "survival" or "distribution"
    owner: str = "the model"  # what error messages call the estimator
    description: Mapping[str, Any] | None = None  # with `max_bytes`: the estimator, as it is saved
    is_fold_model: bool = False  # whether only the model's residuals are wanted, for intervals
    # The settings that differ from their defaults, as they were given.
    fixed: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **settings: Any) -> "Config":
        """Resolve some settings, whose values are taken to be valid."""
        declared = cls.__dataclass_fields__
        fixed = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in settings.items()
            if not is_default(declared[name], value)
        }
        auto = _AUTO | _BOOSTER_AUTO.get(fixed.get("booster", ""), {})
        resolved: dict[str, Any] = auto | fixed | _tree_limits(fixed)
        return cls(**resolved, fixed=fixed)

    def with_defaults(self, **settings: Any) -> "Config":
        """A configuration that also fixes these settings, unless they are fixed already."""
        return self.of(**{**settings, **self.fixed})

    def with_settings(self, **settings: Any) -> "Config":
        """A configuration with these settings, whatever was fixed before."""
        return self.of(**{**self.fixed, **settings})

    @property
    def is_automatic(self) -> bool:
        """Whether the fit chooses its rounds and has safeguards, as opposed to a plain fit."""
        return self.n_estimators == "auto"

    @property
    def uses_auto_ensemble(self) -> bool:
        """Whether an automatic fit also tries several candidate models and blends them."""
        return self.is_automatic and self.booster == "trees" and self.n_parallel_trees == 1

    @property
    def stops_early(self) -> bool:
        """Whether validation rows decide the number of rounds."""
        return self.is_automatic or self.early_stopping_rounds is not None

    @property
    def cross_validates(self) -> bool:
        """Whether the fit needs out-of-fold predictions, however its rounds are chosen."""
        return bool(self.intervals) or self.distribution == "flow"

    @property
    def may_encode_targets(self) -> bool:
        """Whether the fit may target-encode a categorical column."""
        is_open = self.is_automatic and "target_statistics" not in self.fixed
        return is_open or self.target_statistics is not False

    @property
    def named_text_features(self) -> Any:
        """The columns that `text_features` names, or None if it is "auto"."""
        return self.fixed.get("text_features")

    def uses_group(self, has_eval_set: bool) -> bool:
        """Whether the fit has a use for the argument `group`."""
        if self.booster == "additive":
            return self.validation_group is None and (self.n_bags > 1 or bool(self.intervals))
        is_split = self.booster == "boulevard" or (self.stops_early and not has_eval_set)
        has_holdout = is_split and self.validation_group is None
        needs_groups = self.task == "ranking" or self.sampling == "group"
        return has_holdout or needs_groups or self.cross_validates

    def holdout_fraction(self, max_fraction: float = 1.0) -> float:
        """The fraction of rows to hold out. The limit applies only if the user has set none."""
        fraction = float(self.validation_fraction)
        return fraction if "validation_fraction" in self.fixed else min(fraction, max_fraction)

    def draw_seed(self) -> int:
        """One integer for all of a fit's random streams. An integer `random_state` is itself."""
        state = self.random_state
        if isinstance(state, np.random.RandomState):
            return int(state.randint(2**31))
        return int(np.random.default_rng().integers(2**63) if state is None else state)


_AUTO = {
    name: declared.metadata["auto"]
    for name, declared in Config.__dataclass_fields__.items()
    if declared.metadata and declared.default == "auto"
}


def _tree_limits(fixed: Mapping[str, Any]) -> dict[str, int | None]:
    """`max_depth` and `max_leaves`, whose "auto" depends on each other and on `growth`."""
    is_leafwise = fixed.get("growth") == "leafwise"
    is_symmetric = fixed.get("growth") == "symmetric"
    leaves = fixed.get("max_leaves", _DEFAULT_LEAVES if is_leafwise else None)
    if "max_depth" in fixed:
        depth = fixed["max_depth"]
    elif leaves is None and not is_leafwise:
        depth = _DEFAULT_DEPTH
    else:
        # The default depth must not keep a tree from reaching the leaves that were asked for.
        depth = _MAX_SYMMETRIC_DEPTH if is_symmetric else None
        if is_symmetric and leaves > 2**_MAX_SYMMETRIC_DEPTH:
            raise ParameterError.of(
                "{growth:'symmetric'} needs a {max_leaves} of at most {}; got {}.",
                2**_MAX_SYMMETRIC_DEPTH,
                leaves,
            )
    if is_symmetric and (depth is None or depth > _MAX_SYMMETRIC_DEPTH):
        raise ParameterError.of(
            "{growth:'symmetric'} needs a {max_depth} of at most {}; got {}.",
            _MAX_SYMMETRIC_DEPTH,
            depth,
        )
    return {"max_depth": depth, "max_leaves": leaves}


def require_cpu(device: str, what: str) -> None:
    """Refuse something that has no GPU code, rather than run it on the CPU unasked."""
    if device != "cpu":
        raise ParameterError.of("{} needs {device:'cpu'}; it does not run on a GPU.", what)


def _cpu_only_settings(config: Config) -> Iterator[str]:
    """The settings that the GPU back end lacks, as a user would write them."""
    for name in "splits", "booster":
        if name in config.fixed:
            yield parameter_text(name, repr(config.fixed[name]))
    if int(config.max_bins) > _MAX_GPU_BINS:
        yield message("{max_bins} above {}", _MAX_GPU_BINS)
    for name in "extrapolate", "checkpoint", "intervals", "updatable", "max_bytes":
        if name in config.fixed:
            yield parameter_text(name)


def _may_have_linear_leaves(config: Config) -> bool:
    is_open = config.uses_auto_ensemble and "linear_leaves" not in config.fixed
    return is_open or bool(config.linear_leaves)


def _unmet_needs(config: Config) -> Iterator[tuple[str, str]]:
    """The settings that the fit would ignore, and a message template for what each needs."""
    for name, losses in _LOSS_SETTINGS.items():
        if config.loss not in losses:
            yield name, " or ".join(f"{{loss:{loss!r}}}" for loss in losses)
    if config.booster == "linear":
        yield from ((name, "a booster with trees") for name in _TREE_SETTINGS.split())
        if config.linear_leaves:
            yield "linear_leaves", "a booster with trees"
    elif not _may_have_linear_leaves(config):
        yield "linear_features", "{linear_leaves:True}"
    if config.booster == "boulevard":
        yield from ((name, _OTHER_BOOSTER) for name in _NOT_FOR_BOULEVARD.split())
        if callable(config.learning_rate):
            yield "learning_rate", "to be a number with {booster:'boulevard'}"
    if not config.uses_auto_ensemble:
        yield "effort", "{n_estimators:'auto'}, with {booster:'trees'} and {n_parallel_trees:1}"
    if config.booster != "dart":
        for name in "drop_rate", "skip_drop", "one_drop", "max_drop", "drop_scaling":
            yield name, "{booster:'dart'}"
    if config.subsample == 1:
        yield "sampling", "{subsample} below 1"
        if config.class_subsample is None:
            yield "subsample_every", "{subsample} below 1"
    if config.sampling == "gradient":
        yield "class_subsample", "{sampling} other than 'gradient'"
    if config.colsample == config.colsample_bylevel == config.colsample_bynode == 1:
        yield "feature_weights", "{colsample}, {colsample_bylevel} or {colsample_bynode} below 1"
    if not config.linear_guard and config.booster != "linear":
        yield "extrapolate", "{linear_guard:True}, as otherwise every slope is extrapolated"
    if not config.stops_early and not config.cross_validates:
        yield "validation_time", "early stopping"
        if config.booster != "boulevard":
            yield "validation_group", "early stopping"
    if config.validation_group is not None and config.validation_time is not False:
        yield "validation_time", "{validation_group:None}"
    if config.warm_start:
        yield "updatable", "{warm_start:False}"
    if config.updatable != "exact":  # with these, a leaf does not follow from its own sums
        for name in "booster", "monotone_constraints", "max_delta_step", "path_smooth":
            if name in config.fixed:
                yield "updatable", f"to be 'exact' with this {{{name}}}"
        if config.loss in ("absolute", "quantile", "cox"):
            yield "updatable", f"to be 'exact' with {{loss:{config.loss!r}}}"
    if config.distribution == "flow":
        for name in "warm_start", "validation_fraction", "device":
            yield name, "a {distribution} other than 'flow'"
    if config.checkpoint is None:
        yield "checkpoint_every", "{checkpoint}"
    elif not isinstance(config.random_state, int):
        yield "checkpoint", "an integer {random_state}"
    if config.time_limit is not None:
        yield "checkpoint", "{time_limit:None}, as a resumed fit could not be the same"
        yield "max_bytes", "{time_limit:None}"
    if config.booster in ("linear", "boulevard"):
        yield "max_bytes", "{booster:'trees'} or {booster:'dart'}"
    yield from (("max_bytes", f"{{{n}:False}}") for n in _ENLARGING if getattr(config, n))


def _ineffective_settings(config: Config) -> Iterator[tuple[str, str]]:
    """The settings of something that is switched off, and what would switch it on.

    These give only a warning, as a grid search passes such combinations in good faith.
    """
    if not _may_have_linear_leaves(config) and config.booster != "linear":
        yield from ((name, "{linear_leaves:True}") for name in ("linear_guard", "linear_lambda"))
    if config.splits == "exact":
        yield "max_bins", "{splits:'histogram'}"
    if not config.stops_early:
        yield "validation_fraction", "early stopping"


def refuse_holdout_settings(config: Config, replacement: str) -> None:
    """Refuse the settings that choose a holdout, when something else gives the validation rows."""
    for name in "validation_time", "validation_group":
        if name in config.fixed:
            raise ParameterError.of(
                "{parameter} chooses a holdout, which {} replaces; give only one.",
                parameter_text(replacement),
                parameter=name,
            )


def check_conflicts(config: Config, has_eval_set: bool, has_group: bool) -> None:
    """Refuse, or warn of, any setting or argument of `fit` that would have no effect."""
    for setting in _cpu_only_settings(config):
        require_cpu(config.device, setting)
    for name, needed in _unmet_needs(config):
        if name in config.fixed:
            raise ParameterError.of("{parameter} needs {}.", message(needed), parameter=name)
    for name, needed in _ineffective_settings(config):
        if name in config.fixed:
            text = message("{parameter} has no effect without {}.", message(needed), parameter=name)
            warnings.warn(text, stacklevel=4)
    if has_eval_set and config.booster == "boulevard":
        raise ParameterError.of("{eval_set} needs {}.", message(_OTHER_BOOSTER))
    if has_eval_set:
        refuse_holdout_settings(config, "eval_set")
    if has_group and not config.uses_group(has_eval_set):
        raise ParameterError.of(
            "{group} needs {sampling:'group'}, or a holdout to keep its groups whole."
        )
    if config.n_bags == 1 and config.stops_early and not has_eval_set:
        raise ParameterError.of(
            "{n_bags:1} leaves no rows to stop on; it needs an {eval_set}, or an integer "
            "{n_estimators} without {early_stopping_rounds}."
        )
