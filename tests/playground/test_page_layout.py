"""Where things are on the page, and whether everyone can use them."""

import re
from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
from playground.driver import PAINTED, View, loaded, until
from playground.oracle import as_csv, flowers, library_losses
from playwright.sync_api import expect


@contextmanager
def holding_runs(page):
    """Keep the page's requests for fits from the server until the block ends."""
    held = []
    is_holding = True

    def hold(route):
        held.append(route) if is_holding else route.continue_()

    page.route("**/api/lesson", hold)
    yield held
    is_holding = False
    for route in held:
        route.continue_()


def is_uncovered(locator):
    return locator.evaluate("""node => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.getRootNode().elementFromPoint(x + width / 2, y + height / 2) === node;
    }""")


def serious_violations(view):
    view.root.evaluate("root => window.checked = root")
    view.page.evaluate(Axe().axe_script)
    results = view.page.evaluate("axe.run(checked, {resultTypes: ['violations']})")
    assert len(results["passes"]) > 10
    return [
        (violation["id"], node["html"], node["failureSummary"])
        for violation in results["violations"]
        for node in violation["nodes"]
        if violation["impact"] in ("serious", "critical")
    ]


@pytest.mark.parametrize("size", [(1024, 700), (400, 700)], ids=str)
def test_play_and_the_map_are_on_the_first_screen_and_messages_leave_them_alone(visit, size):
    view = visit("colour=red", size=size)
    play = view.root.locator(".play")

    def check_first_screen():
        view.page.evaluate(PAINTED)
        assert is_uncovered(play)
        return view.map.bounding_box()

    expect(view.alert).to_contain_text("no setting")
    box = check_first_screen()
    assert box["y"] + box["height"] < size[1]
    assert box["width"] > 270
    view.press("Dismiss")
    assert check_first_screen() == box
    with holding_runs(view.page):
        # A dispatched event does not scroll to its control, as `fill` would.
        view.input("depth").evaluate("i => { i.value = 2; i.dispatchEvent(new Event('input')) }")
        expect(view.root).to_contain_text("Still working")
        assert view.is_dimmed()
        assert check_first_screen() == box
    assert not view.wait().is_dimmed()

    view.set(leaves="both")
    view.type("seed", "0")
    expect(view.alert).to_be_in_viewport()
    assert is_uncovered(play)
    edges = view.page.locator(".slopewood :is(.card, canvas, button, label, td)").evaluate_all(
        "nodes => nodes.map(node => node.getBoundingClientRect().right)"
    )
    assert max(edges) <= size[0]


def test_the_page_says_that_kernels_are_compiling_until_the_first_run_arrives(open_page, port):
    page = open_page("about:blank")
    view = View(page)
    with holding_runs(page) as held:
        page.goto(f"http://127.0.0.1:{port}/")
        until(page, lambda: len(held) == 2)
        expect(view.root).to_contain_text("compiles its kernels")
        expect(view.root).to_be_visible()
    expect(loaded(page).root).not_to_contain_text("compiles its kernels")
    expect(page.get_by_role("link", name="JLBoost.jl")).to_be_attached()
    expect(page.get_by_text("Rogozhnikov")).to_be_attached()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_an_accessibility_check_finds_nothing_serious(visit, save, theme):
    view = visit(f"theme={theme}&stage=0&leaves=both&lock=depth&line.stage=1&line.guard=off")
    assert (max(view.colour_at(0.5, 1.25)) < 80) == (theme == "dark")
    view.root.get_by_text("Lock controls for a class").click()
    expect(view.root.locator(".verdict[data-stage]")).to_be_visible()
    assert serious_violations(view) == []
    assert serious_violations(View(view.page, "line")) == []

    view.upload(as_csv([*flowers(), ["tall", "1", "rose"]]))
    expect(view.alert).to_contain_text("is not a number")
    assert serious_violations(view.wait("failed")) == []
    view.press("Leave out row 92")
    expect(view.about_data).to_contain_text("rows train")
    assert serious_violations(save(view.wait())) == []


def test_the_page_follows_a_change_of_theme(visit, browser):
    view = visit("stage=0")
    assert min(view.colour_at(0.5, 1.25)) > 220
    if browser.browser_type.name == "chromium":
        view.page.emulate_media(color_scheme="dark")
    else:  # Firefox cannot be told the system's theme, so this does what marimo then would.
        view.page.evaluate("document.body.className = 'dark dark-theme'")
    expect(view.root).to_have_attribute("data-theme", "dark")
    assert max(view.colour_at(0.5, 1.25)) < 80


def test_the_keyboard_reaches_everything_and_everything_has_a_name(visit):
    view = visit()
    for widget in view.page.locator(".slopewood").all():
        roles = "slider|switch|radio|button|spinbutton|combobox|img|application"
        assert re.findall(rf'- (?:{roles})(?! ").*', widget.aria_snapshot()) == []

    view.root.locator(".play").focus()
    reached = set()
    for _ in range(26):
        reached.update(view.root.locator(":focus").evaluate_all("n => n.map(e => e.ariaLabel)"))
        view.page.keyboard.press("Tab")
    assert {"Label noise", "Tree depth", "Subsample", "+1: Step forward", "Stage"} <= reached

    # JupyterLab takes the keys that reach the document, like this.
    view.page.evaluate("document.addEventListener('keydown', event => event.preventDefault())")
    view.root.get_by_role("radio", name="XOR").press("ArrowRight")
    view.root.get_by_role("slider", name="Tree depth").press("ArrowRight")
    view.root.get_by_role("switch", name="Newton updates").press("Space")
    view.wait().stage.press("End")
    for key in ["ArrowUp", "ArrowUp", "ArrowLeft", "Enter"]:
        view.map.press(key)
    added = ((-0.05, 0.1, 1),)
    expected = library_losses(dataset="circle", depth=3, newton=False, stage=40, added=added)
    assert view.wait().losses() == pytest.approx(expected, abs=1e-4)
    expect(view.root.locator(".tip").first).to_contain_text("Hessian")
