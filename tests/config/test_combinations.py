"""Every two features work together, or are refused by name."""

import itertools

import numpy as np
import pytest
from samples import mixed

import slopewood as sw

TABLE, SIGNAL = mixed(300)
TABLE["years"] = np.linspace(0.8, 1.2, 300)
TABLE["shift"] = np.linspace(0.1, 0, 300)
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
FEATURES = {
    "leafwise": {"growth": "leafwise"},
    "symmetric": {"growth": "symmetric"},
    "linear leaves": {"linear_leaves": True},
    "unguarded": {"linear_leaves": True, "linear_guard": False, "linear_lambda": 1.0},
    "extrapolate": {"extrapolate": "date"},
    "monotone": {"monotone_constraints": {"size": 1}},
    "interactions": {"interaction_constraints": [["size", "colour"]]},
    "penalties": {"reg_alpha": 0.01, "min_samples_leaf": 3, "min_gain": 1e-4},
    "smoothing": {"path_smooth": 5},
    "largest step": {"max_delta_step": 0.5},
    "extra trees": {"extra_trees": True},
    "exact": {"splits": "exact"},
    "approx": {"splits": "approx", "max_bins": 32},
    "many bins": {"max_bins": 500},
    "rows": {"subsample": 0.7},
    "by gradient": {"subsample": 0.7, "sampling": "gradient"},
    "by group": {"subsample": 0.7, "sampling": "group"},
    "columns": {
        "colsample": 0.9,
        "colsample_bylevel": 0.9,
        "colsample_bynode": 0.9,
        "feature_weights": {"size": 5},
    },
    "dart": {"booster": "dart", "one_drop": True},
    "line": {"booster": "linear"},
    "forest": {"n_parallel_trees": 2},
    "vector leaves": {"vector_leaves": True},
    "statistics": {"target_statistics": ["colour", "shop"]},
    "offset": {"offset": "shift"},
    "exposure": {"exposure": "years"},
    "stopping": {"early_stopping_rounds": 3},
    "continuing": {"warm_start": True},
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
    *(frozenset({"line", other}) for other in TREES_ONLY),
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
    frozenset({"stopping", "continuing"}),  # the trees have seen the rows that would be held out
}


def fit(task, settings):
    kind, task_settings, y = TASKS[task]
    model = kind(**task_settings, **settings)
    is_grouped = kind is sw.BoostRanker or settings.get("sampling") == "group"
    for n_rounds in (2, 4) if model.warm_start else (4,):
        model.set_params(n_estimators=n_rounds).fit(TABLE, y, group=GROUP if is_grouped else None)
    return model


def check(task, settings, names, folder):
    if frozenset(names) in MEANINGLESS:
        with pytest.raises(sw.ParameterError, match="|".join([*settings, "class_subsample"])):
            fit(task, settings)
        return
    kind, _, y = TASKS[task]
    model, group = fit(task, settings), GROUP if kind is sw.BoostRanker else None
    (name, after), (_, before) = (
        stage.evaluate(TABLE, y, group=group).popitem() for stage in (model, model.slice(0, 0))
    )
    assert after > before if kind is sw.BoostRanker else after < before, (names, name)
    model.save(folder / "pair.slope")
    found = sw.load(folder / "pair.slope").predict_margin(TABLE)
    np.testing.assert_array_equal(found, model.predict_margin(TABLE), err_msg=str(names))


@pytest.mark.parametrize("task", TASKS)
def test_every_loss_works_with_every_feature(task, tmp_path):
    for name, settings in FEATURES.items():
        check(task, settings, (task, name), tmp_path)


@pytest.mark.filterwarnings("ignore:max_bins has no effect")
@pytest.mark.parametrize("first", FEATURES)
def test_every_two_features_work_together(first, tmp_path):
    for second in list(FEATURES)[: list(FEATURES).index(first)]:
        settings, names = FEATURES[first] | FEATURES[second], (first, second)
        if settings == FEATURES[second] | FEATURES[first]:  # else they are values of one parameter
            check("rates", settings, names, tmp_path)
