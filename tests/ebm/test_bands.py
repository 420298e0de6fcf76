"""Confidence bands and rating tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import slopewood as sw


def policies(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows).astype(float),
            "zone": rng.choice(["a", "b", "c"], n_rows),
            "years": rng.uniform(0, 2, n_rows).round(1),
        }
    )
    table.loc[::9, "age"] = np.nan
    rate = np.where(table["zone"] == "a", 2, 1) * np.where(table["age"] < 30, 2, 1)
    return table, rng.poisson(rate * table["years"])


TABLE, CLAIMS = policies(1500)
SETTINGS = {"loss": "poisson", "exposure": "years", "max_bins": 10}


@pytest.fixture(scope="module")
def model():
    return sw.AdditiveRegressor(**SETTINGS, pairs=1, n_estimators=30).fit(TABLE, CLAIMS)


def test_a_band_is_the_jackknife_interval_of_the_group_means():
    rng = np.random.default_rng(0)
    x, group = np.arange(400) % 2, np.arange(400) // 50
    y = x + rng.normal(size=400)
    model = sw.AdditiveRegressor(n_estimators=60).fit(x[:, None], y, group=group)
    differences = y[1::2].reshape(8, -1).mean(axis=1) - y[::2].reshape(8, -1).mean(axis=1)
    (shape,) = model.shapes(0.9)
    expected = stats.ttest_1samp(differences / 2, 0).confidence_interval(0.9)
    np.testing.assert_allclose([shape.lower[1], shape.upper[1]], expected, atol=1e-3)


@pytest.mark.parametrize("loss", ["squared", "poisson", "log"])
def test_bands_cover_the_true_shapes_and_are_not_much_wider_than_that_needs(loss):
    scaled = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x, codes = rng.random(1500), rng.integers(20, size=1500)
        truth = {"x": np.sin(5 * x), "kind": rng.normal(0, 0.4, 20)[codes]}
        margin = sum(truth.values())
        y = {
            "squared": rng.normal(margin),
            "poisson": rng.poisson(np.exp(margin)),
            "log": rng.logistic(margin) > 0,
        }[loss]
        kind = sw.AdditiveClassifier if loss == "log" else sw.AdditiveRegressor
        table = pd.DataFrame({"x": x, "kind": codes.astype(str)})
        for shape in kind(loss=loss, pairs=0).fit(table, y).shapes():
            (axis,), true = shape.axes, truth[shape.name]
            if axis.edges is None:
                cells = pd.Index(axis.categories).get_indexer(table["kind"])
            else:
                cells = np.searchsorted(axis.edges, x, "right")
            errors = true - true.mean() - shape.values[cells]
            scaled.append(np.abs(errors) / (shape.upper - shape.values)[cells])
    assert np.mean(np.array(scaled) < 1) > 0.9
    assert np.mean(np.array(scaled) < 0.5) < 0.85


@pytest.mark.parametrize("unit", [2.0**665, 2.0**-665], ids=["1e200", "1e-200"])
def test_bands_follow_the_targets_unit(unit):
    model = sw.AdditiveRegressor(n_estimators=5, pairs=0)
    first, second = (model.fit(TABLE, CLAIMS * k).shapes()[0].upper for k in (1, unit))
    np.testing.assert_allclose(second / unit, first)


def test_the_rating_table_counts_each_cells_rows_and_prices_them(model):
    table = model.rating_table().set_index(["term", "label", "second_label"])
    rows = TABLE[TABLE["years"] > 0].assign(age=lambda rows: rows["age"].isna())
    totals = table[["rows", "exposure"]]
    np.testing.assert_allclose(totals.groupby("term").sum(), [[len(rows), rows["years"].sum()]] * 4)
    for zone, years in rows.groupby("zone")["years"]:
        np.testing.assert_allclose(totals.loc["zone", zone, ""], [len(years), years.sum()])
    years = rows["years"][rows["age"] & (rows["zone"] == "b")]
    np.testing.assert_allclose(totals.loc["age × zone", "missing", "b"], [len(years), years.sum()])
    cells = [("(intercept)", "all", ""), ("age", "missing", ""), ("zone", "b", "")]
    price = table["relativity"][[*cells, ("age × zone", "missing", "b")]].prod()
    assert model.predict_one({"age": None, "zone": "b", "years": 3}) == pytest.approx(3 * price)
    np.testing.assert_allclose(np.log(table["relativity_upper"]), table["upper"])
    assert ((table["lower"] < table["value"]) & (table["value"] < table["upper"]))[1:].all()


def test_a_loaded_model_has_the_same_table(model, tmp_path):
    model.save(tmp_path / "m.slope")
    assert sw.load(tmp_path / "m.slope").rating_table(0.8).equals(model.rating_table(0.8))


def test_each_class_has_its_own_rows():
    classes = np.array(["none", "one", "more"])[CLAIMS.clip(max=2)]
    model = sw.AdditiveClassifier(n_estimators=9, pairs=0, n_bags=11).fit(TABLE, classes)
    table = model.rating_table(backend="polars").filter(term="zone", output="none")
    shape = next(shape for shape in model.shapes() if shape.name == "zone")
    assert table.columns == ["term", "label", "output", "rows", "value", "lower", "upper"]
    np.testing.assert_array_equal(table["upper"], shape.upper[:, 1])
    assert table["rows"].to_list() == [(TABLE["zone"] == zone).sum() for zone in table["label"]]


def test_a_start_margin_gives_the_bands_of_an_exposure():
    table, claims = TABLE[TABLE["years"] > 0], CLAIMS[TABLE["years"] > 0]
    first = sw.AdditiveRegressor(**SETTINGS, pairs=0).fit(table, claims).rating_table()
    model = sw.AdditiveRegressor(loss="poisson", max_bins=10, pairs=0)
    model.fit(table[["age", "zone"]], claims, start_margin=np.log(table["years"]))
    second = model.rating_table()
    ends = [t[t["term"] == "zone"][["lower", "upper"]] for t in (first, second)]
    np.testing.assert_allclose(*ends, atol=0.02)
    cells = second["label"].isin(["all", "a"]) | (second["term"] + second["label"] == "agemissing")
    margin = model.predict_margin(pd.DataFrame({"age": [np.nan], "zone": ["a"]}), start_margin=0)
    assert second["value"][cells].sum() == pytest.approx(margin[0], abs=1e-12)


def test_a_model_without_bands_has_a_table_but_refuses_a_level(model):
    single = sw.AdditiveRegressor(**SETTINGS, n_bags=1, n_estimators=3).fit(TABLE, CLAIMS)
    for without, has_rows in (single, True), (sw.average([model, single]), False):
        table = without.rating_table()
        assert ("rows" in table, "lower" in table, "relativity" in table) == (has_rows, False, True)
        assert without.shapes()[0].lower is None
        with pytest.raises(sw.ParameterError, match="level needs confidence bands"):
            without.shapes(0.95)
    with pytest.raises(sw.ParameterError, match="level must be"):
        model.rating_table(95)
    with pytest.raises(sw.ParameterError, match="backend must be"):
        model.rating_table(backend="excel")


def test_a_model_without_terms_is_its_intercept():
    table = sw.AdditiveRegressor().fit(np.ones((30, 1)), np.arange(30)).rating_table()
    assert table.to_dict("records") == [{"term": "(intercept)", "label": "all", "value": 14.5}]
