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
import sqlalchemy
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
    return pd.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])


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
    labels, probabilities, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(probabilities, classifier.predict_proba(rows), atol=1e-6)
    assert labels.tolist() == classifier.predict(rows).tolist()


STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-trigraphs"]
MAIN = r"""
#include <stdio.h>
#include "model.c"
int main(void) {
    slopewood_cell row[] = {{0.25}, {NAN}, {.text = "O'Neil"}, {20}, {1}};
    double probabilities[3];
    int position;
    slopewood_predict(row, 1, &position);
    slopewood_probabilities(row, 1, probabilities);
    printf("%.17g %s", probabilities[0], slopewood_classes[position]);
}
"""


def test_a_c_program_links_two_models(classifier, tmp_path, compiler):
    classifier.export(tmp_path / "model.c")
    fitted("derived").export(tmp_path / "other.c")
    (tmp_path / "main.c").write_text(MAIN)
    prefix = "-DSLOPEWOOD(name)=other_##name"
    subprocess.run([compiler, *STRICT, prefix, "-c", "other.c"], cwd=tmp_path, check=True)
    subprocess.run([compiler, *STRICT, "main.c", "other.o", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True)
    probability, label = printed.stdout.split(" ", 1)
    record = dict(zip(SIMPLE, [0.25, None, TEXTS[1], 20, True], strict=True))
    assert float(probability) == pytest.approx(classifier.predict_proba_one(record)[0], abs=1e-12)
    assert label == classifier.predict_one(record)


def test_a_distribution_is_exported_as_its_margins(tmp_path):
    model = sw.BoostDistribution(n_estimators=3).fit(FRAME[["a", "b"]], Y)
    assert model.export(tmp_path / "model.onnx", verify=NEW) < 1e-6
    assert [output.name for output in onnx.load(tmp_path / "model.onnx").graph.output] == ["margin"]
    assert model.predict_one(NEW.iloc[0].to_dict()) == model.predict(NEW)[0]


AWKWARD = ["50%", "%s", "%(x)s", "%%", ":name", "a :b", "Oslo", "oslo", "Öslo", "oslo ", ""]


@pytest.mark.parametrize("format", ["sql", "postgresql"])
def test_a_query_is_one_statement_without_placeholders(format, tmp_path, postgresql):
    rows = pd.DataFrame({"kind": AWKWARD * 30, "x": FRAME["a"][:330], "id": 2**60 + np.arange(330)})
    if format == "postgresql":
        rows = rows.assign(when=FRAME["when"]).rename(columns={"x": "growth % :a \\"})
    y = np.arange(330) % 11 + 3 * Y[:330] + np.arange(330) / 30
    model = sw.BoostRegressor(n_estimators=5, linear_leaves=True).fit(rows, y)
    query = exported(model, tmp_path / "model.sql", format)
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(postgresql)
    )
    with engine.connect() as database:  # which commits nothing
        plain = [f"c{j}" for j in range(rows.shape[1])]
        database.begin()
        rows.set_axis(plain, axis=1).to_sql("stored", database, index=False)
        names = ", ".join(psycopg.sql.Identifier(name).as_string() for name in rows)
        database.connection.execute(f"CREATE VIEW input ({names}) AS TABLE stored".encode())
        database.exec_driver_sql(f"CREATE VIEW scored AS {query}")
        for statement in query, sqlalchemy.text(query), "SELECT * FROM scored ORDER BY sw_row":
            found = pd.read_sql(statement, database)["prediction"]
            np.testing.assert_allclose(found, model.predict(rows), atol=1e-9)
    engine.dispose()


@pytest.mark.parametrize(
    ("system", "collation"),
    [
        ("duckdb", "NOCASE.NOACCENT"),
        ("sqlite", "NOCASE"),
        ("sqlite", "RTRIM"),
        ("postgresql", "ci"),
    ],
)
@pytest.mark.parametrize("is_generic", [False, True])
def test_categories_match_exactly_whatever_the_collation(
    system, collation, is_generic, tmp_path, request
):
    rows = pd.DataFrame({"kind": AWKWARD * 30})
    model = sw.BoostRegressor(n_estimators=5).fit(rows, np.arange(330) % 11)
    query = exported(model, tmp_path / "model.sql", "sql" if is_generic else system)
    kinds, mark = [*AWKWARD, "OSLO", None], "?"
    if system == "postgresql":
        database, mark = psycopg.connect(request.getfixturevalue("postgresql")), "%s"
        database.execute(
            "CREATE COLLATION ci "
            "(provider = icu, locale = '@colStrength=primary', deterministic = false)"
        )
    else:
        database = duckdb.connect() if system == "duckdb" else sqlite3.connect(":memory:")
    with closing(database):
        database.execute(f"CREATE TEMP TABLE input (kind TEXT COLLATE {collation})")
        for kind in kinds:
            database.execute(f"INSERT INTO input VALUES ({mark})", [kind])
        found = [row[-1] for row in database.execute(query).fetchall()]
    np.testing.assert_allclose(found, model.predict(pd.DataFrame({"kind": kinds})), atol=1e-12)


def test_results_never_take_the_name_of_a_column(tmp_path, verify):
    rows = FRAME[["a", "b"]].set_axis(["Margin", "prediction"], axis=1)
    model = sw.BoostRegressor(n_estimators=3).fit(rows, Y)
    with pytest.warns(UserWarning, match="names that result 'sw_(margin|prediction)'"):
        verify(model, "sql", rows)
    with closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("input", database, index=False)
        found = pd.read_sql((tmp_path / "model").read_text(), database)
    assert [*found] == ["sw_row", "Margin", "prediction", "sw_prediction", "sw_margin"]
    np.testing.assert_allclose(found["sw_prediction"], model.predict(rows))
    with pytest.raises(sw.DataError, match="column 'prediction' of verify has the name"):
        verify(fitted("constant"), "sqlite", NEW.assign(prediction=1))


@pytest.mark.parametrize("labels", [["é" * 26 + "a", "é" * 26 + "b"], ["Yes", "yes"]])
def test_classes_that_a_database_would_confuse_are_numbered(labels, tmp_path, postgresql):
    model = sw.BoostClassifier(n_estimators=3).fit(FRAME[["a"]], np.where(Y > 4, *labels))
    query = exported(model, tmp_path / "model.sql", "postgresql")
    with closing(psycopg.connect(postgresql)) as database:
        database.execute("CREATE TEMP TABLE input AS SELECT 0.5 AS a")
        database.execute(f"CREATE TEMP VIEW scored AS {query}".encode())
        found = database.execute("SELECT probability_0, probability_1 FROM scored").fetchone()
    np.testing.assert_allclose(found, model.predict_proba_one({"a": 0.5}))


def test_onnx_reads_the_word_none_as_text(tmp_path):
    rows = pd.DataFrame({"garage": pd.Series(["big", "small", None] * 30, dtype=object)})
    model = sw.BoostRegressor(n_estimators=5, target_statistics=True).fit(rows, [1, 2, 9] * 30)
    with pytest.warns(UserWarning, match="column 'garage' as the text 'None'. Give it ''"):
        model.export(tmp_path / "model.onnx", verify=rows)
    feed = {"garage": np.array(["None", "", np.nan, pd.NA], object)}
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction"], feed)
    expected = model.predict(pd.DataFrame({"garage": ["None", None, None, None]}))
    assert expected[0] < expected[1] - 1
    np.testing.assert_allclose(found, expected, rtol=1e-6)
