"""What the plots draw, read back from their artists."""

from dataclasses import replace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from samples import leaves_of, smooth, with_gaps
from scipy import sparse
from sklearn.exceptions import NotFittedError

import slopewood as sw

matplotlib.use("Agg")

X, Y = smooth(280, noise=0.2)
LONG = r"cost in $ of \frac{ or US$, " + "and a great deal more " * 6 + "to the end"
FRAME = pd.DataFrame({"a": X[:, 0], LONG: X[:, 1], "gappy": with_gaps(X[:, 2])}).assign(
    kind=np.where(X[:, 2] > 0, "_up", "$\\down$"),
    day=pd.to_datetime(1e9 + 1e8 * X[:, 3], unit="s"),
    wait=pd.to_timedelta(2 + X[:, 3], unit="h"),
)
LABELS = np.array(["$low", "_mid", "top$"])[np.digitize(Y, [0, 2])]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    settings = {"max_depth": 3, "linear_leaves": True, "target_statistics": ["kind"]}
    return sw.BoostRegressor(n_estimators=20, **settings).fit(FRAME, Y, eval_set=(FRAME, Y))


@pytest.fixture(scope="module")
def classifier():
    return sw.BoostClassifier(n_estimators=5, max_depth=3).fit(FRAME, LABELS)


def drawn(ax):
    """Render, and see that no label leaves the figure."""
    ax.figure.figure.draw_without_rendering()
    inner, outer = ax.get_tightbbox(), ax.figure.bbox.padded(1)
    assert outer.contains(*inner.min)
    assert outer.contains(*inner.max)
    return ax


def row_labels(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def test_a_learning_curve_is_the_same_recorded_or_scored_again(model, classifier):
    recorded = drawn(sw.plot.learning_curve(model)).lines[0].get_ydata()
    np.testing.assert_array_equal(recorded, model.evals_result_[0]["rmse"])
    np.testing.assert_allclose(
        sw.plot.learning_curve(model, FRAME, Y).lines[0].get_ydata(), recorded
    )
    with pytest.raises(sw.ParameterError, match="no record of scores"):
        sw.plot.learning_curve(classifier)


def test_importance_bars_have_the_models_figures(model):
    ax = drawn(sw.plot.importance(model, top=3))
    expected = np.sort(model.feature_importances_)[::-1][:3]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], expected)
    assert row_labels(ax)[0] == "a"
    assert row_labels(ax)[1].endswith("to the end")
    why = model.explain(FRAME)
    width = sw.plot.importance(why).patches[0].get_width()
    assert width == pytest.approx(np.abs(why.values[:, 0]).mean())


def test_a_waterfall_runs_from_the_base_to_the_margin(classifier):
    why = classifier.explain(FRAME)
    bars = drawn(sw.plot.waterfall(why, 7, output="_mid", top=2)).patches
    assert len(bars) == 3
    assert bars[0].get_x() == pytest.approx(why.base[7, 1])
    end = bars[-1].get_x() + bars[-1].get_width()
    assert end == pytest.approx(classifier.predict_margin(FRAME)[7, 1])
    title = sw.plot.waterfall(why, 7).get_title("left")
    assert classifier.predict(FRAME)[7].strip("$") in title


def test_a_beeswarm_has_a_dot_for_each_row_in_its_own_lane(model):
    why = model.explain(FRAME)
    dots = drawn(sw.plot.beeswarm(why)).collections[0].get_offsets()
    np.testing.assert_array_equal(dots[:, 0], why.values[:, 0])
    assert np.abs(dots[:, 1]).max() <= 0.4


def test_a_tree_shows_every_leafs_equation_without_overlaps(model):
    ax = drawn(sw.plot.tree(model, 1))
    outputs = [text.get_text() for text in ax.texts if "row" in text.get_text()[-6:]][1:]
    leaves = leaves_of(model.tree(1))
    assert sorted(text.count("·") for text in outputs) == sorted(
        len(leaf.slopes) for leaf in leaves
    )
    boxes = [text.get_window_extent() for text in ax.texts]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert sum("node=" in text.get_text() for text in sw.plot.tree(model, max_leaves=2).texts) == 2


def test_an_effect_is_the_mean_prediction_and_shades_what_was_not_seen(model):
    ax = drawn(sw.plot.effect(model, FRAME, "a"))
    for x, y in ax.lines[0].get_xydata()[::40]:
        assert y == pytest.approx(model.predict(FRAME.assign(a=x)).mean())
    below, above = ax.patches
    assert below.get_x() + below.get_width() == pytest.approx(X[:, 0].min())
    assert above.get_x() == X[:, 0].max()


