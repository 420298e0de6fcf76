"""Parquet folders and lazy frames, with the same rows in memory as the oracle."""

import itertools
import json

import numpy as np
import polars as pl
import pytest
from samples import mixed, panel, rmse, saved_bytes

import slopewood as sw
from slopewood.cli import main
from slopewood.data import streaming

TABLE, Y = mixed(1200)
WIDE = pl.DataFrame(np.random.default_rng(0).normal(size=(1200, 33)).astype(np.float32))
FRAME = pl.from_pandas(TABLE).hstack(WIDE).with_columns(y=Y + WIDE["column_32"].to_numpy())
X = FRAME.drop("y")


@pytest.fixture
def folder(tmp_path):
    """Twelve files, which sort differently by number and as text, and some that hold no data."""
    (path := tmp_path / "rows").mkdir()
    for index, part in enumerate(FRAME.iter_slices(100)):
        part = part.select(reversed(part.columns)) if index == 3 else part
        part.write_parquet(path / f"part.{index}.parquet")
    FRAME.clear().write_parquet(path / "part.12.parquet")
    (path / "_SUCCESS").touch()
    (path / ".part.0.parquet").write_text("a copy in progress")
    return path


@pytest.mark.parametrize("max_cells", [10**9, 0], ids=["held", "spilled"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"linear_leaves": True, "target_statistics": True, "colsample": 0.7, "booster": "dart"}],
    ids=["plain", "linear"],
)
def test_a_folder_gives_the_model_of_its_rows(folder, monkeypatch, max_cells, settings):
    monkeypatch.setattr(streaming, "MAX_HELD_CELLS", max_cells)
    model, valid = sw.BoostRegressor(n_estimators=6, **settings), (X[:99], FRAME["y"][:99])
    expected = saved_bytes(model.fit(X, FRAME["y"], eval_set=valid), folder.parent)
    assert saved_bytes(model.fit(folder, "y", eval_set=valid), folder.parent) == expected


def test_the_default_ensemble_needs_no_raw_cells_of_a_spilled_table(folder, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_HELD_CELLS", 0)
    model = sw.BoostRegressor(effort="fast").fit(str(folder), "y")
    assert not len(model.model_.ensemble.terms)
    assert model.score(X, FRAME["y"]) > 0.9


def test_a_lazy_query_runs_once_so_its_rows_stay_aligned():
    seeds = itertools.count()  # so that a second run would give another order
    shuffled = FRAME.lazy().map_batches(
        lambda frame: frame.sample(fraction=1, shuffle=True, seed=next(seeds)),
        projection_pushdown=False,
    )
    model = sw.BoostRegressor(n_estimators=40)
    assert model.fit(shuffled, "y").score(X, FRAME["y"]) > 0.9
    assert model.fit(FRAME.lazy().drop("y"), FRAME.lazy().select("y")).score(X, FRAME["y"]) > 0.9


def test_streams_are_predicted_and_explained_in_order(folder):
    model = sw.BoostRegressor(n_estimators=3).fit(X, FRAME["y"])
    for rows in folder, X.lazy():
        np.testing.assert_array_equal(model.predict(rows), model.predict(X))
    np.testing.assert_array_equal(model.explain(folder).values, model.explain(X).values)
    assert model.predict(X.lazy().head(0)).shape == (0,)
    with pytest.raises(TypeError, match="X is a path"):
        model.check(folder)


def test_subfolders_named_for_a_value_are_a_column(tmp_path):
    table = FRAME.select("size", "colour", "y", year=2020 + pl.int_range(1200) % 2)
    for (colour, year), part in table.group_by("colour", "year"):
        (path := tmp_path / f"colour={colour}" / f"year={year}").mkdir(parents=True)
        part.drop("colour", "year").write_parquet(path / "0.parquet")
    model = sw.BoostRegressor(n_estimators=5).fit(tmp_path, "y")
    expected = sw.BoostRegressor(n_estimators=5).fit(table.drop("y"), table["y"])
    np.testing.assert_allclose(model.predict(table), expected.predict(table))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (FRAME.drop("size"), r"part.0.parquet has the column 'size', but .*part.5.parquet lacks"),
        (FRAME.cast({"size": pl.String}), r"'size' is Float64 in .*, but String in .*part.5"),
        (None, r"part.5.parquet, as Parquet, cannot be read"),
    ],
    ids=["lacking", "retyped", "damaged"],
)
def test_a_bad_file_is_named(folder, broken, message):
    path = folder / "part.5.parquet"
    path.write_text("a,b") if broken is None else broken.write_parquet(path)
    with pytest.raises(ValueError, match=message):
        sw.BoostRegressor().fit(folder, "y")


def test_the_command_line_reads_a_folder_as_it_reads_one_file(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder.parent)
    FRAME.write_parquet("one.parquet")
    flags = "--target y --n-estimators 5 --drop depth --categories column_0 --json"
    results = []
    for table in "rows", "one.parquet":
        assert not main(f"fit {table} -o m.slope {flags}".split())
        assert not main(f"predict m.slope {table} -o out.csv".split())
        results.append((json.loads(capsys.readouterr().out), pl.read_csv("out.csv").rows()))
    assert results[0] == results[1]


def test_a_spilled_table_gets_each_series_trend(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_HELD_CELLS", 0)
    table, y, mean, past = panel(8)
    pl.from_pandas(table.assign(y=y)[past]).write_parquet(tmp_path / "rows.parquet")
    model = sw.BoostRegressor(effort="fast").fit(tmp_path, "y")
    assert "for each 'shop'" in model.summary().facts["Trend"]
    flat = sw.BoostRegressor(effort="fast", linear_leaves=False).fit(tmp_path, "y")
    with_trend, without = (rmse(m.predict(table[~past]), mean[~past]) for m in (model, flat))
    assert with_trend < 0.8 * without
