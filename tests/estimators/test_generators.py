"""Synthetic rows and imputation, against known distributions."""

import datetime as dt
from dataclasses import replace

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse, stats
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import slopewood as sw
from slopewood.data import gaussian

COVARIANCE = np.array([[1, 0.8, -0.5], [0.8, 1, -0.3], [-0.5, -0.3, 1]])


def normal_rows(n_rows, seed):
    return np.random.default_rng(seed).multivariate_normal([1, 2, 3], COVARIANCE, n_rows)


def with_gaps(cells, share=0.2):
    return np.where(np.random.default_rng(5).random(cells.shape) < share, np.nan, cells)


def conditional_means(cells, mean=(1, 2, 3)):
    """Each gap's mean under the true distribution, row by row."""
    filled = cells - mean
    for row in filled:
        gaps, seen = np.isnan(row), ~np.isnan(row)
        row[gaps] = COVARIANCE[gaps][:, seen] @ np.linalg.solve(
            COVARIANCE[seen][:, seen], row[seen]
        )
    return filled + mean


def customers(n_rows, seed):
    rng = np.random.default_rng(seed)
    town = rng.choice(["Oslo", "Bergen", "Rome"], n_rows, p=[0.5, 0.2, 0.3])
    spent = np.where(rng.random(n_rows) < 0.4, 0, rng.lognormal(3 + (town == "Rome"), 0.5).round(2))
    age = np.where(
        rng.random(n_rows) < 0.5 * (town == "Oslo"), np.nan, rng.integers(18, 80, n_rows)
    )
    country = np.where(town == "Rome", "Italy", "Norway")
    return pd.DataFrame({"country": country, "town": town, "spent": spent, "age": age})


def typed_table(has_gaps):
    """Few rows of many types. A column follows the row's place in a cycle of three."""
    cycle = np.arange(36) % 3
    start = pd.Timestamp("2024-03-01")
    table = pd.DataFrame(
        {
            "whole": pd.array(2**60 + cycle, "Int64"),
            "single": np.float32(0.1) * cycle.astype(np.float32),
            "flag": pd.array(cycle == 1, "boolean"),
            "text": np.array(["a", "b", "c"])[cycle],
            "size": pd.Categorical.from_codes(cycle, ["S", "M", "L"], ordered=True),
            "day": start + pd.to_timedelta(cycle, "D"),
            "zoned": (start + pd.to_timedelta(cycle, "h")).tz_localize("Europe/Oslo"),
            "wait": pd.to_timedelta(cycle, "min"),
        }
    )
    # The last column keeps the rows from being mere duplicates.
    return table.mask(np.eye(36, 8, dtype=bool) & has_gaps).assign(other=np.arange(36) % 7)


def as_polars(table):
    sizes = pl.col("size").cast(pl.String).cast(pl.Enum(["S", "M", "L"]))
    return pl.from_pandas(table).with_columns(sizes, pl.col("day").cast(pl.Date))


def as_arrow(table):
    return pa.Table.from_pandas(table.astype({"size": object})).replace_schema_metadata()


LIBRARIES = pytest.mark.parametrize("convert", [pd.DataFrame, as_polars, as_arrow])


def types_of(table):
    return type(table), [*table.dtypes.items()] if type(table) is pd.DataFrame else table.schema


def as_pandas(table):
    return table if type(table) is pd.DataFrame else table.to_pandas()


def test_synthetic_rows_have_a_normal_distributions_moments_and_are_no_copies():
    train, held_out = normal_rows(1000, 0), normal_rows(2000, 1)
    rows = sw.BoostSynthesizer().fit(train).sample(2000)
    np.testing.assert_allclose(rows.mean(axis=0), train.mean(axis=0), atol=0.08)
    np.testing.assert_allclose(np.cov(rows.T), np.cov(train.T), atol=0.12)
    search = NearestNeighbors(n_neighbors=1).fit(train)
    distances = (search.kneighbors(cells)[0][:, 0] for cells in (rows, held_out))
    assert stats.mannwhitneyu(*distances, alternative="less").pvalue > 0.01


