"""Exports used as their users would: from the files alone, on tables that others loaded."""

import sqlite3
import subprocess
from contextlib import closing

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import psycopg
import pytest
from exchange_samples import FRAME, LABELS, NAME, NEW, TEXTS, TIMES, Y, fitted

import slopewood as sw

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
SIMPLE = NEW[["a", NAME, "text", "grade"]].assign(flag=NEW["b"] > 0).astype({"grade": float})


@pytest.fixture(scope="module")
def classifier():
    rows = FRAME[["a", NAME, "text", "grade"]].assign(flag=FRAME["b"] > 0)
    return sw.BoostClassifier(n_estimators=4, max_depth=4, linear_leaves=True).fit(rows, LABELS)


def exported(model, path, format=None):
    model.export(path, format)
    return path.read_text(encoding="utf-8")


def assert_scored(result, model, rows):
    names = [f"probability_{label}" for label in model.classes_]
    np.testing.assert_allclose(result[names].astype(float), model.predict_proba(rows), atol=1e-12)
    assert result["prediction"].tolist() == model.predict(rows).tolist()
    assert result["id"].tolist() == list(range(len(rows)))


def test_one_query_runs_in_all_three_databases(classifier, tmp_path, postgresql):
    query = exported(classifier, tmp_path / "model.sql")
    rows = SIMPLE.astype({"flag": int}).assign(id=range(len(SIMPLE)))
    with closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("input", database, index=False)
        assert_scored(pd.read_sql(query, database), classifier, SIMPLE)
    with duckdb.connect() as database:
        database.register("input", rows)
        assert_scored(database.sql(query).df(), classifier, SIMPLE)
    with closing(psycopg.connect(postgresql)) as database:
        assert_scored(in_postgresql(database, query, rows, "float8", "int"), classifier, SIMPLE)


def in_postgresql(database, query, rows, number, flag):
    """Missing numbers arrive as NaN, which PostgreSQL sorts above everything."""
    name = psycopg.sql.Identifier(NAME).as_string()
    database.execute(
        f"CREATE TEMP TABLE input (a {number}, {name} {number}, text varchar(40), grade numeric, "
        f"flag {flag}, id int)".encode()
    )
    with database.cursor().copy("COPY input FROM STDIN") as copy:
        for row in rows.assign(
            text=rows["text"].astype(object).where(rows["text"].notna(), None)
        ).values:
            copy.write_row(row)
    cursor = database.execute(query.encode())
    cursor.nextset()
    return pd.DataFrame(cursor.fetchall(), columns=[own.name for own in cursor.description])


def test_postgresql_reads_booleans_and_reals_whatever_backslashes_mean(
    classifier, tmp_path, postgresql
):
    query = exported(classifier, tmp_path / "model.sql", "postgresql")
    rows = SIMPLE.astype({"a": np.float32, NAME: np.float32}).assign(id=range(len(SIMPLE)))
    with closing(psycopg.connect(postgresql)) as database:
        database.execute("SET standard_conforming_strings = off")
        assert_scored(in_postgresql(database, query, rows, "real", "boolean"), classifier, rows)


@pytest.mark.parametrize("format", ["sql", "sqlite"])
@pytest.mark.parametrize("no_number", ["", "N/A"])
def test_sqlite_reads_the_text_that_an_imported_csv_holds(format, no_number, classifier, tmp_path):
    query = exported(classifier, tmp_path / "model.sql", format)
    rows = SIMPLE.round(6).astype({"flag": int}).assign(id=range(len(SIMPLE)))
    texts = {
        name: rows[name].map(repr).replace("nan", no_number)
        for name in ("a", NAME, "grade", "flag")
    }
    with closing(sqlite3.connect(":memory:")) as database:
        rows.assign(**texts).to_sql("input", database, index=False)
        assert_scored(pd.read_sql(query, database), classifier, rows)
        database.execute("ALTER TABLE input DROP COLUMN a")
        with pytest.raises(sqlite3.OperationalError, match="no such column"):
            database.execute(query)


def test_dates_as_pandas_hands_them_to_a_database(tmp_path):
    model = sw.BoostRegressor(n_estimators=3, linear_leaves=True).fit(FRAME[TIMES[:2]], Y)
    with closing(sqlite3.connect(":memory:")) as database:
        NEW[TIMES[:2]].to_sql("input", database, index=False)
        found = pd.read_sql(exported(model, tmp_path / "model", "sqlite"), database)
    np.testing.assert_allclose(found["prediction"], model.predict(NEW), atol=1e-12)
    with duckdb.connect() as database:
        database.register("input", NEW[TIMES[:2]])
        found = database.sql(exported(model, tmp_path / "model", "duckdb")).select("prediction")
        np.testing.assert_allclose(found.df()["prediction"], model.predict(NEW), atol=1e-12)


@pytest.mark.parametrize("n_rows", [0, 1, 300])
def test_onnx_takes_a_frames_columns(n_rows, classifier, tmp_path):
    classifier.export(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    rows = SIMPLE[:n_rows]
    feed = {name: rows[name].to_numpy(object if name == "text" else float) for name in rows}
    labels, chances, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(chances, classifier.predict_proba(rows), atol=1e-6)
    assert labels.tolist() == classifier.predict(rows).tolist()


STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-trigraphs"]
MAIN = r"""
#include <stdio.h>
#include "model.c"
int main(void) {
    slopewood_cell row[] = {{0.25}, {NAN}, {.text = "O'Neil"}, {20}, {1}};
    double chances[3];
    int position;
    slopewood_predict(row, 1, &position);
    slopewood_probabilities(row, 1, chances);
    printf("%.17g %s", chances[0], slopewood_classes[position]);
}
"""


def test_a_c_program_links_two_models(classifier, tmp_path, compiler):
    classifier.export(tmp_path / "model.c")
    fitted("recipe").export(tmp_path / "other.c")
    (tmp_path / "main.c").write_text(MAIN)
    prefix = "-DSLOPEWOOD(name)=other_##name"
    subprocess.run([compiler, *STRICT, prefix, "-c", "other.c"], cwd=tmp_path, check=True)
    subprocess.run([compiler, *STRICT, "main.c", "other.o", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True)
    chance, label = printed.stdout.split(" ", 1)
    record = dict(zip(SIMPLE, [0.25, None, TEXTS[1], 20, True], strict=True))
    assert float(chance) == pytest.approx(classifier.predict_proba_one(record)[0], abs=1e-12)
    assert label == classifier.predict_one(record)


def test_a_distribution_is_exported_as_its_margins(tmp_path):
    model = sw.BoostDistribution(n_estimators=3).fit(FRAME[["a", "b"]], Y)
    assert model.export(tmp_path / "model.onnx", verify=NEW) < 1e-6
    assert [own.name for own in onnx.load(tmp_path / "model.onnx").graph.output] == ["margin"]
    assert model.predict_one(NEW.iloc[0].to_dict()) == model.predict(NEW)[0]
