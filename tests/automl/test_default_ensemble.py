"""The default ensemble on real tables, on several threads, and at the sizes where it changes."""

import threading
from unittest import mock

import lightgbm
import numpy as np
import pytest
from samples import relative_error, smooth
from sklearn import datasets
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, cross_val_predict

import slopewood as sw
from slopewood.automl.candidates import budget_for
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs
from slopewood.losses.regression import Squared
from slopewood.training.reading import read_training_set


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "wine"])
def test_it_beats_lightgbms_default_on_a_real_table(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    if name == "diabetes":
        kinds = sw.BoostRegressor, lightgbm.LGBMRegressor
        method, metric = "predict", root_mean_squared_error
    else:
        kinds = sw.BoostClassifier, lightgbm.LGBMClassifier
        method, metric = "predict_proba", log_loss
    folds = KFold(4, shuffle=True, random_state=0)
    ours, theirs = (
        metric(y, cross_val_predict(model, X, y, cv=folds, method=method))
        for model in (kinds[0](), kinds[1](n_jobs=1, verbose=-1))
    )
    assert ours < theirs


def fit_and_count_threads(X, y, n_jobs):
    """A default model, and how many threads its fit started."""
    start = threading.Thread.start
    with mock.patch.object(threading.Thread, "start", autospec=True, side_effect=start) as spy:
        model = sw.BoostRegressor(n_jobs=n_jobs, learning_rate=0.5).fit(X, y)
    return model, spy.call_count


@pytest.mark.parametrize("n_rows", [5000, 60_000])
def test_helper_threads_do_not_change_the_model(n_rows, monkeypatch):
    """The fits run side by side and share the threads. The larger table's pilots see a sample."""
    monkeypatch.setattr("slopewood._runtime.parallel._usable_cores", lambda _: 4)
    X, y = smooth(n_rows, 8 if n_rows < 10_000 else 3, noise=1)
    (serial, n_serial), (threaded, n_threaded) = (fit_and_count_threads(X, y, n) for n in (1, 4))
    assert n_serial == 0
    assert n_threaded >= 3
    np.testing.assert_array_equal(threaded.predict(X), serial.predict(X))
    assert relative_error(serial.predict(X), smooth(n_rows, X.shape[1])[1]) < 0.25


def quick_fit(n_rows, **settings):
    """A default fit that ends after a few rounds. It must still find the target's mean."""
    model = sw.BoostRegressor(learning_rate=0.6, early_stopping_rounds=2, **settings)
    model.fit(*smooth(n_rows, 3, noise=1))
    new_X, mean = smooth(5000, 3, seed=1)
    assert relative_error(model.predict(new_X), mean) < 15 / np.sqrt(min(n_rows, 50_000)) + 0.01
    return model


@pytest.mark.parametrize(("n_rows", "max_bins"), [(9_999, 127), (10_000, 255)])
def test_from_10_000_rows_features_get_more_bins(n_rows, max_bins):
    X = smooth(n_rows, 3)[0]
    np.testing.assert_array_equal(
        quick_fit(n_rows).predict(X), quick_fit(n_rows, max_bins=max_bins).predict(X)
    )


@pytest.mark.parametrize(("n_rows", "is_large"), [(99_999, False), (100_000, True)])
def test_from_100_000_rows_large_leafwise_trees_are_tried_first(n_rows, is_large):
    assert (quick_fit(n_rows).recipe_["members"][0]["max_leaves"] == 63) == is_large


@pytest.mark.parametrize(("n_rows", "n_learned"), [(600_000, 600_000), (700_000, 650_000)])
def test_a_large_table_holds_out_50_000_rows_and_refits_only_if_they_matter(n_rows, n_learned):
    model = quick_fit(n_rows, effort="fast")
    assert model.recipe_["scored_on"].startswith("50,000 ")
    assert model.tree(0).n_rows == n_learned


@pytest.mark.parametrize(("n_columns", "n_folds"), [(20, 5), (2000, 1)])
def test_a_wide_table_gets_fewer_folds(n_columns, n_folds):
    train = read_training_set(Config.of(), FitArgs(*smooth(1000, n_columns))).dataset
    assert budget_for(train, Squared(), Config.of(), has_eval_set=False).n_folds == n_folds
