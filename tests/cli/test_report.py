"""The HTML report."""

import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest
from cli.shell import houses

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
