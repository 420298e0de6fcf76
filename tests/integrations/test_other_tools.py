"""skops, shap's plots, skrub, MAPIE and batch scoring, each against the real package."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
import shap
import skops.io
import skrub
from mapie.classification import SplitConformalClassifier
from mapie.regression import CrossConformalRegressor, SplitConformalRegressor
from samples import mixed, relative_error, reviews
from sklearn.pipeline import make_pipeline

import slopewood as sw

TABLE, Y = mixed(400)
NEW, NEW_Y = mixed(1000, seed=1)
CLASSES, NEW_CLASSES = (np.array(["a", "b", "c"])[np.digitize(y, [0.5, 2])] for y in (Y, NEW_Y))
MODEL = sw.BoostRegressor(n_estimators=40).fit(TABLE, Y)
CLASSIFIER = sw.BoostClassifier(n_estimators=10).fit(TABLE, CLASSES)


@pytest.mark.parametrize(
    ("model", "table", "y"),
    [
        (sw.BoostRegressor(effort="fast"), *reviews(300)),
        (sw.BoostRegressor(n_estimators=3, loss="quantile", quantile=[0.1, 0.9]), TABLE, Y),
        (sw.BoostClassifier(n_estimators=3, intervals=True), TABLE, CLASSES),
        (sw.BoostSurvival(n_estimators=3, loss="aft"), TABLE, np.exp(Y)),
        (sw.BoostDistribution(n_estimators=3), TABLE, Y),
        (sw.AdditiveRegressor(n_estimators=3), TABLE, Y),
    ],
)
def test_skops_needs_to_trust_only_the_estimators_class(model, table, y):
    data = skops.io.dumps(model.fit(table, y))
    name = f"slopewood.estimators.classes.{type(model).__name__}"
    assert skops.io.get_untrusted_types(data=data) == [name]
    loaded = skops.io.loads(data, trusted=[name])
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))
    assert str(loaded.summary()) == str(model.summary())


def test_a_damaged_model_in_an_estimators_state_is_refused():
    state = MODEL.__getstate__()
    state["model_"]["contents"] = state["model_"]["contents"][:-1]
    with pytest.raises(sw.ModelFileError, match="truncated"):
        sw.BoostRegressor().__setstate__(state)


SHAP_PLOTS = {
    "bar": shap.plots.bar,
    "beeswarm": shap.plots.beeswarm,
    "violin": shap.plots.violin,
    "heatmap": shap.plots.heatmap,
    "waterfall": lambda values, show: shap.plots.waterfall(values[0], show=show),
    "scatter": lambda values, show: shap.plots.scatter(values[:, "colour"], values, show=show),
    "force": lambda values, show: shap.plots.force(values[0], matplotlib=True, show=show),
}


@pytest.mark.parametrize(
    ("name", "model"), [*((name, MODEL) for name in SHAP_PLOTS), ("waterfall", CLASSIFIER)]
)
def test_shaps_plots_name_the_columns(name, model):
    plt.switch_backend("Agg")
    values = model.explain(TABLE[:40]).to_shap()
    SHAP_PLOTS[name](values if model is MODEL else values[:, :, "b"], show=False)
    texts = " ".join(text.get_text() for text in plt.gcf().findobj(plt.Text))
    plt.close("all")
    assert "colour" in texts
    assert name not in ("waterfall", "scatter") or TABLE["colour"][0] in texts


@pytest.mark.parametrize(
    "to_frame", [lambda table: table, pl.from_pandas], ids=["pandas", "polars"]
)
def test_skrubs_pipeline_learns_the_table(to_frame):
    pipeline = skrub.tabular_pipeline(sw.BoostRegressor(n_estimators=40))
    predicted = pipeline.fit(to_frame(TABLE), Y).predict(to_frame(NEW))
    assert relative_error(predicted, NEW_Y) < 1.3 * relative_error(MODEL.predict(NEW), NEW_Y)


def unprobed(model):
    """The manual's way to keep MAPIE from trying a model on a row of zeros."""
    return make_pipeline(make_pipeline("passthrough", model))


@pytest.mark.parametrize("is_split", [True, False])
def test_mapies_intervals_cover(is_split):
    if is_split:
        conformal = SplitConformalRegressor(unprobed(MODEL), 0.9)
        conformal.conformalize(*mixed(500, seed=2))
    else:
        conformal = CrossConformalRegressor(sw.BoostRegressor(n_estimators=40), 0.9, cv=3)
        conformal.fit_conformalize(TABLE, Y)
    lower, upper = conformal.predict_interval(NEW)[1][..., 0].T
    assert 0.85 < np.mean((lower <= NEW_Y) & (upper >= NEW_Y)) < 0.98


def test_mapies_sets_cover():
    conformal = SplitConformalClassifier(unprobed(CLASSIFIER), 0.9)
    sets = conformal.conformalize(NEW[:500], NEW_CLASSES[:500]).predict_set(NEW[500:])[1][..., 0]
    assert 0.85 < sets[NEW_CLASSES[500:, None] == CLASSIFIER.classes_].mean() < 0.95


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_polars_scores_batches_inside_a_query(engine):
    rows, sent = pl.from_pandas(NEW), pickle.loads(pickle.dumps(MODEL))
    score = pl.struct(*rows.columns).map_batches(
        lambda batch: pl.Series(sent.predict(batch.struct.unnest())),
        return_dtype=pl.Float64,
        is_elementwise=True,
    )
    query = pl.concat([rows.lazy()] * 8).select(score)
    np.testing.assert_array_equal(
        query.collect(engine=engine)[:, 0], np.tile(MODEL.predict(NEW), 8)
    )
