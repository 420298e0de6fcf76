"""Scripts give the same results with `slopewood.lightgbm` as with LightGBM."""

import copy
import pickle

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from peer_scripts import GROUP, NEW, NEW_Y, WEIGHT, X, Y, assert_alike, frame, target
from scipy import sparse
from sklearn.model_selection import GridSearchCV, KFold

import slopewood as sw
import slopewood.lightgbm as lgb

pytestmark = pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
# The libraries round their estimates of a leaf's rows differently, so most tests set no minimum.
SMALL = {"num_leaves": 5, "min_child_samples": 1, "verbose": -1, "n_jobs": 1}


def compare(script, tolerance=1e-3):
    assert_alike(script(lgb), script(lightgbm), tolerance)


def fit(lib, params, kind="real", n_rounds=6, **fields):
    data = lib.Dataset(X, target(kind, Y), **fields)
    valid, history = lib.Dataset(NEW, target(kind, NEW_Y), reference=data, **fields), {}
    callbacks = [lib.record_evaluation(history)]
    return lib.train(SMALL | params, data, n_rounds, [data, valid], callbacks=callbacks), history


OBJECTIVES = [
    ({"metric": "mae,rmse,mape,huber,fair,quantile,r2,mse"}, "real"),
    ({"objective": "huber", "alpha": 0.5}, "real"),
    ({"objective": "fair", "fair_c": 2}, "real"),
    ({"objective": "poisson"}, "count"),
    ({"objective": "gamma", "metric": ["gamma", "gamma_deviance"]}, "positive"),
    ({"objective": "tweedie", "tweedie_variance_power": 1.2}, "count"),
    ({"objective": "xentropy"}, "share"),
    ({"objective": "binary", "metric": ["auc", "binary_error", "average_precision"]}, "binary"),
    ({"objective": "binary", "is_unbalance": True}, "binary"),
    ({"objective": "binary", "scale_pos_weight": 4, "reg_lambda": 30}, "binary"),
    ({"objective": "multiclass", "num_class": 3, "metric": "multi_error,softmax"}, "class"),
    ({"objective": "multiclass", "num_class": 2}, "binary"),
    ({"objective": "ova", "num_class": 3}, "class"),
    ({"lambda_l1": 20, "lambda_l2": 300, "min_gain_to_split": 150, "min_hessian": 500}, "real"),
    ({"objective": "binary", "min_child_samples": 100, "learning_rate": 0.5}, "binary"),
    ({"boost_from_average": False, "max_delta_step": 0.7, "max_depth": 2}, "real"),
    ({"monotone_constraints": [1, -1, 0, 0], "interaction_constraints": [[0, 1], [2]]}, "real"),
]


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["even", "weighted"])
@pytest.mark.parametrize(("params", "kind"), OBJECTIVES, ids=str)
def test_the_same_trees_and_scores(params, kind, weight):
    def script(lib):
        booster, history = fit(lib, params, kind, weight=weight)
        # Under constraints, the two libraries measure a split's gain from different values.
        is_bounded = params.keys() & {"max_delta_step", "monotone_constraints"}
        gains = booster.feature_importance("split" if is_bounded else "gain")
        return booster.predict(NEW), booster.predict(NEW, raw_score=True), history, gains

    compare(script, 2e-3)


