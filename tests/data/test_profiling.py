import numpy as np
import pandas as pd
import pytest
from samples import smooth, with_gaps
from scipy import sparse

import slopewood as sw
from slopewood.data.profiling import MAX_SPARSE_COLUMNS
from slopewood.data.table import Table, open_source

X, Y = smooth(9001)
X[:, 1:3] = with_gaps(X[:, 1:3]) + 2
LAYOUTS = [np.asarray, np.asfortranarray, sparse.csr_array, lambda X: X.astype(object)]


def profile_of(table, weight=None):
    return Table.learn(open_source(table), weight).schema.profile


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("share", [1, 0.4])
def test_ranges_are_exact_over_the_rows_of_positive_weight(layout, share):
    is_active = np.random.default_rng(1).random(len(X)) < share
    profile = profile_of(layout(X), is_active.astype(float))
    np.testing.assert_array_equal(profile.spans["low"], np.nanmin(X[is_active], axis=0))
    np.testing.assert_array_equal(profile.spans["high"], np.nanmax(X[is_active], axis=0))
    np.testing.assert_allclose(profile.spans["missing"], [0, 0.15, 0.15, 0], rtol=0.45)
    expected = np.nanquantile(X, np.arange(1, 10) / 10, axis=0).T
    np.testing.assert_allclose(profile.deciles, expected[: len(profile.deciles)], atol=0.25)


def test_every_kind_of_column_is_profiled_and_saved(tmp_path):
    rows = np.arange(1000)
    frame = pd.DataFrame(
        {
            "whole": pd.array([None, *rows[1:]], "Int64"),
            "day": pd.to_datetime(rows, unit="D"),
            "id": np.where(rows < 400, rows, 0).astype(str),
            "flag": rows > 5,
            "empty": None,
        }
    )
    sw.BoostRegressor(n_estimators=1).fit(frame, rows).save(tmp_path / "model")
    schema = sw.load(tmp_path / "model").model_.schema
    spans, origin = schema.profile.spans, schema.column(1).origin
    np.testing.assert_array_equal(spans["low"], [1, -origin, np.nan, 0, np.nan])
    np.testing.assert_array_equal(spans["high"], [999, 999 * 86400 - origin, np.nan, 1, np.nan])
    assert (spans["missing"] > 0).tolist() == [True, False, False, False, True]
    assert spans["rare"].tolist() == [0, 0, 0.399, 0, 0]


def test_a_very_wide_sparse_table_keeps_its_fullest_columns():
    columns = np.append(np.arange(50_000) * 20, [999_999] * 5)
    rows = np.arange(len(columns)) % 100
    spans = profile_of(sparse.csr_array((np.full(len(rows), 3.0), (rows, columns)))).spans
    assert len(spans) == MAX_SPARSE_COLUMNS
    assert spans[-1].item() == (999_999, 0, 3, 0, 0)


def test_more_training_and_averaging_widen_the_profile():
    days = pd.DataFrame({"day": pd.to_datetime(np.arange(200), unit="D")})
    early = sw.BoostRegressor(n_estimators=1, warm_start=True).fit(days[:100], Y[:100])
    late = sw.BoostRegressor(n_estimators=1).fit(days[100:], Y[:100])
    averaged = sw.average([early, late])
    for model in averaged, early.set_params(n_estimators=2).fit(days[100:], Y[:100]):
        schema = model.model_.schema
        ends = schema.profile.spans[["low", "high"]][0].item()
        assert [end + schema.column(0).origin for end in ends] == [0, 199 * 86400]


def test_threads_share_the_rows_of_a_large_array(monkeypatch):
    monkeypatch.setattr("slopewood.data.profiling._CELLS_PER_THREAD", 1000)
    X = np.random.default_rng(0).normal(size=(150_001, 3))
    X[-1, 1] = X[:100_000, 2] = np.nan
    spans = Table.learn(open_source(X), None, n_threads=3).schema.profile.spans
    np.testing.assert_array_equal(spans["low"], np.nanmin(X, axis=0))
    np.testing.assert_array_equal(spans["high"], np.nanmax(X, axis=0))
    np.testing.assert_array_equal(spans["missing"] > 0, [False, True, True])
