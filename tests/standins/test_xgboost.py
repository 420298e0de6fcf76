"""Scripts give the same results with `slopewood.xgboost` as with XGBoost."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost
from peer_scripts import GROUP, NEW, NEW_Y, WEIGHT, X, Y, assert_alike, frame, target
from scipy import sparse
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import GridSearchCV, KFold

import slopewood as sw
import slopewood.xgboost as xgb

SMALL = {"max_depth": 2, "n_jobs": 1}


def compare(script, tolerance=1e-3):
    assert_alike(script(xgb), script(xgboost), tolerance)


def fit(lib, params, kind="real", n_rounds=6, obj=None, **fields):
    def matrix(X, y):
        if kind != "bounds":
            return lib.DMatrix(X, target(kind, y), **fields)
        times = target("time", y)
        upper = np.where(times > 0, times, np.inf)
        return lib.DMatrix(X, label_lower_bound=abs(times), label_upper_bound=upper, **fields)

    data, history = matrix(X, Y), {}
    options = {"evals": [(data, "train"), (matrix(NEW, NEW_Y), "new")], "verbose_eval": False}
    model = lib.train(SMALL | params, data, n_rounds, evals_result=history, obj=obj, **options)
    return model, history


OBJECTIVES = [
    ({"eval_metric": ["mae", "mphe", "rmse"]}, "real"),
    ({}, "pair"),
    ({"objective": "reg:squaredlogerror"}, "positive"),
    ({"objective": "reg:pseudohubererror", "huber_slope": 3}, "real"),
    ({"objective": "count:poisson"}, "count"),
    ({"objective": "reg:gamma", "eval_metric": ["gamma-nloglik", "mape"]}, "positive"),
    ({"objective": "reg:gamma"}, "positive"),
    ({"objective": "reg:tweedie", "tweedie_variance_power": 1.2}, "count"),
    ({"objective": "reg:logistic"}, "share"),
    ({"objective": "binary:logistic", "eval_metric": ["auc", "aucpr", "error@0.7"]}, "binary"),
    ({"objective": "binary:logistic", "scale_pos_weight": 4}, "binary"),
    ({"objective": "binary:logistic"}, "labels"),
    ({"objective": "binary:logitraw", "eval_metric": "auc"}, "binary"),
    ({"objective": "multi:softprob", "num_class": 3, "gamma": 9, "alpha": 3}, "class"),
    ({"objective": "multi:softprob", "num_class": 2}, "binary"),
    ({"objective": "multi:softmax", "num_class": 3, "eval_metric": ["merror", "auc"]}, "class"),
    ({"lambda": 300, "alpha": 20, "gamma": 150, "min_child_weight": "200"}, "real"),
    ({"base_score": 2, "grow_policy": "lossguide", "max_leaves": 5, "max_depth": 0}, "real"),
    ({"monotone_constraints": "(1,-1)", "interaction_constraints": "[[0,1],[2,3]]"}, "real"),
]
OTHERS = [
    ({"objective": "reg:absoluteerror"}, "real", {}),
    ({"objective": "reg:quantileerror", "quantile_alpha": np.array([0.2, 0.9])}, "real", {}),
    ({"objective": "binary:hinge"}, "binary", {}),
    ({"objective": "survival:cox"}, "time", {}),
    ({"objective": "survival:aft", "aft_loss_distribution_scale": 1.2}, "bounds", {}),
    ({"objective": "rank:ndcg"}, "class", {"group": GROUP, "weight": WEIGHT[: len(GROUP)]}),
    ({"objective": "rank:map"}, "binary", {"qid": np.repeat(range(len(GROUP)), GROUP)}),
    ({"objective": "rank:pairwise", "eval_metric": "pre@5"}, "binary", {"group": GROUP}),
    ({"subsample": 0.7, "colsample_bytree": 0.8, "num_parallel_tree": 2}, "real", {}),
    ({"rate_drop": 0.2, "booster": "dart", "tree_method": "exact"}, "real", {}),
    ({"multi_strategy": "multi_output_tree"}, "pair", {}),
]


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["even", "weighted"])
@pytest.mark.parametrize(("params", "kind"), OBJECTIVES, ids=str)
def test_the_same_trees_and_scores(params, kind, weight):
    def script(lib):
        booster, history = fit(lib, params, kind, weight=weight)
        new = lib.DMatrix(NEW)
        # Under bounds on the leaves, the two libraries measure a split's gain differently.
        is_bounded = "monotone_constraints" in params or kind == "count"
        kinds = "weight", "total_cover", "cover" if is_bounded else "gain"
        scores = (booster.get_score(importance_type=x) for x in kinds)
        return booster.predict(new), booster.predict(new, output_margin=True), history, *scores

    compare(script, 2e-3)


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(("params", "kind", "fields"), OTHERS, ids=lambda value: str(value)[:50])
def test_other_algorithms_score_about_as_well(params, kind, fields):
    histories = (fit(lib, params, kind, 25, **fields)[1]["new"] for lib in (xgb, xgboost))
    ours, theirs = ({name: x[-1] for name, x in history.items()} for history in histories)
    assert ours == pytest.approx(theirs, rel=0.06)


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(
    ("params", "kind", "fields"),
    [*((*case, {}) for case in OBJECTIVES[:16]), *OTHERS[:-1]],
    ids=lambda value: str(value)[:50],
)
def test_each_library_loads_the_others_file(params, kind, fields, tmp_path):
    for writer, reader, suffix in (
        (xgb, xgboost, "ubj"),
        (xgb, xgboost, "json"),
        (xgboost, xgb, "ubj"),
    ):
        booster, path = fit(writer, params, kind, 3, **fields)[0], tmp_path / f"model.{suffix}"
        booster.save_model(path)
        pairs = (reader.Booster(model_file=path), reader), (booster, writer)
        for asked in "strict_shape", "pred_leaf", "pred_contribs", "pred_interactions":
            found = (x.predict(lib.DMatrix(NEW[:40]), **{asked: True}) for x, lib in pairs)
            assert_alike(*found, 1e-4, asked)
        assert_alike(*(x[1:].inplace_predict(NEW, predict_type="margin") for x, _ in pairs), 1e-4)


@pytest.mark.parametrize("n_rounds", [8, 100])
def test_early_stopping_and_its_messages(n_rounds, capsys):
    def script(lib):
        data, new = lib.DMatrix(X, label=Y), lib.DMatrix(NEW, label=NEW_Y)
        params = [*SMALL.items(), ("eta", 0.7), ("eval_metric", "rmse"), ("eval_metric", "mae")]
        options = {"early_stopping_rounds": 3, "verbose_eval": 5}
        model = lib.train(params, data, n_rounds, [(data, "train"), (new, "test")], **options)
        text = re.sub(r"\d\.\d+", "", capsys.readouterr().out + model.eval(new))
        best = model.predict(new, iteration_range=(0, model.best_iteration + 1))
        return model.best_iteration, model.best_score, model.predict(new), best, text

    compare(script)


def test_callbacks(tmp_path):
    def script(lib):
        class Spy(lib.callback.TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                seen.append((epoch, model.inplace_predict(NEW[:3]), evals_log["new"]["rmse"][-1]))
                return False

        seen, folder = [], tmp_path / lib.__name__
        folder.mkdir()
        callbacks = [
            Spy(),
            lib.callback.LearningRateScheduler(lambda epoch: 0.9**epoch),
            lib.callback.TrainingCheckPoint(folder, interval=3),
            lib.callback.EarlyStopping(rounds=2, min_delta=0.01, save_best=True),
        ]
        evals = [(lib.DMatrix(NEW, NEW_Y), "new")]
        model = lib.train(SMALL, lib.DMatrix(X, Y), 50, evals=evals, callbacks=callbacks)
        return *seen, model.num_boosted_rounds(), sorted(path.name for path in folder.iterdir())

    compare(script)


def test_a_custom_objective_and_metric():
    def logistic(margin, data):
        p, weight = 1 / (1 + np.exp(-margin)), data.get_weight()
        return weight * (p - data.get_label()), weight * p * (1 - p)

    def script(lib):
        model, history = fit(
            lib, {"objective": "binary:logistic"}, "binary", 4, logistic, weight=WEIGHT
        )
        data, plain = lib.DMatrix(X, target("binary", Y), weight=WEIGHT), {}
        options = {"evals": [(data, "train")], "evals_result": plain, "obj": logistic}
        lib.train(SMALL, data, 2, custom_metric=lambda p, _: ("top", p.max()), **options)
        return pickle.loads(pickle.dumps(model)).inplace_predict(NEW), history, plain

    compare(script)


def test_base_margins_and_continued_training():
    def script(lib):
        poisson = {"objective": "count:poisson"}
        first, history = fit(lib, poisson, "count", base_margin=WEIGHT / 20)
        new = lib.DMatrix(NEW, target("count", NEW_Y))
        later = (lib.train(SMALL | poisson, new, 3, xgb_model=x) for x in (first, first.save_raw()))
        shifted = first.predict(lib.DMatrix(NEW, base_margin=Y), pred_contribs=True)
        return history, shifted, *(x.inplace_predict(X) for x in [*later, first])

    compare(script)


def test_a_training_loop_by_hand():
    def script(lib):
        data = lib.DMatrix(X, Y)
        booster = lib.Booster(SMALL, [data])
        for index in range(3):
            booster.update(data, index)
        booster.set_param("max_depth", 1)
        booster.boost(data, 3, grad=booster.predict(data) - Y, hess=np.ones(len(Y)))
        return booster.predict(lib.DMatrix(NEW)), booster.num_boosted_rounds()

    compare(script)


@pytest.mark.parametrize(
    "options", [{"seed": 4}, {"stratified": True}, {"folds": KFold(2)}], ids=str
)
def test_cross_validation(options):
    def script(lib):
        params = SMALL | {"objective": "binary:logistic", "eta": 0.8, "min_child_weight": 30}
        data = lib.DMatrix(X, target("binary", Y), weight=WEIGHT)
        return lib.cv(params, data, 40, metrics="auc", early_stopping_rounds=2, **options)

    compare(script)


def test_absent_cells_and_markers_are_missing():
    def script(lib):
        cells = sparse.csr_matrix(np.where(X == 7, 0, X))
        booster = lib.train(SMALL, lib.DMatrix(cells, Y), 6)
        marked = lib.train(SMALL, lib.DMatrix(X, Y, missing=7), 6)
        return booster.inplace_predict(cells), marked.predict(lib.DMatrix(NEW, missing=7))

    compare(script)


def test_a_wide_sparse_table_stays_sparse_and_matches_its_file():
    cells = sparse.random(2000, 1000, 0.01, "csr", random_state=0)
    y, history = cells[:, :30].sum(axis=1).A1, {}
    evals = [(xgb.DMatrix(cells[:99], y[:99]), "part")]
    booster = xgb.train(SMALL, xgb.DMatrix(cells, y), 9, evals, evals_result=history)
    assert booster._is_sparse_fit
    expected = xgboost.Booster(model_file=booster.save_raw()).inplace_predict(cells)
    assert_alike(booster.inplace_predict(cells), expected, 1e-6)
    assert history["part"]["rmse"][-1] == pytest.approx(np.mean((expected - y)[:99] ** 2) ** 0.5)


def test_categories_keep_their_meaning_in_a_file():
    train, new = frame(X), frame(NEW, ("blue", "red", "green"))
    for table in train, new:  # no tree uses the first, and the second has single rows
        table["same"] = pd.Categorical(["a"] * len(table))
        table["code"] = pd.Categorical(np.r_[np.arange(20, 50), X[30:, 0]].astype(int))
    y = Y + 3 * (train["colour"] == "green")
    for writer, reader in (xgb, xgboost), (xgboost, xgb):
        booster = writer.train(SMALL, writer.DMatrix(train, y, enable_categorical=True), 9)
        loaded = reader.Booster(model_file=booster.save_raw("json"))
        assert_alike(loaded.inplace_predict(new), booster.inplace_predict(new), 1e-5)
        assert loaded.feature_names == booster.feature_names
        again = xgboost.Booster(model_file=loaded.save_raw())
        assert_alike(again.inplace_predict(new), booster.inplace_predict(new), 1e-5)
        inside = (booster if writer is xgb else loaded).to_slopewood()
        assert_alike(inside.predict(new), booster.inplace_predict(new), 1e-5)


def test_dumps_are_those_of_the_same_file():
    booster = xgb.train(SMALL, xgb.DMatrix(frame(X), Y + 3 * (X[:, 1] % 3 == 1)), 3)
    peer = xgboost.Booster(model_file=booster.save_raw())
    assert booster.get_dump(with_stats=True) == peer.get_dump(with_stats=True)
    rounded = {"parse_float": lambda text: round(float(text), 5)}
    ours, theirs = (
        json.loads(x.get_dump(dump_format="json")[0], **rounded) for x in (booster, peer)
    )
    assert ours == theirs
    ours, theirs = booster.trees_to_dataframe(), peer.trees_to_dataframe()
    assert [*ours] == [*theirs]
    assert_alike(*(x[["ID", "Feature", "Gain", "Cover"]] for x in (ours, theirs)))


@pytest.mark.parametrize("kind", ["binary", "class", "labels"])
def test_the_classifier(kind, tmp_path):
    def script(lib):
        model = lib.XGBClassifier(**SMALL, early_stopping_rounds=2, learning_rate=0.6)
        evals = [(NEW, target(kind, NEW_Y))]
        model.fit(X, target(kind, Y), sample_weight=WEIGHT, eval_set=evals, verbose=False)
        model.save_model(tmp_path / "model.json")
        loaded = (xgb if lib is xgboost else xgboost).XGBClassifier()
        loaded.load_model(tmp_path / "model.json")
        names = "classes_ n_classes_ best_iteration best_score feature_importances_ intercept_"
        found = {name: getattr(model, name) for name in names.split()}
        predictions = model.predict(NEW), model.predict_proba(NEW), loaded.predict_proba(NEW)
        return found, model.evals_result(), *predictions, model.apply(NEW).shape, loaded.classes_

    compare(script)


def test_the_regressor_and_the_ranker():
    def script(lib):
        model = lib.XGBRegressor(**SMALL, objective=lambda y, p: (p - y, np.ones(len(y))))
        search = GridSearchCV(model, {"n_estimators": [2, 4], "eta": [0.1, 0.9]}, cv=2).fit(X, Y)
        scored = lib.XGBRegressor(**SMALL, n_estimators=3, eval_metric=mean_absolute_error)
        scored.fit(X, Y, eval_set=[(NEW, NEW_Y)], sample_weight_eval_set=[WEIGHT], verbose=0)
        table = pd.DataFrame(X, columns=[*"abcd"]).assign(qid=np.repeat(range(len(GROUP)), GROUP))
        ranker = lib.XGBRanker(**SMALL, n_estimators=1).fit(table, target("class", Y))
        ranked = ranker.predict(table), ranker.score(table, target("class", Y))
        return search.cv_results_["mean_test_score"], scored.evals_result(), *ranked

    compare(script, 5e-3)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_linear_booster_and_forests():
    def script(lib):
        cells = np.nan_to_num(X) - 4
        line = lib.XGBRegressor(booster="gblinear", reg_lambda=0.5, n_jobs=1).fit(cells, Y)
        forest = lib.XGBRFRegressor(**SMALL, n_estimators=30).fit(X, Y)
        return line.coef_, line.predict(cells), forest.score(NEW, NEW_Y)

    compare(script, 0.03)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", ["XGBRegressor", "XGBClassifier", "XGBRanker", "XGBRFClassifier"])
def test_the_estimators_have_xgboosts_parameters(name):
    assert getattr(xgb, name)(eta=1).get_params() == getattr(xgboost, name)(eta=1).get_params()


def test_unusable_settings_are_refused_together_and_harmless_ones_accepted():
    params = {"process_type": "update", "max_dept": 3, "objective": "reg:x", "max_cat_threshold": 3}
    with pytest.raises(sw.ParameterError) as error:
        xgb.train(params, xgb.DMatrix(frame(X), Y))
    for word in "process_type", "max_depth", "reg:x", "max_cat_threshold":
        assert word in str(error.value)
    harmless = {"tree_method": "hist", "verbosity": 0, "max_cached_hist_node": 9, "silent": 1}
    assert_alike(fit(xgb, harmless)[1], fit(xgb, {})[1], 0)
    with pytest.warns(UserWarning, match="no parameter use_label_encoder"):
        xgb.XGBClassifier(n_estimators=1, use_label_encoder=False).fit(X, Y > 0)


def test_bad_data_and_files_are_refused():
    booster = xgb.train({}, xgb.DMatrix(frame(X), Y), 1)
    with pytest.raises(xgb.core.XGBoostError, match="feature_names mismatch"):
        booster.predict(xgb.DMatrix(frame(X).rename(columns={"size": "length"})))
    with pytest.raises(sw.DataError, match=r"label.*row 3"):
        xgb.train({}, xgb.DMatrix(X, np.where(np.arange(len(Y)) == 3, np.nan, Y)))
    with pytest.raises(sw.DataError, match="0, 1 and so on"):
        xgb.XGBClassifier().fit(X, target("class", Y) + 1)
    for contents in b"", b"[1]", b'{"learner": 1}', booster.save_raw()[:-9]:
        with pytest.raises(sw.ModelFileError):
            xgb.Booster(model_file=contents)


def test_the_plots_show_the_models_numbers():
    import matplotlib.pyplot as plt

    plt.switch_backend("Agg")
    model = xgb.XGBRegressor(n_estimators=2).fit(X, Y)
    widths = [bar.get_width() for bar in xgb.plot_importance(model).patches]
    assert widths == sorted(model.get_booster().get_fscore().values())
    assert xgb.plot_tree(model, tree_idx=1).texts
    plt.close("all")


def test_the_stand_ins_import_neither_library():
    script = "import sys; sys.modules.update(xgboost=None, lightgbm=None)\n"
    script += "import slopewood.lightgbm as lgb, slopewood.xgboost as xgb\n"
    script += "X, y = [[0], [1]] * 30, [0, 1] * 30\n"
    script += "text = lgb.LGBMRegressor().fit(X, y).booster_.model_to_string()\n"
    script += "raw = xgb.XGBRegressor().fit(X, y).get_booster().save_raw()\n"
    script += "print(*lgb.Booster(model_str=text).predict([[1]]).round(2), end=' ')\n"
    script += "print(*xgb.Booster(model_file=raw).inplace_predict([[1]]).round(2))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1.0 1.0\n"