def test_synthetic_rows_keep_rules_zeros_gaps_and_rounding():
    real = customers(1500, 0)
    rows = sw.BoostSynthesizer().fit(real).sample(3000)
    assert np.mean((rows.town == "Rome") == (rows.country == "Italy")) > 0.99
    for measure in lambda t: t.spent == 0, lambda t: t.age.isna(), lambda t: np.log1p(t.spent) / 4:
        ours, theirs = (measure(table).groupby(table.town).mean() for table in (rows, real))
        np.testing.assert_allclose(ours, theirs, atol=0.07)
    assert (rows.spent == rows.spent.round(2)).all()
    assert set(rows.age.dropna()) <= set(range(18, 80))


def test_many_categories_keep_their_frequencies():
    real = pd.DataFrame({"code": np.random.default_rng(0).integers(100, size=2000)})
    rows = sw.BoostSynthesizer(categorical_features="code").fit(real).sample(20_000)
    shares = [table.code.value_counts(normalize=True).sort_index() for table in (rows, real)]
    np.testing.assert_allclose(*shares, atol=0.005)


@LIBRARIES
def test_synthetic_rows_have_the_tables_types_even_after_loading(convert, tmp_path):
    table = convert(typed_table(True))
    (fitted := sw.BoostSynthesizer().fit(table)).save(tmp_path / "model.slope")
    rows = sw.load(tmp_path / "model.slope").sample(50)
    assert types_of(rows) == types_of(table)
    pd.testing.assert_frame_equal(as_pandas(rows), as_pandas(fitted.sample(50)))
    for ours, theirs in zip(
        *(nw.from_native(t).iter_columns() for t in (rows, table)), strict=True
    ):
        assert set(ours.drop_nulls().to_list()) == set(theirs.drop_nulls().to_list())


def test_strings_that_occur_once_are_in_no_row_and_no_file():
    table = pd.DataFrame({"email": [f"{i}@example.org" for i in range(60)], "x": range(60)})
    table["team"] = pd.Categorical(["only-me"] + ["red"] * 30 + ["blue"] * 29)
    with pytest.warns(UserWarning, match="column 'email' is empty, or mostly"):
        fitted = sw.BoostSynthesizer().fit(pd.concat([table, table]))
    rows = fitted.sample(200)
    assert rows.email.isna().all()
    assert set(rows.team) == {"red", "blue"}
    assert "example.org" not in repr(fitted.model_)
    assert "only-me" not in repr(fitted.model_)


def test_the_normal_distribution_of_numbers_with_gaps_is_recovered():
    cells = with_gaps(normal_rows(20_000, 0), 0.3)
    found = gaussian.complete(gaussian.fit(cells), cells[:200])[0]
    np.testing.assert_allclose(found, conditional_means(cells[:200]), atol=0.05)


def test_imputation_keeps_observed_cells_and_nears_the_conditional_mean():
    truth = normal_rows(1500, 0)
    cells = with_gaps(truth)
    filled, gaps = sw.BoostImputer().fit_transform(cells), np.isnan(cells)
    np.testing.assert_array_equal(filled[~gaps], truth[~gaps])
    best = np.std((conditional_means(cells) - truth)[gaps])
    assert np.std((filled - truth)[gaps]) < 1.03 * best


def test_imputation_learns_what_no_linear_model_can():
    x = np.random.default_rng(0).uniform(-2, 2, 1000)
    fitted = sw.BoostImputer().fit(np.column_stack([x, x**2]))
    filled = fitted.transform([[-1.5, np.nan], [0, np.nan], [1, np.nan]])
    np.testing.assert_allclose(filled[:, 1], [2.25, 0, 1], atol=0.1)


