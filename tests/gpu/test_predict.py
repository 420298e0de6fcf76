"""Predictions and Shapley values on the GPU are the CPU's."""

from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gpu.parity import SMALL
from samples import mixed, smooth, with_gaps

import slopewood as sw
from slopewood.estimators.base import with_model
from slopewood.model.schema import DerivedFeature, Operation


def on_gpu(model):
    return copy(model).set_params(device="cuda")


@pytest.fixture
def classifier(n_rows):
    """Three classes, categories and linear leaves; and some rows with gaps."""
    X, y = mixed(400)
    model = sw.BoostClassifier(**SMALL, linear_leaves=True).fit(X, pd.qcut(y, 3, labels=False))
    rows = mixed(n_rows // 15, 1)[0]
    return model, rows.assign(size=with_gaps(rows["size"], 0.3))


def test_probabilities_match(classifier):
    model, X = classifier
    np.testing.assert_allclose(on_gpu(model).predict_proba(X), model.predict_proba(X), 1e-12)
    stages = [[*each.staged_predict_margin(X)] for each in (on_gpu(model), model)]
    np.testing.assert_allclose(*stages, atol=1e-12)
    record = X.iloc[0].to_dict()
    assert on_gpu(model).predict_proba_one(record) == pytest.approx(model.predict_proba_one(record))


@pytest.mark.parametrize(
    "arrange", [np.asarray, np.asfortranarray, lambda X: X[::2], np.float32, lambda X: X[:0]]
)
def test_arrays_of_any_layout_match_chunk_by_chunk(n_rows, arrange, monkeypatch):
    from slopewood.backends.cuda import binning

    monkeypatch.setattr(binning, "_CHUNK_BYTES", 8 * n_rows)
    X, y = smooth(n_rows)
    model, rows = sw.BoostRegressor(**SMALL).fit(X, y), arrange(with_gaps(X))
    np.testing.assert_array_equal(on_gpu(model).predict(rows), model.predict(rows))


def test_a_model_with_a_trend_matches(n_rows):
    X, y = smooth(n_rows)
    model = sw.BoostRegressor(**SMALL, extrapolate=0).fit(X, y)
    assert on_gpu(model).evaluate(3 * X, y) == pytest.approx(model.evaluate(3 * X, y))
    np.testing.assert_allclose(
        on_gpu(model).explain(3 * X[:4]).values, model.explain(3 * X[:4]).values, atol=1e-12
    )


@pytest.mark.parametrize("n_threads", [7, 2**17], ids=["rows take turns", "trees are divided"])
@pytest.mark.parametrize("has_background", [False, True])
def test_shapley_values_and_interactions_match(classifier, has_background, n_threads, monkeypatch):
    from slopewood.backends.cuda import shap

    model, X = classifier
    monkeypatch.setattr(shap, "_WANTED_THREADS", n_threads)
    asked = {"background": X[:2]} if has_background else {"interactions": True}
    found, expected = on_gpu(model).explain(X, **asked), model.explain(X, **asked)
    for name in "values", "base", *(() if has_background else ("interactions",)):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-11)


@pytest.mark.parametrize("pairs", [False, True])
def test_a_model_with_derived_features_is_explained(classifier, pairs):
    model, X = classifier
    schema, ensemble = model.model_.schema, model.model_.ensemble
    size = schema.names.index("size")
    derived = DerivedFeature(Operation.MASKED, (size,))
    if pairs:
        other = next(j for j in range(schema.n_columns) if j != size and j not in schema.encoded)
        derived = DerivedFeature(Operation.SUM, (size, other))
    terms = ensemble.terms.copy()
    terms["column"][terms["column"] == size] = schema.n_columns
    schema, ensemble = replace(schema, derived=(derived,)), replace(ensemble, terms=terms)
    model = with_model(model, replace(model.model_, schema=schema, ensemble=ensemble))
    found, expected = (each.explain(X, X[:2]).values for each in (on_gpu(model), model))
    np.testing.assert_allclose(found, expected, atol=1e-11)
