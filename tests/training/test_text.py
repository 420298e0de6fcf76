"""The default learns from text, and text works with every other feature."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import opened, reviews, saved_bytes

import slopewood as sw

(X, Y), (NEW, NEW_Y) = reviews(600), reviews(300, 1)
NEW.loc[:2, "review"] = [None, "", "?!"]
TEXT = {"n_estimators": 30, "text_features": "review"}


@cache
def default_model():
    rng = np.random.default_rng(5)
    ids = [f"order-{number:x}" for number in rng.integers(2**40, size=len(X))]
    shops = [f"shop {number}" for number in rng.integers(60, size=len(X))]
    return sw.BoostRegressor(n_jobs=1).fit(X.assign(order=ids, shop=shops), Y)


def error(model, table=NEW):
    return np.std(model.predict(table)[3:] - NEW_Y[3:])


def test_the_default_finds_the_text_and_leaves_out_the_identifiers():
    facts = default_model().summary().facts
    assert (facts["Read as text"], facts["Read as categories"]) == ("review", "shop")
    assert facts["Read as identifiers (left out)"] == "order"
    assert error(default_model(), NEW.assign(order="new", shop="shop 1")) < 0.5


def test_a_plain_fit_reads_text_only_if_asked_and_the_default_can_be_told_not_to():
    assert error(sw.BoostRegressor(**TEXT).fit(X, Y)) < 0.55
    assert error(sw.BoostRegressor(n_estimators=30).fit(X, Y)) > 1
    assert error(sw.BoostRegressor(effort="fast", text_features=[]).fit(X, Y)) > 1
    declared = sw.BoostRegressor(effort="fast").fit(X.astype({"review": "category"}), Y)
    assert error(declared) > 1


def test_text_without_spaces_is_learned():
    rng = np.random.default_rng(0)
    letters = rng.choice([chr(code) for code in range(0x4E00, 0x4E40)], (900, 12))
    table, y = pd.DataFrame({"text": [*map("".join, letters)]}), (letters < "\u4e04").any(axis=1)
    model = sw.BoostClassifier(effort="fast").fit(table[:600], y[:600])
    assert model.score(table[600:], y[600:]) > 0.9


def test_text_that_says_nothing_is_not_learned_even_if_rows_are_repeated():
    noise = np.random.default_rng(0).normal(size=len(X))
    table, y = pd.concat([X, X]), np.tile(noise, 2)
    assert not sw.BoostRegressor(effort="fast").fit(table, y).model_.schema.text_columns
    forced = sw.BoostRegressor(effort="fast", text_features=["review"]).fit(table, y)
    assert forced.predict(NEW).std() < 0.15


def test_every_way_to_predict_agrees(tmp_path):
    model = sw.BoostRegressor(**TEXT).fit(X, Y)
    expected = model.predict(NEW)
    model.save(tmp_path / "m.slope")
    for other in sw.load(tmp_path / "m.slope"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(other.predict(pl.from_pandas(NEW)), expected)
        np.testing.assert_array_equal([*map(other.predict_one, NEW.to_dict("records"))], expected)
    shouted = NEW.assign(review=NEW["review"].str.upper().str.replace(" ", " ; "))
    np.testing.assert_array_equal(model.predict(shouted), expected)
    with pytest.raises(sw.ColumnTypeError, match="'review' held"):
        model.predict(NEW.assign(review=1.5))


def test_the_model_is_the_same_for_any_library_threads_or_rows_of_no_weight(tmp_path):
    expected = sw.BoostRegressor(**TEXT, n_jobs=1).fit(X, Y).predict(NEW)
    X.to_parquet(tmp_path / "rows.parquet")
    for table in pl.from_pandas(X), tmp_path / "rows.parquet":
        np.testing.assert_array_equal(
            sw.BoostRegressor(**TEXT).fit(table, Y).predict(NEW), expected
        )
    weight = np.repeat([1, 0], [len(X), len(NEW)])
    padded = sw.BoostRegressor(**TEXT).fit(pd.concat([X, NEW]), np.append(Y, -NEW_Y), weight)
    np.testing.assert_allclose(padded.predict(NEW), expected, atol=1e-6)


def test_the_file_keeps_no_word_of_a_single_row(tmp_path):
    table, y = X.copy(), Y.copy()
    table.loc[0, "review"], y[0] = "call zbygniew zbygniew", 9.0
    model = sw.BoostRegressor(**TEXT).fit(pd.concat([table, table[:1]]), np.append(y, 9.0))
    contents = b"".join(opened(saved_bytes(model, tmp_path)))
    assert b"great" in contents
    assert not any(part in contents for part in (b"zby", b"gnie"))


def test_shap_values_credit_the_column_and_list_its_words():
    model, rows = default_model(), NEW[:12].assign(order="new", shop="shop 1")
    rows.loc[3, "review"] = "Lovely, but awful and BROKEN"
    explanation = model.explain(rows)
    np.testing.assert_allclose(
        explanation.values.sum(axis=1) + explanation.base, model.predict(rows)
    )
    assert [*explanation.importance()][:2] == [*model.importance()][:2] == ["review", "price"]
    words = explanation.words(3)
    assert words["lovely"] > 0 > max(words["awful"], words["broken"])
    assert (explanation.words(0), explanation.cell_text(3, 0)) == ({}, rows.loc[3, "review"])


@pytest.mark.parametrize("has_pairs", [False, True])
def test_shap_values_with_a_background_match_brute_force(has_pairs):
    def widened(table):
        return table.assign(size=np.random.default_rng(3).normal(size=len(table)))

    table, rows = widened(X), widened(NEW)
    settings = {"effort": "standard"} if has_pairs else TEXT
    model = sw.BoostRegressor(**settings).fit(table, Y + 3 * table["price"] * table["size"])
    assert model.model_.explainer.inputs.combines_columns == has_pairs
    rows, background = rows[:8], rows[20:25]

    def mean_with(known):
        mixed = [background.assign(**row[known]) for _, row in rows.iterrows()]
        return model.predict(pd.concat(mixed)).reshape(len(rows), -1).mean(axis=1)

    others = [([], 1 / 3), (["price"], 1 / 6), (["size"], 1 / 6), (["price", "size"], 1 / 3)]
    expected = sum(w * (mean_with([*known, "review"]) - mean_with(known)) for known, w in others)
    np.testing.assert_allclose(model.explain(rows, background).values[:, 0], expected, atol=1e-9)


def test_intervals_cover_new_texts():
    model = sw.BoostRegressor(**TEXT, intervals=True).fit(X, Y)
    lower, upper = model.predict_interval(NEW, 0.9)
    assert 0.84 < np.mean((lower <= NEW_Y) & (upper >= NEW_Y)) < 0.97
    assert np.median(upper - lower) < 2.2


def test_a_warm_start_equals_one_longer_fit():
    model = sw.BoostRegressor(**TEXT | {"n_estimators": 20}, warm_start=True).fit(X, Y)
    longer = sw.BoostRegressor(**TEXT).fit(X, Y).predict(NEW)
    np.testing.assert_allclose(model.set_params(n_estimators=30).fit(X, Y).predict(NEW), longer)


@pytest.mark.parametrize(
    "estimator",
    [
        sw.BoostDistribution(),
        sw.BoostRegressor(booster="linear"),
        sw.BoostRegressor(**TEXT, linear_leaves=True, early_stopping_rounds=5),
    ],
)
def test_other_kinds_of_model_learn_from_text(estimator):
    assert error(estimator.fit(X, Y, eval_set=(NEW, NEW_Y))) < 0.6


def test_each_class_has_its_own_score_and_models_can_be_averaged():
    grades, new_grades = (
        np.array(["low", "mid", "top"])[np.digitize(y, [-1, 1])] for y in (Y, NEW_Y)
    )
    models = [sw.BoostClassifier(**TEXT).fit(X[start::2], grades[start::2]) for start in (0, 1)]
    averaged = sw.average(models)
    assert averaged.score(NEW, new_grades) > 0.7
    np.testing.assert_allclose(
        averaged.predict_margin(NEW), sum(model.predict_margin(NEW) for model in models) / 2
    )
    explanation = models[0].explain(NEW[:1].assign(review="great"))
    assert (
        explanation.words(0, output="top")["great"]
        > 0
        > explanation.words(0, output="low")["great"]
    )


@pytest.mark.parametrize(
    ("settings", "column"),
    [
        ({"text_features": ["price"]}, "price"),
        ({"text_features": "reviews"}, "reviews"),
        ({"text_features": "review", "categorical_features": 0}, "review"),
        ({"text_features": "review", "validation_group": "review"}, "review"),
    ],
)
def test_a_column_that_cannot_be_text_is_refused_by_name(settings, column):
    with pytest.raises(sw.ParameterError, match="text_features") as caught:
        sw.BoostRegressor(**settings).fit(X, Y)
    assert caught.value.column == column