@pytest.mark.filterwarnings("ignore:X has nothing but missing")
def test_the_effect_of_categories_passes_through_derived_columns():
    model = sw.BoostRegressor(n_estimators=5, target_statistics=["kind"])
    model.fit(FRAME.drop(columns="gappy"), Y + 3 * (FRAME["kind"] == "_up"))
    ax = drawn(sw.plot.effect(model, FRAME, "kind"))
    means = dict(zip(row_labels(ax), ax.lines[0].get_xdata(), strict=True))
    assert means["_up"] == pytest.approx(model.predict(FRAME.assign(kind="_up")).mean())
    assert means["(missing)"] == pytest.approx(model.predict(FRAME.assign(kind=None)).mean())


@pytest.mark.parametrize("column", [LONG, "gappy", "day", "wait"], ids=lambda name: name[:5])
def test_each_classs_effect_is_drawn_for_every_kind_of_column(classifier, column):
    ax = drawn(sw.plot.effect(classifier, FRAME, column))
    np.testing.assert_allclose(np.sum([line.get_ydata() for line in ax.lines[:3]], axis=0), 1)
    assert "_mid" in [text.get_text() for text in ax.get_legend().texts]


def test_effects_need_neither_a_dense_table_nor_a_profile():
    model = sw.BoostRegressor(n_estimators=3, loss="poisson", exposure=3)
    model.fit(sparse.csr_array(np.abs(X)), np.exp(Y))
    x, y = sw.plot.effect(model, sparse.csr_array(np.abs(X)), 3).lines[0].get_xydata().T
    np.testing.assert_allclose(y, x * y[-1] / x[-1])
    model.model_ = replace(model.model_, schema=replace(model.model_.schema, profile=None))
    legend = sw.plot.effect(model, np.abs(X), 0).get_legend()
    assert legend.texts[-1].get_text() == "outside these rows"


def test_calibration_compares_groups_means(model, classifier):
    points = drawn(sw.plot.calibration(model, FRAME, Y, bins=4)).lines[1].get_xydata()
    predicted = model.predict(FRAME)
    groups = np.argsort(predicted).reshape(4, -1)
    np.testing.assert_allclose(points.T, [predicted[groups].mean(1), Y[groups].mean(1)])
    ax = drawn(sw.plot.calibration(classifier, FRAME, LABELS, bins=1))
    assert ax.lines[1].get_ydata() == pytest.approx([classifier.score(FRAME, LABELS)])
    ax = sw.plot.calibration(classifier, FRAME, LABELS, bins=1, output="top$")
    assert ax.lines[1].get_ydata() == pytest.approx([np.mean(LABELS == "top$")])


def test_calibration_of_quantiles_counts_the_targets_below():
    model = sw.BoostRegressor(n_estimators=5, loss="quantile", quantile=[0.2, 0.7]).fit(X, Y)
    x, y = sw.plot.calibration(model, X, Y).lines[1].get_data()
    np.testing.assert_allclose([x, y], [[0.2, 0.7], (Y[:, None] <= model.predict(X)).mean(0)])


def test_a_model_of_nothing_and_a_single_row_can_be_drawn():
    flat = sw.BoostRegressor(n_estimators=1).fit(np.ones((5, 2)), np.ones(5))
    why, (_, given) = flat.explain(np.ones((1, 2))), plt.subplots()
    assert sw.plot.effect(flat, np.ones((1, 2)), 0, ax=given) is given
    for ax in sw.plot.importance(flat), sw.plot.tree(flat), sw.plot.waterfall(why):
        assert np.isfinite(drawn(ax).get_xlim()).all()
    assert len(drawn(sw.plot.beeswarm(why)).collections[0].get_offsets()) == 1


def test_bad_arguments_are_named_and_leave_no_figure(model, classifier):
    why = classifier.explain(FRAME)
    for message, plot in {
        "Did you mean 'gappy'": lambda: sw.plot.effect(model, FRAME, "gapy"),
        "output must be one of": lambda: sw.plot.beeswarm(why, output="high"),
        "row must be": lambda: sw.plot.waterfall(why, 280),
        "top must be": lambda: sw.plot.importance(model, top=0),
        "kind must be": lambda: sw.plot.importance(model, "weight"),
        "result of model.explain": lambda: sw.plot.waterfall(model),
        "must be a fitted slopewood": lambda: sw.plot.tree(why),
        "node must be": lambda: sw.plot.tree(model, node=99),
        "has no rows": lambda: sw.plot.effect(model, FRAME[:0], "a"),
    }.items():
        with pytest.raises(ValueError, match=message):
            plot()
    with pytest.raises(NotFittedError):
        sw.plot.importance(sw.BoostRegressor())
    assert not plt.get_fignums()


def test_shaps_own_plots_accept_an_explanation(classifier):
    shap = pytest.importorskip("shap")
    frame = FRAME.drop(columns=LONG).assign(kind=np.where(X[:, 2] > 0, "up", "down"))
    why = sw.BoostClassifier(n_estimators=3).fit(frame, LABELS).explain(frame)
    converted = why.to_shap()[:, :, "_mid"]
    np.testing.assert_array_equal(converted.values, why.values[:, :, 1])
    labels = row_labels(shap.plots.waterfall(converted[0], show=False))
    assert any(f"{frame['kind'][0]} = kind" in text for text in labels)
    plt.close("all")
    assert "gappy" in row_labels(shap.plots.beeswarm(converted, show=False))
    shap.plots.scatter(converted[:, "kind"], show=False)


