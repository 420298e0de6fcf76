"""What comes into the page and goes out of it: links, CSV files, scripts and saved runs."""

import re

import pytest
from playground.driver import View
from playground.oracle import as_csv, flowers, library_losses, printed_numbers
from playwright.sync_api import expect

from slopewood.playground.table import read_table

MAP = "[role=application]"
AWKWARD_NAMES = ["<img src=x onerror=alert(1)>", "</script><b>'''", "größe\\n$x$"]


def save(view, path):
    with view.page.expect_download() as download:
        view.press("Save as HTML")
    download.value.save_as(path)
    return path.as_uri()


def test_a_link_restores_the_same_picture(visit):
    view = visit("line.depth=3")
    view.set(dataset="spiral", subsample=0.5, rotate_trees=True, sized=False, stage=25)
    link = view.copied_link()

    again = visit(link.partition("?")[2])

    expect(again.alert).to_be_empty()
    assert again.losses() == view.losses()
    assert again.pixels(MAP) == view.pixels(MAP)
    expect(View(again.page, "line").input("depth")).to_have_attribute("aria-valuetext", "3")


def test_a_link_locks_controls_and_its_mistakes_are_reported(visit):
    view = visit("depth=3&lock=depth,added&trees=<b>7</b>&colour=red&dataset=csv&line.guard=2")

    expect(view.input("depth")).to_be_disabled()
    expect(view.input("trees")).to_be_enabled()
    for message in ["got “<b>7</b>”", "no setting “colour”", "cannot carry a CSV"]:
        expect(view.alert).to_contain_text(message)
    expect(View(view.page, "line").alert).to_contain_text("guard must be on or off")
    view.map.click()
    assert view.wait().losses() == pytest.approx(library_losses(depth=3), abs=1e-4)


def test_copied_python_prints_the_numbers_on_the_page(visit):
    view = visit(
        "dataset=rings&rotation=15&subsample=0.7&rotate_trees=on&newton=off&leaves=both"
        "&added=0.1_0.2_1&stage=0"
    )
    for stage in (0, 23):
        view.set(stage=stage)
        script = view.copied_python()
        assert "playground" not in script
        assert printed_numbers(script) == view.losses()


def test_a_saved_run_scrubs_with_no_server(visit, open_page, tmp_path):
    live = visit("dataset=wave&depth=3&stage=17")
    saved = View(open_page(save(live, tmp_path / "run.html"), offline=True)).wait()

    assert saved.losses() == live.losses()
    picture = saved.pixels(MAP)
    saved.set(stage=31)
    assert saved.pixels(MAP) != picture
    expected = library_losses(dataset="wave", depth=3, stage=31)
    assert saved.losses() == pytest.approx(expected, abs=1e-4)
    expect(saved.input("depth")).to_be_disabled()

    line = View(live.page, "line")
    saved_line = View(open_page(save(line, tmp_path / "line.html"), offline=True), "line").wait()
    for each in (line, saved_line):
        each.set(stage=12)
    assert saved_line.losses() == line.losses()


def test_a_students_csv_is_fitted_and_its_names_stay_text(visit, open_page, tmp_path):
    content = as_csv(flowers(AWKWARD_NAMES, classes=["<i>a</i>", "b&amp;"]))
    view = visit()
    view.upload(content)
    expect(view.root.locator(".own")).to_contain_text("60 rows train and 30 validate")

    view.root.get_by_label("x₁ column").select_option(index=1)
    expect(view.wait("failed").alert).to_have_text("Choose three different columns.")
    view.root.get_by_label("x₂ column").select_option(index=0)
    expected = library_losses(own=read_table(content).select(1, 0, 2))
    assert view.wait().losses() == pytest.approx(expected, abs=1e-4)
    assert printed_numbers(view.copied_python()) == view.losses()
    expect(view.input("noise")).to_be_disabled()

    saved = View(open_page(save(view, tmp_path / "run.html"))).wait()
    for each in (view, saved):
        for text in [*AWKWARD_NAMES, "<i>a</i>", "b&amp;"]:
            expect(each.root.locator(".maps")).to_contain_text(text)
        expect(each.root.locator("img, b, i, script")).to_have_count(0)


def test_an_unusable_csv_gets_a_message_and_the_page_carries_on(visit):
    view = visit()
    for content, message in [
        (b"", "needs at least three columns"),
        (b"\x89PNG\r\n", "not UTF-8"),
        (b"1,2,3\n" * 2_000_000, "limit of 2 MB"),
        (as_csv([*flowers(), ["<b>tall</b>", "1", "rose"]]), "Line 92, .* “<b>tall</b>” is not"),
    ]:
        view.upload(content)
        expect(view.alert).to_contain_text(re.compile(message))

    view.set(dataset="circle")
    expect(view.alert).to_be_empty()
    assert view.losses() == pytest.approx(library_losses(dataset="circle"), abs=1e-4)
