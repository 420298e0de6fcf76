"""No parameter is silently ignored. One that is declared without a case here fails."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from samples import mixed

import slopewood as sw

N_ROWS = 400


def make_table(seed):
    table, signal = mixed(N_ROWS, seed)
    rng = np.random.default_rng(seed)
    return table.assign(years=rng.uniform(0.5, 2, N_ROWS), noise=rng.normal(size=N_ROWS)), signal


(TABLE, SIGNAL), (NEW, _) = make_table(0), make_table(1)
NEW["size"] *= 1.5  # beyond the training range, where clamps and extrapolation matter
COUNTS = np.random.default_rng(2).poisson(np.exp(SIGNAL / 2))
GRADES = np.digitize(SIGNAL, [0, 1, 2])
TWO_LABELS = np.column_stack([SIGNAL > 1, COUNTS > 2])
ESTIMATORS = [name for name in sw.__all__ if hasattr(getattr(sw, name), "predict")]
TARGETS = {
    "BoostRegressor": COUNTS,
    "AdditiveRegressor": COUNTS,
    "BoostDistribution": COUNTS,
    "BoostClassifier": SIGNAL > 1,
    "AdditiveClassifier": SIGNAL > 1,
    "BoostRanker": GRADES,
    "BoostSurvival": {"time": np.exp(SIGNAL), "event": np.arange(N_ROWS) % 5 > 0},
}


@dataclass
class Case:
    """A value that must change the model, and the other settings that give it a meaning."""

    value: object
    needs: dict = field(default_factory=dict)
    y: object = None


STOPPING = {"n_estimators": 200, "learning_rate": 0.3, "early_stopping_rounds": 5}
AUTO = {"n_estimators": "auto"}
LINEAR, DART = {"linear_leaves": True}, {"booster": "dart", "drop_rate": 0.2}
LARGE_LEAVES = {"min_samples_leaf": 60, "growth": "depthwise", "learning_rate": 0.5}
CASES = {
    "n_estimators": Case(3),
    "effort": Case("fast", AUTO),
    "time_limit": Case(1e-9),
    "max_bytes": Case(1200),
    "learning_rate": Case(0.45),
    "booster": Case("linear"),
    "growth": Case("leafwise"),
    "max_depth": Case(2),
    "max_leaves": Case(3),
    "min_samples_leaf": Case(60),
    "estimate_leaf_rows": Case(True, LARGE_LEAVES),
    "min_category_rows": Case(300),
    "min_category_weight": Case(1000.0, {"target_statistics": False}),
    "min_child_weight": Case(12.0),
    "reg_lambda": Case(50.0),
    "reg_alpha": Case(0.5),
    "min_gain": Case(8.0),
    "max_delta_step": Case(0.05),
    "path_smooth": Case(30.0),
    "extra_trees": Case(True),
    "splits": Case("exact"),
    "max_bins": Case(4),
    "subsample": Case(0.4),
    "sampling": Case("gradient", {"subsample": 0.5}),
    "colsample": Case(0.4),
    "colsample_bylevel": Case(0.4),
    "colsample_bynode": Case(0.4),
    "feature_weights": Case({"size": 0.01}, {"colsample": 0.4}),
    "n_parallel_trees": Case(2, {"subsample": 0.5}),
    "drop_rate": Case(0.9, {"booster": "dart"}),
    "skip_drop": Case(0.9, DART),
    "one_drop": Case(True, DART),
    "max_drop": Case(1, DART | {"drop_rate": 0.9}),
    "drop_scaling": Case("equal", DART | {"drop_rate": 0.9}),
    "subsample_every": Case(3, {"subsample": 0.5}),
    "vector_leaves": Case(True, {"vector_leaves": False}, TWO_LABELS),
    "linear_leaves": Case(True, {"linear_leaves": False}),
    "linear_guard": Case(False, LINEAR),
    "linear_lambda": Case(100.0, LINEAR),
    "linear_features": Case("depth", LINEAR),
    "extrapolate": Case("size"),
    "monotone_constraints": Case({"size": -1}),
    "interaction_constraints": Case([["noise", "years"]]),
    "target_statistics": Case(["colour"]),
    "derived_features": Case(False, AUTO),
    "offset": Case("years"),
    "metric": Case(sw.Metric(lambda y, predicted, **_: np.std(predicted)), STOPPING),
    "early_stopping_rounds": Case(1, {"n_estimators": 200}),
    "validation_fraction": Case(0.8, STOPPING),
    "categorical_features": Case("size"),
    "text_features": Case("shop", {"max_depth": 8}),
    "validation_time": Case("size", STOPPING),
    "validation_group": Case("shop", STOPPING),
    "callbacks": Case(lambda round_: round_.index == 1),
    "warm_start": Case(True),
    "random_state": Case(1, {"subsample": 0.5}),
    "loss": Case("poisson"),
    "quantile": Case(0.9, {"loss": "quantile"}),
    "leaf_refit": Case(True, {"loss": "absolute", "leaf_refit": False}),
    "huber_delta": Case(0.05, {"loss": "huber"}),
    "tweedie_power": Case(1.9, {"loss": "tweedie"}),
    "exposure": Case("years", {"loss": "poisson"}),
    "intervals": Case(True),
    "class_weight": Case({True: 5.0}),
    "class_subsample": Case({True: 0.3}),
    "rank_cutoff": Case(2),
    "aft_distribution": Case("logistic", {"loss": "aft"}),
    "aft_scale": Case(3.0, {"loss": "aft"}),
    "distribution": Case("poisson"),
    "pairs": Case(0),
    "n_bags": Case(2),
    # Cases for one estimator take precedence.
    ("BoostRegressor", "estimate_leaf_rows"): Case(True, LARGE_LEAVES | {"loss": "poisson"}),
    ("BoostClassifier", "loss"): Case("hinge"),
    ("BoostRanker", "loss"): Case("pairwise"),
    ("BoostSurvival", "loss"): Case("aft"),
    ("BoostDistribution", "exposure"): Case("years", {"distribution": "poisson"}),
    ("BoostDistribution", "offset"): Case("years", {"distribution": "poisson"}),
    ("BoostDistribution", "monotone_constraints"): Case({"size": -1}, {"distribution": "poisson"}),
    ("AdditiveRegressor", "random_state"): Case(1),
    ("AdditiveClassifier", "random_state"): Case(1),
}
# These change how a fit runs but not its result, and each has a test below.
OPERATIONAL = {"n_jobs", "verbose", "checkpoint", "checkpoint_every", "device", "updatable"}
# These estimators have a single loss or a single output.
WITHOUT_ALTERNATIVE = {
    ("AdditiveClassifier", "loss"),
    ("BoostRanker", "vector_leaves"),
    ("BoostSurvival", "vector_leaves"),
}
# These choose the kind of fit, or do not apply to the fast ensemble.
NOT_FOR_THE_ENSEMBLE = {"n_estimators", "effort", "warm_start", "booster", "n_parallel_trees"}
NOT_FOR_THE_ENSEMBLE |= {"drop_rate", "skip_drop", "one_drop", "derived_features"}
NOT_FOR_THE_ENSEMBLE |= {"max_drop", "drop_scaling"}


def parameters_of(estimator):
    return getattr(sw, estimator)().get_params()


def fit(estimator, settings, y=None):
    model = getattr(sw, estimator)(**{"n_estimators": 6} | settings)
    y = TARGETS[estimator] if y is None else y
    rows = {"group": np.arange(N_ROWS) // 10} if estimator == "BoostRanker" else {}
    if settings.get("warm_start"):  # with other settings, whose trees must then stay
        model.set_params(n_estimators=2, learning_rate=0.5).fit(TABLE, y, **rows)
        model.set_params(n_estimators=6, learning_rate="auto")
    return model.fit(TABLE, y, **rows)


def outputs_of(model, parameter):
    if parameter != "intervals":
        return model.predict_margin(NEW)
    try:
        return (getattr(model, "predict_interval", None) or model.predict_set)(NEW)
    except sw.ParameterError:
        return None


def assert_changes_the_model(estimator, parameter, shared):
    case = CASES.get((estimator, parameter)) or CASES[parameter]
    before, after = (
        outputs_of(fit(estimator, case.needs | shared | change, case.y), parameter)
        for change in ({}, {parameter: case.value})
    )
    is_same = np.shape(before) == np.shape(after) and np.allclose(before, after, rtol=1e-9)
    assert not is_same


@pytest.mark.parametrize(
    ("estimator", "parameter"),
    [
        (estimator, parameter)
        for estimator in ESTIMATORS
        for parameter in parameters_of(estimator)
        if parameter not in OPERATIONAL and (estimator, parameter) not in WITHOUT_ALTERNATIVE
    ],
)
def test_a_parameter_changes_the_model(estimator, parameter):
    assert_changes_the_model(estimator, parameter, {})


@pytest.mark.parametrize(
    "parameter", sorted(parameters_of("BoostRegressor").keys() - OPERATIONAL - NOT_FOR_THE_ENSEMBLE)
)
def test_the_default_ensemble_does_not_override_a_parameter(parameter):
    assert_changes_the_model("BoostRegressor", parameter, AUTO | {"effort": "fast"})


def test_a_distribution_has_the_plain_settings_that_its_parameters_describe():
    described = {"subsample": 0.5, "reg_lambda": 8, "growth": "symmetric", "max_depth": 4}
    rounds = {"n_estimators": 100}
    np.testing.assert_array_equal(
        fit("BoostDistribution", rounds).predict_margin(NEW),
        fit("BoostDistribution", rounds | described | {"learning_rate": 0.07}).predict_margin(NEW),
    )


def test_every_case_is_of_a_parameter_that_exists():
    pairs = {(estimator, name) for estimator in ESTIMATORS for name in parameters_of(estimator)}
    assert {*CASES, *OPERATIONAL, *WITHOUT_ALTERNATIVE} <= pairs | {name for _, name in pairs}


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_verbose_shows_progress_and_threads_change_nothing(estimator, capsys):
    quiet = fit(estimator, {"verbose": False, "n_jobs": 1})
    assert not capsys.readouterr().err
    shown = fit(estimator, {"verbose": True, "n_jobs": 2})
    assert "rounds" in capsys.readouterr().err
    np.testing.assert_array_equal(shown.predict_margin(NEW), quiet.predict_margin(NEW))


@pytest.mark.parametrize("every", [2, 4])
@pytest.mark.parametrize("estimator", [e for e in ESTIMATORS if "checkpoint" in parameters_of(e)])
def test_a_fit_resumes_from_its_last_checkpoint(estimator, every, tmp_path):
    rounds = []

    def interrupt_once(round_):
        rounds.append(round_.index)
        if rounds == [*range(8)]:
            raise KeyboardInterrupt

    settings = {"n_estimators": 10}
    kept = {"checkpoint": tmp_path, "checkpoint_every": every, "callbacks": interrupt_once}
    with pytest.raises(KeyboardInterrupt):
        fit(estimator, settings | kept)
    resumed = fit(estimator, settings | kept)
    assert rounds[8] == 7 // every * every
    np.testing.assert_array_equal(
        resumed.predict_margin(NEW), fit(estimator, settings).predict_margin(NEW)
    )


@pytest.mark.parametrize("estimator", [e for e in ESTIMATORS if "updatable" in parameters_of(e)])
def test_only_an_updatable_fit_can_be_updated(estimator):
    rows = TABLE, TARGETS[estimator]
    model = fit(estimator, {"updatable": "exact"})
    assert not np.allclose(model.predict_margin(NEW), model.update(add=rows).predict_margin(NEW))
    with pytest.raises(sw.ParameterError, match="updatable"):
        fit(estimator, {}).update(add=rows)


@pytest.mark.parametrize("estimator", [e for e in ESTIMATORS if "device" in parameters_of(e)])
def test_a_fit_for_the_gpu_never_falls_back_to_the_cpu(estimator):
    """Exact splits have no GPU code, so this holds with or without a GPU."""
    with pytest.raises(sw.ParameterError, match="device='cpu'"):
        fit(estimator, {"device": "cuda", "splits": "exact"})