def test_completions_follow_the_joint_conditional_distribution(tmp_path):
    fitted = sw.BoostImputer(sample_posterior=True).fit(with_gaps(normal_rows(2000, 0)))
    fitted.save(tmp_path / "model.slope")
    cells = normal_rows(1000, 1) * [np.nan, np.nan, 1]
    draws = np.vstack(sw.load(tmp_path / "model.slope").sample(cells, 3))
    np.testing.assert_array_equal(draws, np.vstack(fitted.sample(cells, 3)))
    errors = draws - np.tile(conditional_means(cells), (3, 1))
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.1)
    expected = COVARIANCE - np.outer(COVARIANCE[2], COVARIANCE[2])
    np.testing.assert_allclose(np.cov(errors.T), expected, atol=0.15)
    assert len(np.unique(draws[:, 0])) > 2900


@LIBRARIES
def test_imputation_restores_cells_of_every_type(convert):
    table, whole = convert(typed_table(True)), as_pandas(convert(typed_table(False)))
    filled = sw.BoostImputer().fit_transform(table)
    assert types_of(filled) == types_of(table)
    assert table.equals(convert(typed_table(True)))
    pd.testing.assert_frame_equal(as_pandas(filled), whole, atol=0.02)


@pytest.mark.parametrize(
    "pair", [(False, True), (dt.date(1950, 1, 1), dt.date(2024, 2, 29)), (dt.time(0), dt.time(9))]
)
def test_python_objects_keep_their_type(pair):
    table = pd.DataFrame({"x": [0, 1e200] * 20, "item": [None, *pair[::-1] * 20][:40]})
    assert sw.BoostImputer().fit_transform(table)["item"].tolist() == [*pair * 20]
    assert set(sw.BoostSynthesizer().fit(table).sample(30)["item"].dropna()) == {*pair}


def test_an_imputer_matches_columns_by_name_and_works_in_a_pipeline():
    real = customers(300, 0)
    fitted = sw.BoostImputer().fit(real)
    row = pd.DataFrame({"id": 7, "age": 30, "spent": 0, "town": "Rome", "country": np.nan}, ["a"])
    pd.testing.assert_frame_equal(fitted.transform(row), row.assign(country="Italy"))
    truth = normal_rows(300, 0)
    pipeline = make_pipeline(sw.BoostImputer(), LinearRegression())
    assert pipeline.fit(with_gaps(truth[:, 1:]), truth[:, 0]).score(truth[:, 1:], truth[:, 0]) > 0.7


@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda: sw.BoostImputer().fit([[1.0], [np.inf]]), "column 'x0' must be finite, .* row 1"),
        (lambda: sw.BoostImputer().fit(sparse.eye(3)), "sparse"),
        (lambda: sw.BoostImputer().fit([[1], [2]]).sample([[1]]), "sample_posterior=True"),
        (lambda: sw.BoostSynthesizer().fit([[1], [2]]).sample(0), "n_rows must be"),
        (lambda: sw.BoostSynthesizer().fit(pl.DataFrame({"t": [dt.time(1)]})), "column 't'"),
        (lambda: sw.BoostSynthesizer().sample(1), "not fitted"),
    ],
)
def test_bad_input_is_refused_by_name(use, text):
    with pytest.raises(ValueError, match=text):
        use()


@parametrize_with_checks([sw.BoostImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_file_can_name_only_column_types():
    fitted = sw.BoostSynthesizer().fit(pl.DataFrame({"x": [1, 2]}))
    fitted.model_.table_model.layout["types"] = [["OrderedDict", {}]]
    with pytest.raises(sw.ModelFileError, match="a bad column type"):
        fitted.sample()


@pytest.mark.parametrize("change", [{"column": 9}, {"common": np.array([0.0, 7])}, {"step": -1.0}])
def test_a_damaged_file_is_refused(change, tmp_path):
    fitted = sw.BoostSynthesizer().fit(pd.DataFrame({"x": ["a", "b"] * 10}))
    table = fitted.model_.table_model
    table = replace(table, conditionals=(replace(table.conditionals[0], **change),))
    fitted.model_ = replace(fitted.model_, table_model=table)
    fitted.save(tmp_path / "model.slope")
    with pytest.raises(sw.ModelFileError, match="corrupt"):
        sw.load(tmp_path / "model.slope")
