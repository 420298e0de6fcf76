"""A model tells nothing of a category that one row had, nor of a column that it does not use."""

import pickle

import numpy as np
import pandas as pd
import pytest
from samples import opened

import slopewood as sw

RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "email": [f"person{i}@example.org" for i in range(200)],
        "team": np.where(np.arange(200) == 5, "only-me", RNG.choice(["red", "blue"], 200)),
        "age": RNG.uniform(20, 60, 200),
    }
)
SALARY = (
    1000 * PEOPLE["age"] + 9000 * (PEOPLE["team"] == "red") + RNG.normal(0, 500, 200)
).to_numpy()


def every_form(model, folder):
    forms = pickle.dumps(model)
    for suffix in "slope", "sql", "c", "onnx":
        (model.save if suffix == "slope" else model.export)(path := folder / f"model.{suffix}")
        forms += b"".join(opened(path.read_bytes())) if suffix == "slope" else path.read_bytes()
    return forms


@pytest.mark.parametrize(
    "rows",
    [np.r_[:200], np.r_[:200, :200], np.r_[:200, np.full(40, 5)]],
    ids=["once", "twice", "one often"],
)
@pytest.mark.parametrize(
    "model",
    [
        sw.BoostRegressor(),
        sw.BoostRegressor(n_estimators=20, intervals=True),
        sw.BoostRegressor(n_estimators=20, target_statistics=["email", "team"]),
        sw.AdditiveRegressor(),
    ],
    ids=["default", "plain", "statistics", "additive"],
)
def test_a_category_of_one_row_is_in_no_file(model, rows, tmp_path):
    forms = every_form(model.fit(PEOPLE.iloc[rows], SALARY[rows]), tmp_path)
    assert b"example.org" not in forms
    assert b"only-me" not in forms
    assert b"red" in forms


def test_a_pair_of_categories_of_one_row_has_no_entry():
    rng = np.random.default_rng(0)
    codes = rng.integers(30, size=(3000, 2))
    table = pd.DataFrame(codes.astype(str), columns=["a", "b"])
    y = rng.normal(size=(30, 30))[*codes.T] + rng.normal(size=(2, 30))[[0, 1], codes].sum(axis=1)
    schema = sw.BoostRegressor().fit(table, y + rng.normal(0, 0.1, 3000)).model_.schema
    pairs = [derived for derived in schema.derived if len(derived.sources) == 2]
    assert {len(pair.keys) for pair in pairs} == {(table.value_counts() > 1).sum()}


@pytest.mark.parametrize("settings", [{}, {"target_statistics": "team"}])
def test_an_unused_column_keeps_no_names_until_more_trees_use_it(settings, tmp_path):
    model = sw.BoostRegressor(n_estimators=1, max_depth=1, warm_start=True, **settings)
    assert b"blue" not in every_form(model.fit(PEOPLE, SALARY), tmp_path)
    continued = sw.load(tmp_path / "model.slope").set_params(n_estimators=40).fit(PEOPLE, SALARY)
    whole = sw.BoostRegressor(n_estimators=40, max_depth=1, **settings).fit(PEOPLE, SALARY)
    assert whole.importance()["team"] > 0
    np.testing.assert_allclose(continued.predict(PEOPLE), whole.predict(PEOPLE))