@pytest.mark.parametrize(
    ("params", "kind", "fields"),
    [
        ({"objective": "l1"}, "real", {}),
        ({"objective": "MAPE"}, "real", {}),
        ({"objective": "quantile", "alpha": 0.8}, "real", {}),
        ({"bagging_fraction": 0.6, "bagging_freq": 5, "feature_fraction": 0.7}, "real", {}),
        ({"boosting": "goss"}, "real", {}),
        ({"boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1}, "real", {}),
        ({"linear_tree": True}, "real", {}),
        ({"objective": "binary", "neg_subsample": 0.5, "subsample_freq": 1}, "binary", {}),
        ({"objective": "lambdarank", "eval_at": [5]}, "class", {"group": GROUP}),
        ({"objective": "lambdarank", "label_gain": [0, 1, 9]}, "class", {"group": GROUP}),
        ({"objective": "rank_xendcg", "metric": "map", "eval_at": 9}, "class", {"group": GROUP}),
    ],
    ids=lambda value: str(value)[:50],
)
def test_other_algorithms_score_about_as_well(params, kind, fields):
    ours, theirs = (fit(lib, params, kind, 40, **fields)[0].best_score for lib in (lgb, lightgbm))
    assert ours["valid_1"] == pytest.approx(theirs["valid_1"], rel=0.06)


@pytest.mark.parametrize(("params", "kind"), OBJECTIVES[:13], ids=str)
def test_each_library_loads_the_others_file(params, kind, tmp_path):
    for writer, reader in (lgb, lightgbm), (lightgbm, lgb):
        booster = fit(writer, params, kind)[0].save_model(tmp_path / "model.txt")
        loaded = reader.Booster(model_file=tmp_path / "model.txt")
        for asked in "raw_score", "pred_leaf", "pred_contrib", "start_iteration", "num_iteration":
            assert_alike(*(x.predict(NEW, **{asked: 1}) for x in (loaded, booster)), 1e-9, asked)
        assert loaded.params["num_leaves"] == 5


@pytest.mark.parametrize("mode", [False, True])
def test_dart_rescales_as_lightgbm_does(mode):
    params = {"boosting": "dart", "drop_rate": 1, "skip_drop": 0, "uniform_drop": True}
    compare(
        lambda lib: fit(lib, params | {"xgboost_dart_mode": mode, "boost_from_average": False})[1]
    )


def test_ranking_metrics_are_lightgbms():
    params = {"objective": "lambdarank", "metric": ["ndcg", "map"], "label_gain": [0, 1, 9]}

    def script(lib):  # the trees then hardly change the initial scores
        return fit(lib, params | {"eta": 1e-9}, "class", 1, group=GROUP, init_score=WEIGHT)[1]

    compare(script, 1e-6)


@pytest.mark.parametrize("options", [{}, {"first_metric_only": True}, {"min_delta": [0.01, 0.01]}])
@pytest.mark.parametrize("n_rounds", [8, 100])
def test_early_stopping_and_its_messages(options, n_rounds, capsys):
    def script(lib):
        data = lib.Dataset(X, Y)
        callbacks = [lib.early_stopping(3, **options), lib.log_evaluation(4)]
        params = SMALL | {"metric": ["l2", "l1"], "learning_rate": 0.5}
        sets = {"train": data, "test": data.create_valid(NEW, NEW_Y)}
        model = lib.train(params, data, n_rounds, [*sets.values()], [*sets], callbacks=callbacks)
        words = [x for x in capsys.readouterr().out.split() if not x[0].isdigit()]
        return model.best_iteration, model.best_score, model.num_trees(), model.predict(NEW), words

    compare(script)


def test_lightgbms_own_callbacks_work_too():
    def script(lib):
        data, stop = lib.Dataset(X, Y), lightgbm.early_stopping(2)
        return lib.train(
            SMALL, data, 200, [lib.Dataset(NEW, NEW_Y)], callbacks=[stop]
        ).best_iteration

    compare(script)


def test_a_custom_objective_and_metric():
    def softmax(margin, data):
        p = np.exp(margin) / np.exp(margin).sum(axis=1, keepdims=True)
        weight = data.get_weight()[:, None]
        return weight * (p - np.eye(3)[data.get_label().astype(int)]), weight * p * (1 - p)

    def script(lib):
        data = lib.Dataset(X, target("class", Y), weight=WEIGHT)
        params = SMALL | {"objective": softmax, "num_class": 3, "lambda_l2": 50}
        model = lib.train(params, data, 4, [data], feval=lambda p, d: ("top", p[:, 2].max(), True))
        return pickle.loads(pickle.dumps(model)).predict(NEW), model.best_score

    compare(script)


def test_initial_scores_continued_training_and_schedules(tmp_path):
    def script(lib):
        first, history = fit(lib, {}, init_score=WEIGHT / 9)
        first.save_model(tmp_path / "first.txt")
        schedule = lib.reset_parameter(learning_rate=lambda i: 0.5 / (i + 1), num_leaves=[2, 3, 4])
        models = [
            lib.train(SMALL, lib.Dataset(NEW, NEW_Y), 3, init_model=start, callbacks=[schedule])
            for start in (first, str(tmp_path / "first.txt"))
        ]
        return history, *(x.predict(X) for x in [first, *models]), models[0].current_iteration()

    compare(script)


def test_a_training_loop_by_hand():
    def script(lib):
        data = lib.Dataset(X, Y)
        booster = lib.Booster(SMALL, data).add_valid(data.create_valid(NEW, NEW_Y), "new")
        seen = []
        for _ in range(3):
            booster.update()
            seen += [tuple(booster.eval_valid()[0]), booster.predict(NEW)]
        booster.rollback_one_iter().update()
        return *seen, tuple(booster.eval_train()[0]), copy.deepcopy(booster).predict(NEW)

    compare(script)


@pytest.mark.parametrize(
    "options",
    [{"eval_train_metric": True}, {"stratified": False, "seed": 3}, {"folds": KFold(2)}],
    ids=str,
)
def test_cross_validation(options):
    def script(lib):
        params = SMALL | {"objective": "binary", "eta": 0.5, "min_hessian": 9, "early_stopping": 2}
        data = lib.Dataset(X, target("binary", Y), weight=WEIGHT)
        found = lib.cv(params, data, 40, nfold=3, metrics="auc", return_cvbooster=True, **options)
        folds = found.pop("cvbooster")
        return found, folds.best_iteration, folds.predict(NEW)

    compare(script)


@pytest.mark.parametrize("kind", ["category", "ordered", "codes", "rare"])
def test_categories_keep_their_meaning_in_a_file(kind, tmp_path):
    train, new = frame(X), frame(NEW, ("blue", "pink", "red", "green"))
    new.loc[:9, "colour"], new.loc[10:19, "colour"] = "pink", None
    options = {}
    if kind == "ordered":
        train["colour"] = train["colour"].cat.as_ordered()
    elif kind != "category":
        train["depth"] = np.where(train.index < 30, -1, train["depth"]).astype(int)
        new["depth"] = np.resize(np.arange(-2, 60), len(new))
        train.loc[:19, "depth"] = np.arange(20, 60, 2) if kind == "rare" else -1
        options = {"categorical_feature": ["depth", "colour"]}
    for writer, reader in (lgb, lightgbm), (lightgbm, lgb):
        y = Y + 3 * (train["colour"] == "green")
        booster = writer.train(SMALL, writer.Dataset(train, y, **options), 9)
        loaded = reader.Booster(model_str=booster.model_to_string())
        assert_alike(loaded.predict(new), booster.predict(new), 1e-9)
        assert loaded.feature_name() == booster.feature_name()
        assert loaded.pandas_categorical == booster.pandas_categorical
        ours = booster if writer is lgb else loaded
        if kind == "category":
            assert_alike(ours.to_slopewood().predict(train), booster.predict(train), 1e-9)


def test_sparse_and_other_tables():
    def script(lib):
        cells = sparse.csr_matrix(np.where(X > 4, X, 0))
        booster = lib.train(SMALL, lib.Dataset(cells, pd.Series(Y)), 4)
        named = lib.train(SMALL, lib.Dataset(X, list(Y), feature_name=[*"abcd"]), 4)
        contributions = booster.predict(cells, pred_contrib=True).toarray()
        return (
            booster.predict(cells),
            contributions,
            named.predict(X.tolist()),
            named.feature_name(),
        )

    compare(script)


def test_dumps_are_those_of_the_same_file():
    booster = lgb.train(SMALL, lgb.Dataset(frame(X), Y + 3 * (X[:, 1] % 3 == 1)), 3)
    peer = lightgbm.Booster(model_str=booster.model_to_string())
    ours, theirs = booster.trees_to_dataframe(), peer.trees_to_dataframe()
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False)
    ours, theirs = booster.dump_model(), peer.dump_model()
    for name in ours.keys() - {"tree_info"}:
        assert ours[name] == theirs[name]


@pytest.mark.parametrize("names", [["no", "yes"], ["low", "mid", "top"]])
def test_the_classifier(names):
    y, new_y = (np.array(names)[target("class", x).clip(max=len(names) - 1)] for x in (Y, NEW_Y))
    train = frame(X).drop(columns="colour")

    def script(lib):
        model = lib.LGBMClassifier(**SMALL, class_weight={names[0]: 3}, learning_rate=0.5)
        model.fit(
            *(train, y),
            eval_set=[(train, y), (frame(NEW).drop(columns="colour"), new_y)],
            eval_metric=["error", lambda y, p: ("mean", p.max(), False)],
            callbacks=[lib.early_stopping(2, first_metric_only=True, verbose=False)],
        )
        names_ = "classes_ n_classes_ best_iteration_ best_score_ evals_result_ n_features_in_"
        names_ += " feature_importances_ feature_name_ objective_ n_estimators_"
        found = {name: getattr(model, name) for name in names_.split()}
        inside = model.to_slopewood() if lib is lgb else model
        found["inside"] = inside.predict(train)
        return found, model.predict(train), model.predict_proba(train), model.score(train, y)

    compare(script)


def squared(y, predicted):
    return predicted - y, np.ones(len(y))


def test_the_regressor_and_the_ranker(tmp_path):
    def script(lib):
        model = lib.LGBMRegressor(**SMALL, objective=squared)
        search = GridSearchCV(model, {"n_estimators": [2, 4], "lambda_l2": [0, 99]}, cv=2).fit(X, Y)
        joblib.dump(search.best_estimator_, tmp_path / "model")
        ranker = lib.LGBMRanker(**SMALL, n_estimators=1)
        y = target("class", Y)
        ranker.fit(X, y, group=GROUP, eval_X=NEW, eval_y=y, eval_group=[GROUP], eval_at=[2, 7])
        return (
            search.cv_results_["mean_test_score"],
            joblib.load(tmp_path / "model").predict(NEW),
            [*ranker.evals_result_["valid_0"]],
            ranker.predict(NEW),
        )

    compare(script, 5e-3)


@pytest.mark.parametrize("name", ["LGBMRegressor", "LGBMClassifier", "LGBMRanker"])
def test_the_estimators_have_lightgbms_parameters(name):
    assert (
        getattr(lgb, name)(max_bin=9).get_params()
        == getattr(lightgbm, name)(max_bin=9).get_params()
    )
    assert repr(getattr(lgb, name)(num_leaves=9)) == f"{name}(num_leaves=9)"


def test_the_tables_have_lightgbms_aliases_and_defaults():
    table, aliases = lgb.params.TABLE, lightgbm.basic._ConfigAliases._get_all_param_aliases()
    for name in [*table.defaults, *table.fixed, *table.harmless.split()]:
        assert name in aliases
    for name in table.defaults:
        for alias in aliases[name]:
            assert table.with_main_names({alias: 1}) == {name: 1}
    text = lightgbm.train({"verbose": 0}, lightgbm.Dataset(X, Y), 1).model_to_string()
    saved = lightgbm.Booster(model_str=text).params
    defaults = {x: y for x, y in (table.defaults | table.fixed).items() if y is not None}
    differing = {name for name in defaults.keys() & saved.keys() if saved[name] != defaults[name]}
    assert {name for name in differing if "seed" not in name} == {"num_iterations", "verbosity"}


def test_unusable_settings_are_refused_together_and_harmless_ones_accepted():
    params = {"cegb_tradeoff": 2, "fs": "a.json", "max_dept": 3, "metric": "auc_mu", "eta": "fast"}
    with pytest.raises(sw.ParameterError) as error:
        lgb.train(params, lgb.Dataset(X, Y))
    for word in "cegb_tradeoff forcedsplits_filename max_depth auc_mu learning_rate".split():  # noqa: SIM905
        assert word in str(error.value)
    harmless = {"force_col_wise": True, "deterministic": True, "cat_l2": 3, "subsample": 0.5}
    assert_alike(fit(lgb, harmless)[1], fit(lgb, {})[1], 0)
    with pytest.warns(UserWarning, match="no parameter gamma"):
        fit(lgb, {"gamma": 1})
    with pytest.raises(lgb.basic.LightGBMError, match="num_leaves must be"):
        fit(lgb, {"num_leaves": 1})


def test_bad_data_is_refused_and_the_old_model_kept():
    model = lgb.LGBMClassifier(n_estimators=2).fit(frame(X), Y > 0)
    expected = model.predict(frame(NEW))
    with pytest.raises(sw.DataError, match="weight"):
        model.fit(X, target("class", Y), sample_weight=-WEIGHT)
    with pytest.raises(sw.ColumnTypeError, match="colour"):
        model.predict(frame(NEW).assign(colour=1))
    with pytest.raises(sw.DataError, match="4 features"):
        model.predict(NEW)
    with pytest.raises(sw.DataError, match="num_class"):
        fit(lgb, {"objective": "multiclass", "num_class": 2}, "class")
    np.testing.assert_array_equal(model.predict(frame(NEW).iloc[:, ::-1]), expected)


def test_the_plots_show_the_models_numbers():
    import matplotlib.pyplot as plt

    plt.switch_backend("Agg")
    booster, history = fit(lgb, {})
    widths = [bar.get_width() for bar in lgb.plot_importance(booster, max_num_features=2).patches]
    assert widths == sorted(booster.feature_importance())[-2:]
    assert [*lgb.plot_metric(history).lines[1].get_ydata()] == history["valid_1"]["l2"]
    assert lgb.plot_tree(booster, tree_index=1, figsize=(9, 5)).texts
    plt.close("all")
