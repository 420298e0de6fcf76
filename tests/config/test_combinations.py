"""Any two options both take effect together, or are refused by name."""

import itertools

import numpy as np
import pytest
from samples import mixed

import slopewood as sw

pytestmark = pytest.mark.filterwarnings("ignore:max_bins has no effect")

TABLE, SIGNAL = mixed(300)
TABLE["years"] = np.linspace(0.8, 1.2, 300)
TABLE["shift"] = np.linspace(0.1, 0, 300)
# New values, some beyond the training range, show the effect of thresholds and clamps too.
PROBES = TABLE.assign(size=1.3 * TABLE["size"], date=TABLE["date"] + np.timedelta64(100, "D"))
AMOUNT, GROUP = np.exp(SIGNAL / 3), np.arange(300) % 20
TIMES = {"time": AMOUNT, "event": GROUP % 5 > 0}
GRADES = np.digitize(SIGNAL, [0, 2])
SOFT = np.stack([AMOUNT, 1 / AMOUNT], axis=1) / (AMOUNT + 1 / AMOUNT)[:, None]

TASKS = {
    **{
        loss: (sw.BoostRegressor, {"loss": loss}, AMOUNT)
        for loss in ("squared", "absolute", "huber", "squared_log", "poisson", "gamma", "tweedie")
    },
    "quantiles": (sw.BoostRegressor, {"loss": "quantile", "quantile": [0.2, 0.8]}, AMOUNT),
    "expectiles": (sw.BoostRegressor, {"loss": "expectile", "quantile": [0.2, 0.8]}, AMOUNT),
    "custom": (sw.BoostRegressor, {"loss": lambda y, margin: (margin - y, 1)}, AMOUNT),
    "outputs": (sw.BoostRegressor, {}, np.stack([SIGNAL, AMOUNT], axis=1)),
    "rates": (sw.BoostRegressor, {"loss": "poisson"}, np.stack([AMOUNT, AMOUNT**2], axis=1)),
    "soft": (sw.BoostRegressor, {"loss": "log"}, SOFT[:, 0]),
    "soft classes": (sw.BoostRegressor, {"loss": "softmax"}, SOFT),
    "binary": (sw.BoostClassifier, {"class_weight": "balanced"}, SIGNAL > 1),
    "by class": (sw.BoostClassifier, {"class_subsample": {False: 0.7}}, SIGNAL > 1),
    "hinge": (sw.BoostClassifier, {"loss": "hinge"}, SIGNAL > 1),
    "classes": (sw.BoostClassifier, {}, GRADES),
    "labels": (sw.BoostClassifier, {}, np.stack([SIGNAL > 0, SIGNAL > 2], axis=1)),
    **{
        loss: (sw.BoostRanker, {"loss": loss}, GRADES > 1)
        for loss in ("pairwise", "ndcg", "map", "xe_ndcg")
    },
    **{loss: (sw.BoostSurvival, {"loss": loss}, TIMES) for loss in ("cox", "aft")},
}
OPTIONS = {
    "leafwise": {"growth": "leafwise"},
    "symmetric": {"growth": "symmetric"},
    "linear leaves": {"linear_leaves": True},
    "unguarded": {"linear_guard": False, "linear_lambda": 1.0},
    "extrapolate": {"extrapolate": "date"},
    "monotone": {"monotone_constraints": {"size": 1, "date": -1}},
    "interactions": {"interaction_constraints": [["size", "colour"]]},
    "penalties": {"reg_alpha": 0.01, "min_samples_leaf": 3, "min_gain": 1e-4},
    "smoothing": {"path_smooth": 5},
    "largest step": {"max_delta_step": 0.1},
    "extra trees": {"extra_trees": True},
    "exact": {"splits": "exact"},
    "approx": {"splits": "approx", "max_bins": 32},
    "many bins": {"max_bins": 500},
    "rows": {"subsample": 0.7},
    "by gradient": {"sampling": "gradient"},
    "by group": {"sampling": "group"},
    "columns": {
        "colsample": 0.9,
        "colsample_bylevel": 0.9,
        "colsample_bynode": 0.9,
        "feature_weights": {"size": 5},
    },
    "dart": {"booster": "dart", "one_drop": True},
    "linear booster": {"booster": "linear"},
    "forest": {"n_parallel_trees": 2},
    "vector leaves": {"vector_leaves": True},
    "target encoding": {"target_statistics": ["colour", "shop"]},
    "offset": {"offset": "shift"},
    "exposure": {"exposure": "years"},
    "early stopping": {"early_stopping_rounds": 3},
    "warm start": {"warm_start": True},
}
# Settings without which an option would have no effect. They stay when the option is left out.
CONTEXT = {
    "leafwise": {"max_leaves": 16, "min_child_weight": 0.01, "reg_lambda": 0.001},
    "unguarded": {"linear_leaves": True},
    "exact": {"max_bins": 8},
    "many bins": {"max_bins": 8},
    "by gradient": {"subsample": 0.7},
    "by group": {"subsample": 0.7},
    "forest": {"colsample_bynode": 0.9},
}
# The first option of each pair rightly changes nothing beside the second.
REDUNDANT = {
    ("linear leaves", "unguarded"),
    ("rows", "by gradient"),
    ("rows", "by group"),
    ("many bins", "exact"),  # which warns
    ("interactions", "linear booster"),  # which has no interactions
    ("target encoding", "linear booster"),  # which encodes every categorical column anyway
}
TREES_ONLY = {
    "leafwise",
    "symmetric",
    "linear leaves",
    "unguarded",
    "penalties",
    "smoothing",
    "extra trees",
    "exact",
    "approx",
    "many bins",
    "rows",
    "by gradient",
    "by group",
    "columns",
    "forest",
    "vector leaves",
    "by class",
}
MEANINGLESS = {
    *(frozenset({"linear booster", other}) for other in TREES_ONLY),
    *(
        frozenset({"exposure", task})
        for task in TASKS.keys() - {"poisson", "gamma", "tweedie", "rates"}
    ),
    *(
        frozenset(pair)
        for pair in itertools.product(["monotone", "offset"], ["classes", "soft classes"])
    ),
    frozenset({"unguarded", "extrapolate"}),
    frozenset({"by class", "by gradient"}),
    frozenset(
        {"early stopping", "warm start"}
    ),  # the trees have seen the rows that would be held out
}


