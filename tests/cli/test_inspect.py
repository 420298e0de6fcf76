"""`explain`, `check` and `export`, and other libraries' models."""

import io
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli.shell import houses

import slopewood as sw
from slopewood.cli import main, terminal
from slopewood.tables import delimited

TABLE = houses()


@pytest.fixture(autouse=True)
def table(shell, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2000)
    Path("t.csv").write_text("Houses\n" + TABLE.write_csv(), "utf-8")


def test_each_rows_values_add_up_to_its_prediction(shell, prices):
    written = shell.json(f"explain {prices} t.csv -o why.csv --keep tax")
    found, model = pl.read_csv("why.csv"), sw.load(prices)
    assert found.columns[:3] == ["tax", "base", "shap_city"]
    np.testing.assert_allclose(found.drop("tax").sum_horizontal(), model.predict(TABLE))
    sizes = {name: found[f"shap_{name}"].abs().mean() for name in TABLE.columns[:-1]}
    assert written["importance"] == pytest.approx(sizes)
    assert shell.json(f"explain {prices} t.csv")["importance"] == pytest.approx(sizes)
    assert shell(f"explain {prices} t.csv").splitlines()[4].split()[0] == max(sizes, key=sizes.get)


def test_several_classes_each_have_their_values(shell):
    shell("fit t.csv --target zip_code -o m.slope --n-estimators 2 --holdout 0")
    shell("explain m.slope t.csv -o why.parquet")
    found = pl.read_parquet("why.parquet").select("^.*:01234$").sum_horizontal()
    np.testing.assert_allclose(found, sw.load("m.slope").predict_margin(TABLE)[:, 1])
    printed = shell("explain m.slope t.csv --row 3")
    assert "10001" in printed
    assert "The log odds in row 3" in printed


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", ["price", "tax"]),
        ("--loss quantile --quantile 0.1,0.9", ["price_0.1", "price_0.9", "tax_0.1", "tax_0.9"]),
    ],
)
def test_several_targets_are_named_as_predict_names_them(shell, flags, names):
    shell(f"fit t.csv --target price --target tax -o m.slope --n-estimators 2 --holdout 0 {flags}")
    assert shell.table("predict m.slope t.csv").columns == [f"prediction_{name}" for name in names]
    assert shell.json("explain m.slope t.csv --row 3")["outputs"] == names
    shell("explain m.slope t.csv -o why.csv")
    assert pl.read_csv("why.csv").select("^base.*$").columns == [f"base:{name}" for name in names]


def test_one_row_is_found_by_its_number_in_the_file(shell, prices):
    result = shell.json(f"explain {prices} t.csv --row 60")
    expected = sw.load(prices).predict(TABLE)[57]
    assert result["base"] + sum(result["values"].values()) == pytest.approx(expected)
    assert f"{expected:,.0f}" in shell(f"explain {prices} t.csv --row 60").splitlines()[-1]
    assert "from 3 to 82" in shell.mistake(f"explain {prices} t.csv --row 1")


def test_names_reach_any_terminal_as_plain_text(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", screen)
    terminal.show_table("[b]é", ["\x1b[2Jü"], [["[/b] :smile: ö"]], "l")
    words = screen.buffer.getvalue().decode().split()
    assert words[:2] + words[3:] == [r"[b]\xe9", r"\x1b[2J\xfc", "[/b]", ":smile:", r"\xf6"]


def test_check_names_the_files_rows(shell, prices):
    assert "0 of 80" in shell(f"check {prices} t.csv --strict")
    with open("t.csv", "a") as file:
        file.write("\n[red]Bergen\x1b[2J,2024-01-01,00501,1e9,1,true,40000,1\n")
    result = shell.json(f"check {prices} t.csv")
    found = {(item["column"], item["kind"], *item["first_rows"]) for item in result["findings"]}
    assert found == {("city", "new categories", 84), ("area", "above range", 84)}
    assert r"[red]Bergen\x1b[2J" in shell(f"check {prices} t.csv")
    assert main(["check", str(prices), "t.csv", "--strict"]) == 1


def test_an_export_is_verified_on_the_tables_rows(shell):
    shell("fit t.csv --target price --drop sold -o m.slope --n-estimators 3 --holdout 0")
    result = shell.json("export m.slope m.sql --verify t.csv")
    assert (result["verified_rows"], result["largest_error"] < 1e-9) == (80, True)
    sw.load("m.slope").export("direct.sql")
    assert Path("m.sql").read_bytes() == Path("direct.sql").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("m.doc", "--format must be given"),
        ("m.sql", "--format 'sqlite'"),
        ("m.json", "cannot hold column 'sold'"),
        ("m.c --sheet Data", "need --verify"),
        ("m.sql --format postgresql --verify t.csv", "--connection"),
        ("t.csv --format c --verify t.csv", "would replace"),
        ("m.sql --format duckdb --verify t.csv", 'pip install "duckdb"'),
    ],
)
def test_an_export_that_cannot_be_made_is_one_line(shell, prices, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    assert message in shell.mistake(f"export {prices} {flags}")
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_an_export_names_the_extra_that_it_lacks(shell, prices, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    message = shell.mistake(f"export {prices} m.onnx --verify t.csv")
    assert message.endswith(f'needs {package}: pip install ".[onnx]"\n')


def test_a_database_that_is_not_running_is_one_line(shell, prices, tmp_path):
    flags = f"--format postgresql --verify t.csv --connection host={tmp_path}"
    assert "not verified on PostgreSQL" in shell.mistake(f"export {prices} m.sql {flags}")
    assert not Path("m.sql").exists()


def test_a_lightgbm_model_serves_every_command(shell):
    lightgbm = pytest.importorskip("lightgbm")
    X = TABLE.select("area", "tax", "city").rename({"tax": "tax paid"}).to_pandas()
    X["city"] = X["city"].astype("category")
    peer = lightgbm.LGBMRegressor(
        n_estimators=5, min_child_samples=3, min_data_per_group=3, verbose=-1, n_jobs=1
    )
    peer.fit(X, TABLE["price"]).booster_.save_model("m.txt")
    TABLE.rename({"tax": "Tax paid"}).write_csv("t.csv")
    np.testing.assert_allclose(shell.table("predict m.txt t.csv")["prediction"], peer.predict(X))
    error = np.abs(peer.predict(X) - TABLE["price"].to_numpy()).mean()
    assert shell.json("evaluate m.txt t.csv --target price")["scores"]["mae"] == pytest.approx(
        error
    )
    assert "tax_paid" in shell("explain m.txt t.csv")
    assert "no record of its training data" in shell("check m.txt t.csv")
