"""The HTML report."""

import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from cli.shell import houses
from samples import reviews

import slopewood as sw
from slopewood.cli import report

HOSTILE = '<script>alert("$x^$")</script><!-- =1+1 &amp;\x01'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            assert [name for name, _ in attributes] == ["alt", "src"]
            source = attributes[1][1].removeprefix("data:image/svg+xml;base64,")
            self.pictures.append(ElementTree.fromstring(base64.b64decode(source, validate=True)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(autouse=True)
def few_plots(monkeypatch):
    monkeypatch.setattr(report, "_N_EFFECTS", 1)


def test_the_report_holds_its_pictures_and_users_text_stays_text(shell):
    table = houses().select(
        "tax", dear=pl.col("garden").replace_strict({True: HOSTILE, False: "no"})
    )
    table.with_columns(pl.col("dear").alias(HOSTILE)).write_parquet("t.parquet")
    result = shell.json("fit t.parquet --target dear -o m.slope --n-estimators 3 --report r.html")
    page = Page("r.html")
    assert not page.tags & {"script", "link", "a", "iframe", "svg"}
    assert HOSTILE.replace("\x01", r"\x01") in page.text
    assert f"{result['scores']['logloss']:#.4g}" in page.text
    assert len(page.pictures) == 4
    assert any("alert(" in "".join(picture.itertext()) for picture in page.pictures)


def test_evaluate_reports_on_its_own_table(shell, prices):
    houses(40, seed=3).write_csv("new.csv")
    result = shell.json(f"evaluate {prices} new.csv --report r.html")
    page = Page("r.html")
    assert "On the 40 rows of new.csv." in page.text
    assert f"{result['scores']['rmse']:,.0f}" in page.text
    assert len(page.pictures) == 5


def test_text_is_learned_explained_and_reported(shell):
    (X, y), (new, _) = reviews(400), reviews(20, 1)
    X.assign(stars=y).to_csv("t.csv", index=False)
    new.to_csv("new.csv", index=False)
    fit = "fit t.csv --target stars --effort fast -o m.slope"
    assert shell.json(f"{fit} --report r.html")["columns"]["review"] == "text"
    words = Path("r.html").read_text("utf-8").partition("Which words matter")[2].split("<td")
    assert "great" in words[2]
    assert "awful" in words[3]
    expected = sw.BoostRegressor(effort="fast").fit(X, y).predict(new)
    np.testing.assert_allclose(shell.table("predict m.slope new.csv")["prediction"], expected)
    explained = sw.load("m.slope").explain(new)
    assert shell.json("explain m.slope new.csv --row 2")["words"] == explained.words(0)
    assert shell.json(f"{fit} --categories review")["columns"]["review"] == "categories"