def settings_of(options, without=None):
    parts = [CONTEXT.get(option, {}) for option in options]
    parts += [OPTIONS[option] for option in options if option != without]
    return {name: value for part in parts for name, value in part.items()}


def fit(task, settings):
    kind, task_settings, y = TASKS[task]
    model = kind(**task_settings, **settings)
    is_grouped = kind is sw.BoostRanker or settings.get("sampling") == "group"
    group = GROUP if is_grouped else None
    if model.warm_start:  # at another rate, or continuing would give the trees of a fresh fit
        model.set_params(n_estimators=2, learning_rate=0.2).fit(TABLE, y, group=group)
    return model.set_params(n_estimators=4, learning_rate="auto").fit(TABLE, y, group=group)


def outcome_of(model):
    """The raw scores, and how many sets were scored, which shows early stopping at work."""
    return np.append(model.predict_margin(PROBES), len(model.evals_result_))


def check(task, options, folder):
    settings = settings_of(options)
    if frozenset(options if len(options) > 1 else [task, *options]) in MEANINGLESS:
        with pytest.raises(sw.ParameterError, match="|".join([*settings, "class_subsample"])):
            fit(task, settings)
        return
    kind, _, y = TASKS[task]
    model, group = fit(task, settings), GROUP if kind is sw.BoostRanker else None
    (metric, after), (_, before) = (
        fitted.evaluate(TABLE, y, group=group).popitem() for fitted in (model, model.slice(0, 0))
    )
    assert after > before if kind is sw.BoostRanker else after < before, (options, metric)
    has_one_output = model.predict_margin(TABLE[:1]).size == 1
    for option in options:
        if option == "vector leaves" and has_one_output:
            continue
        if not any((option, other) in REDUNDANT for other in options):
            without = fit(task, settings_of(options, without=option))
            is_ignored = np.allclose(outcome_of(model), outcome_of(without), rtol=1e-9, atol=0)
            assert not is_ignored, f"{option} has no effect among {options}"
    model.save(folder / "pair.slope")
    found = sw.load(folder / "pair.slope").predict_margin(TABLE)
    np.testing.assert_array_equal(found, model.predict_margin(TABLE), err_msg=str(options))


@pytest.mark.parametrize("task", TASKS)
def test_every_option_takes_effect_with_every_loss(task, tmp_path):
    for option in OPTIONS:
        check(task, (option,), tmp_path)


@pytest.mark.parametrize("first", OPTIONS)
def test_every_two_options_take_effect_together(first, tmp_path):
    for second in list(OPTIONS)[: list(OPTIONS).index(first)]:
        # Otherwise the two are different values of one parameter.
        if settings_of([first, second]) == settings_of([second, first]):
            check("rates", (first, second), tmp_path)
