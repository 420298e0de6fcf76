"""What goes out of the page: links and their locks, scripts and saved runs."""

import pytest
from playground.driver import View
from playground.oracle import library_losses, printed_numbers
from playwright.sync_api import expect

MAP = "[role=application]"


def test_a_link_restores_the_same_picture_and_opens_on_its_lesson(visit):
    view = visit("line.depth=3")
    view.set(dataset="spiral", subsample=0.5, rotate_trees=True, sized=False, stage=25)
    link = view.copied_link()

    again = visit(link.partition("?")[2])

    expect(again.alert).to_be_empty()
    assert again.losses() == view.losses()
    assert again.pixels(MAP) == view.pixels(MAP)
    expect(View(again.page, "line").input("depth")).to_have_attribute("aria-valuetext", "3")
    expect(again.map).to_be_in_viewport()

    line = View(again.page, "line")
    line.set(guard=False)
    on_line = visit(line.copied_link().partition("?")[2], view="line", size=(1024, 700))
    expect(on_line.root.locator(".sum canvas").last).to_be_in_viewport(ratio=0.9)
    assert on_line.losses() == line.losses()
    assert "#" not in View(on_line.page).copied_link()


def test_a_teacher_sets_locks_and_a_student_is_told_of_them_and_of_a_links_mistakes(visit):
    teacher = visit("depth=3")
    teacher.root.get_by_text("Lock controls for a class").click()
    for label in ["Tree depth", "Trees", "Added points", "Stage"]:
        teacher.root.get_by_label(f"Lock {label}").check()
    teacher.root.get_by_label("Lock Trees").uncheck()
    query = teacher.copied_link().partition("?")[2]
    assert query == "lock=depth,added,stage&depth=3"

    view = visit(f"{query}&trees=<b>7</b>&colour=red&dataset=csv&line.guard=2")
    for locked in [view.input("depth"), view.stage, view.root.locator(".adder fieldset")]:
        expect(locked).to_have_attribute("disabled", "")
        expect(locked).to_have_accessible_description("Locked for this lesson.")
    expect(view.control("depth").get_by_text("Locked for this lesson.")).to_be_visible()
    expect(view.root.get_by_label("Lock Tree depth")).to_be_disabled()
    expect(view.input("trees")).to_be_enabled()
    for message in ["got “<b>7</b>”", "no setting “colour”", "cannot carry one"]:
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


def test_a_saved_run_scrubs_with_no_server(visit, save):
    live = visit("dataset=wave&depth=3&stage=17&lock=stage,sized")
    saved = save(live)

    assert saved.losses() == live.losses()
    picture = saved.pixels(MAP)
    saved.set(stage=31, sized=False)
    assert saved.pixels(MAP) != picture
    expected = library_losses(dataset="wave", depth=3, stage=31)
    assert saved.losses() == pytest.approx(expected, abs=1e-4)
    expect(saved.input("depth")).to_be_disabled()

    line = View(live.page, "line")
    live.page.bring_to_front()
    saved_line = save(line)
    for each in (line, saved_line):
        each.page.bring_to_front()
        each.set(stage=12)
    assert saved_line.losses() == line.losses()
