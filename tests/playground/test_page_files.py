"""A student's file in a browser."""

import io
import re

import polars as pl
import pytest
from playground.driver import loaded
from playground.oracle import as_csv, customers, flowers, library_losses, printed_numbers, selected
from playwright.sync_api import expect

AWKWARD_NAMES = ["<img src=x onerror=alert(1)>", "</script><b>'''", "größe\\n$x$"]


def assert_fits(view, content, columns=None):
    expected = library_losses(selection=selected(content, columns))
    assert view.wait().losses() == pytest.approx(expected, abs=1e-4)


def test_a_file_is_fitted_its_names_stay_text_and_it_survives_a_reload(visit, save):
    content = as_csv(flowers(AWKWARD_NAMES, classes=["<i>a</i>", "b&amp;"]))
    view = visit()
    view.upload(content)
    expect(view.about_data).to_contain_text("60 rows train and 30 validate")

    view.root.get_by_label("x₁ column").select_option(index=1)
    expect(view.wait("failed").alert).to_have_text("Choose three different columns.")
    assert view.is_dimmed()
    view.root.get_by_label("x₂ column").select_option(index=0)
    assert_fits(view, content, (1, 0, 2))
    assert printed_numbers(view.copied_python()) == view.losses()
    expect(view.input("noise")).to_be_disabled()
    expect(view.control("noise")).to_contain_text("labels are never flipped")

    for each in (view, save(view)):
        for text in [*AWKWARD_NAMES, "<i>a</i>", "b&amp;"]:
            expect(each.root.locator(".maps")).to_contain_text(text)
        expect(each.root.locator("img, b, i, script")).to_have_count(0)

    view.page.bring_to_front()
    link = view.copied_link("Copied, but without your file")
    view.page.reload()
    assert_fits(loaded(view.page), content, (1, 0, 2))

    without_file = visit(link.partition("?")[2] + "&lock=dataset")
    expect(without_file.alert).to_contain_text("Load the file here")
    expect(without_file.root.locator("[type=file]")).to_be_enabled()


def test_a_file_gets_a_map_a_question_or_its_true_cause(visit):
    view = visit()
    rows = flowers()
    for content, message in [
        (b"", "The table is empty"),
        (b"1,2,3\n" * 400_000, "limit of 2 MB"),
        (as_csv([row[:2] for row in rows], ";"), "needs three columns.*only “length” and “width”"),
        (as_csv(rows[1:], ";").replace(b".", b","), "Row 1 holds data.*no column names"),
    ]:
        view.upload(content)
        expect(view.alert).to_contain_text(re.compile(message))
        assert "--" not in view.root.inner_text()
    assert view.wait().losses() == pytest.approx(library_losses(), abs=1e-4)
    view.press("Call the columns x0, x1 and so on")
    expect(view.about_data).to_contain_text("x₁ is x0")
    assert_fits(view, as_csv(rows))

    view.upload(as_csv([*rows, ["<b>tall</b>", "1", "rose"]]))
    expect(view.alert).to_contain_text("Row 92, column 'length': '<b>tall</b>' is not a number.")
    view.press("Leave out row 92")
    expect(view.about_data).to_contain_text("x₁ is length")
    assert_fits(view, as_csv(rows))

    # The reader assumes decimal commas here, and the student can overrule it, and undo that.
    thousands = [[f"{i + 1},{i:03}", str(i * 7 % 30), row[2]] for i, row in enumerate(rows[1:])]
    view.upload(as_csv([["Survey", "", ""], ["size", "age", "kind"], *thousands], ";"))
    expect(view.about_data).to_contain_text("from 1 to 90.089")
    assert "--" not in view.root.inner_text()
    view.press("Use a decimal point, as in 1,234.5")
    expect(view.about_data).to_contain_text("from 1000 to 90089")
    view.press("Undo these choices")
    expect(view.about_data).to_contain_text("from 1 to 90.089")

    pl.DataFrame(customers(400)).write_excel(workbook := io.BytesIO())
    view.upload(workbook.getvalue(), "customers.xlsx")
    expect(view.about_data).to_contain_text(re.compile("x₁ is tenure.*x₂ is charges.*Class: churn"))
