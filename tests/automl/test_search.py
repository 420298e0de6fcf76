"""The default ensemble, on the tables that tend to break one."""

import numpy as np
import pandas as pd
import pytest
from samples import mixed, nodes_of, relative_error, saved_bytes, smooth, trees_of
from sklearn.metrics import log_loss

import slopewood as sw

TABLE, Y = mixed(800)
NEW, NEW_Y = mixed(2000, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return sw.BoostRegressor().fit(TABLE, Y)


def products(n_rows, seed):
    X = np.random.default_rng(seed).uniform(1, 2, (n_rows, 4))
    return X, np.sin(9 * (X[:, 0] - X[:, 1])) + X[:, 2]


def test_it_beats_a_plain_fit(fitted):
    plain = sw.BoostRegressor(n_estimators=100).fit(TABLE, Y)
    assert relative_error(fitted.predict(NEW), NEW_Y) < 0.95 * relative_error(
        plain.predict(NEW), NEW_Y
    )


def test_the_model_does_not_depend_on_the_threads(fitted):
    for n_jobs in 1, 2:
        again = sw.BoostRegressor(n_jobs=n_jobs).fit(TABLE, Y)
        np.testing.assert_array_equal(again.predict(NEW), fitted.predict(NEW))


def test_it_saves_reports_and_continues(fitted, tmp_path):
    before = saved_bytes(fitted, tmp_path)
    loaded = sw.load(tmp_path / "model.slope")
    assert saved_bytes(loaded, tmp_path) == before
    assert str(loaded.summary()) == str(fitted.summary())
    assert sum(member["weight"] for member in loaded.recipe_["members"]) == pytest.approx(1)
    loaded.set_params(warm_start=True, n_estimators=loaded.n_estimators_ + 5).fit(NEW, NEW_Y)
    assert loaded.score(NEW, NEW_Y) > fitted.score(NEW, NEW_Y)


def test_a_summary_keeps_names_as_text():
    X, y = products(400, 0)
    table = pd.DataFrame(X, columns=["<script>a", "b", "c", "d"])
    html = sw.BoostRegressor().fit(table, y).summary()._repr_html_()
    assert "&lt;script&gt;a" in html
    assert "<script" not in html


def test_a_difference_of_two_columns_is_found():
    model = sw.BoostRegressor().fit(*products(600, 0))
    assert any(set(feature.sources) == {0, 1} for feature in model.model_.schema.derived)
    X, y = products(2000, 1)
    plain = sw.BoostRegressor(n_estimators=300, linear_leaves=True).fit(*products(600, 0))
    assert relative_error(model.predict(X), y) < relative_error(plain.predict(X), y) / 2


def test_no_derived_column_breaks_a_constraint():
    X, y = products(600, 0)
    model = sw.BoostRegressor(monotone_constraints={0: 1}).fit(X, y)
    sweeps = np.repeat(X[:30, None], 50, axis=1)
    sweeps[:, :, 0] = np.linspace(0, 3, 50)
    assert np.diff(model.predict(sweeps.reshape(-1, 4)).reshape(30, 50)).min() > -1e-9
    model = sw.BoostRegressor(interaction_constraints=[[0, 2], [1, 3]]).fit(X, y)
    corners = [
        model.predict(np.c_[a[:, 0], b[:, 1], X[:99, 2:]])
        for a in (X[:99], X[99:198])
        for b in (X[:99], X[99:198])
    ]
    np.testing.assert_allclose(corners[0] + corners[3], corners[1] + corners[2], atol=1e-9)


def test_what_the_user_sets_holds_for_every_tree():
    settings = {"max_depth": 2, "linear_leaves": False, "min_samples_leaf": 30}
    model = sw.BoostRegressor(**settings, learning_rate=0.4).fit(*smooth(500, noise=0.3))
    trees = [[*nodes_of(root)] for root in trees_of(model)]
    assert max(map(len, trees)) == 7
    assert min(node.n_rows for tree in trees for node in tree) >= 30
    assert not len(model.model_.ensemble.terms)
    assert not any("learning_rate" in member for member in model.recipe_["members"])


@pytest.mark.parametrize("seed", range(3))
def test_twenty_rows_teach_something(seed):
    model = sw.BoostRegressor().fit(*smooth(20, seed=seed, noise=0.1))
    X, y = smooth(500, seed=9)
    assert relative_error(model.predict(X), y) < 0.9


def test_a_class_that_is_seen_once_is_kept():
    X, y = smooth(300)
    labels = np.where(np.arange(300) == 7, "rare", np.where(y > 1, "high", "low"))
    model = sw.BoostClassifier().fit(X, labels)
    assert model.classes_.tolist() == ["high", "low", "rare"]
    assert model.score(X, labels) > 0.95
    assert 0 < model.predict_proba(X)[:, 2].mean() < 0.02


@pytest.mark.filterwarnings("ignore:X holds categories unseen")
def test_an_id_column_does_no_harm(fitted):
    def with_ids(table, first):
        return table.assign(id=[f"row {first + i}" for i in range(len(table))])

    model = sw.BoostRegressor().fit(with_ids(TABLE, 0), Y)
    error = relative_error(model.predict(with_ids(NEW, 1000)), NEW_Y)
    assert error < 1.05 * relative_error(fitted.predict(NEW), NEW_Y)


def test_rows_without_weight_teach_nothing():
    weight = np.arange(len(Y)) % 3
    models = [sw.BoostRegressor().fit(TABLE, np.where(weight, Y, junk), weight) for junk in (0, 99)]
    np.testing.assert_array_equal(*(model.predict(NEW) for model in models))


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_targets_give_a_constant_despite_many_categories(seed):
    rng = np.random.default_rng(seed)
    table = TABLE.assign(many=rng.integers(300, size=len(Y)).astype(str))
    y, labels = rng.permutation(Y), rng.permutation(Y > 1)
    model = sw.BoostRegressor().fit(table, y)
    assert model.predict(table).std() < 0.1 * y.std()
    model = sw.BoostClassifier().fit(table, labels)
    flat = log_loss(labels, np.full(len(y), labels.mean()))
    assert log_loss(labels, model.predict_proba(table)) > 0.97 * flat


def test_an_eval_set_takes_the_place_of_the_holdout():
    model = sw.BoostRegressor(effort="fast").fit(TABLE, Y, eval_set=(NEW, NEW_Y))
    assert "eval_set" in model.recipe_["scored_on"]
    assert model.recipe_["held-out_score"] == pytest.approx(model.evaluate(NEW, NEW_Y))


def test_more_effort_tries_more():
    X, y = smooth(300, noise=0.5)
    models = [sw.BoostRegressor(effort=effort).fit(X, y) for effort in ("fast", "standard", "best")]
    counts = [len(model.recipe_["members"]) for model in models]
    assert 2 == counts[0] < counts[1] < counts[2]


def test_a_time_limit_that_has_passed_still_gives_a_model():
    model = sw.BoostRegressor(time_limit=1e-9).fit(TABLE, Y)
    assert model.n_estimators_ <= 2
    assert np.isfinite(model.predict(NEW)).all()


def test_many_classes_of_few_rows_give_a_small_model_that_has_learned(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 100
    X = rng.normal(size=(100, 6))[y] + rng.normal(0, 0.3, (2000, 6))
    model = sw.BoostClassifier().fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > 0.7
    assert len(saved_bytes(model, tmp_path)) < 15e6