@pytest.mark.parametrize(
    "settings", [{}, {"loss": "quantile", "quantile": [0.1, 0.5, 0.9]}], ids=str
)
def test_intervals_are_drawn_in_order_and_their_coverage_counted(settings, classifier):
    model = sw.BoostRegressor(n_estimators=10, **settings).fit(X[:140], Y[:140])
    model = model.calibrate(X[140:], Y[140:])
    lower, upper = model.predict_interval(X[80:], 0.8)
    ax = drawn(sw.plot.intervals(model, X[80:], Y[80:], level=0.8))
    np.testing.assert_allclose(sorted(bar.get_y() for bar in ax.patches), np.sort(lower))
    assert (np.diff(ax.lines[0].get_ydata()) >= 0).all()
    is_outside = (Y[80:] < lower) | (Y[80:] > upper)
    assert len(ax.collections[1].get_offsets()) == is_outside.sum()
    assert f"80% intervals hold {1 - is_outside.mean():.1%}" in ax.get_title("left")
    with pytest.raises(sw.ParameterError, match="no prediction intervals"):
        sw.plot.intervals(classifier, FRAME)


def test_long_names_that_differ_only_in_the_middle_stay_apart():
    names = [f"{'reading of the sensor ' * 3}{j}{' in the second hall' * 3}" for j in range(4)]
    frame = pd.DataFrame(X, columns=names)
    model = sw.BoostRegressor(n_estimators=2).fit(frame, Y)
    assert len(set(row_labels(drawn(sw.plot.importance(model))))) == 4
    titles = {sw.plot.effect(model, frame[:3], name).get_title("left") for name in names}
    assert len(titles) == 4


def test_shapes_are_drawn_with_their_bands():
    additive = sw.AdditiveRegressor(n_estimators=20, pairs=[("a", "day")]).fit(FRAME, Y)
    names = ["a", "kind", "a × day"]
    curve, kind, table = ({s.name: s for s in additive.shapes(0.8)}[name] for name in names)
    figure = sw.plot.shapes(additive, names, level=0.8)
    steps, bars, pair = figure.axes
    assert "80% confidence bands" in figure.get_suptitle()
    heights = steps.collections[0].get_paths()[0].vertices[:, 1]
    assert set(heights) == {*curve.lower[:-1], *curve.upper[:-1]}
    ends = [tuple(line[:, 0]) for line in bars.collections[0].get_segments()]
    assert set(ends) == set(zip(kind.lower[:2], kind.upper[:2], strict=True))
    is_hatched = ~np.ma.getmaskarray(pair.collections[1].get_array())
    np.testing.assert_array_equal(is_hatched.T, (table.lower * table.upper <= 0)[:-1, :-1])


def test_an_exposure_is_no_reason():
    model = sw.BoostRegressor(n_estimators=3, loss="poisson", exposure=3).fit(np.abs(X), np.exp(Y))
    why = model.explain(np.abs(X[:20]))
    assert "x3" not in why.importance()
    for ax in sw.plot.importance(why), sw.plot.beeswarm(why), sw.plot.waterfall(why):
        names = {label.get_text().split()[0] for label in ax.get_yticklabels()}
        assert names == set(why.feature_names) - {"x3"}
    last = ax.patches[-1]
    assert last.get_x() + last.get_width() == pytest.approx(model.predict_margin(np.abs(X[:1]))[0])


def test_shapes_draw_each_terms_table(model):
    pairs = [("gappy", "kind"), ("a", "day")]
    additive = sw.AdditiveRegressor(n_estimators=20, n_bags=1, pairs=pairs).fit(FRAME, Y)
    by_name = {shape.name: shape for shape in additive.shapes()}
    steps, bars, pair = sw.plot.shapes(additive, ["a", "kind", "gappy × kind"]).axes
    x, y = steps.lines[0].get_data()
    np.testing.assert_array_equal(x[1:-1], by_name["a"].axes[0].edges)
    np.testing.assert_array_equal(y[:-1], by_name["a"].values[:-1])
    widths = [bar.get_width() for bar in bars.patches]
    np.testing.assert_array_equal(widths, np.sort(by_name["kind"].values[:2]))
    cells = pair.collections[0].get_array()
    np.testing.assert_array_equal(cells, by_name["gappy × kind"].values[:, :2].T)
    for ax in sw.plot.shapes(additive).axes[::3]:
        drawn(ax)
    with pytest.raises(sw.ParameterError, match="terms names 'b'"):
        sw.plot.shapes(additive, "b")
    with pytest.raises(sw.ParameterError, match="has no shapes"):
        sw.plot.shapes(model)
