"""The classification lesson in a browser: its controls and its pictures."""

import re
import time

import numpy as np
import pytest
from playground.driver import PATIENCE_MS, View
from playground.oracle import LESSON, lecture_model, library_losses, library_margins
from playwright.sync_api import expect
from scipy.special import expit

from slopewood.playground.plane import PlaneRun
from slopewood.playground.settings import DATASETS, PlaneSettings

TRAIN, _ = PlaneRun(LESSON, PlaneSettings()).points()
MAP = "[role=application]"


def assert_shows(view, **values):
    assert view.losses() == pytest.approx(library_losses(**values), abs=1e-4), values


def numbers(locator):
    text = " ".join(locator.all_inner_texts()).replace("−", "-")
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def colour_at(view, x1, x2):
    read = """(canvas, [across, down]) => [...canvas.getContext("2d")
        .getImageData(across * canvas.width, down * canvas.height, 1, 1).data].slice(0, 3)"""
    return view.map.evaluate(read, [(1.45 + x1) / 2.9, (1.45 - x2) / 2.9])


def test_every_control_gives_the_librarys_losses(visit):
    view = visit()
    assert_shows(view)
    values = {}
    for name, value in [
        *(("dataset", dataset) for dataset in reversed(DATASETS)),
        ("depth", 4),
        ("learning_rate", 0.5),
        ("stage", 40),
        ("rotation", 30),
        ("noise", 0.125),
        ("seed", 10_000),
        ("newton", False),
        ("leaves", "linear"),
        ("subsample", 0.6),
        ("rotate_trees", True),
    ]:
        picture = view.pixels(MAP)
        view.set(**{name: value})
        values[name] = value
        assert_shows(view, **values)
        assert view.pixels(MAP) != picture, name

    view.set(trees=20)
    expect(view.root.locator(".count")).to_have_text("Stage 20 of 20")
    view.set(leaves="both")
    values.update(trees=20, stage=20)
    both = [library_losses(**{**values, "leaves": leaves}) for leaves in ("constant", "linear")]
    assert view.losses() == pytest.approx(np.ravel(both), abs=1e-4)
    expect(view.root.get_by_role("application")).to_have_count(2)

    view.input("seed").fill("0")
    view.input("seed").press("Enter")
    expect(view.alert).to_have_text("Seed must be a whole number from 1 to 10,000.")


def test_the_stage_drives_every_picture_without_calling_python(visit):
    view = visit()
    calls = []
    view.page.on("request", lambda request: "/api/" in request.url and calls.append(request.url))
    driven = [MAP, ".losses canvas", ".selected canvas", ".diagram canvas"]
    before = [view.pixels(selector) for selector in driven]

    view.set(stage=3)
    assert_shows(view, stage=3)
    assert all(view.pixels(each) != old for each, old in zip(driven, before, strict=True))
    assert view.pixels(".selected canvas") == view.pixels("[aria-label='Output of tree 3']")

    view.set(stage=0)
    assert view.losses() == [0.6931, 0.6931]
    assert view.pixels(".selected canvas") == view.pixels("[aria-label='Output of tree 1']")

    view.press("Step forward")
    view.press("Step forward")
    view.press("Step back")
    assert_shows(view, stage=1)

    view.set(stage=36)
    view.press("Play")
    expect(view.stage).to_have_value("40")
    # Within one script no step can come between the presses, however slow the machine.
    captions = view.root.locator(".play").evaluate(
        "button => [1, 2].map(() => (button.click(), button.textContent))"
    )
    assert captions == ["Pause", "Play"]
    view.page.wait_for_timeout(500)
    assert view.stage.input_value() == "0"

    view.set(stage=10, sized=False)
    assert view.pixels(MAP) != before[0]
    view.set(sized=True)
    assert view.pixels(MAP) == before[0]
    assert calls == []


def test_sure_regions_have_the_class_colours_the_right_way_up(visit):
    view = visit("dataset=wave&noise=0&learning_rate=1&stage=40")

    assert colour_at(view, 0.4, 1.2) == pytest.approx([0xED, 0x8B, 0x23], abs=4)
    assert colour_at(view, 0.4, -1.2) == pytest.approx([0x26, 0x76, 0xB8], abs=4)


def test_hovering_reads_a_point_and_clicking_adds_one(visit):
    view = visit()
    X, y = TRAIN
    distances = np.linalg.norm(X[:, None] - X, axis=2) + np.eye(len(X))
    row = distances.min(axis=1).argmax()
    (margin,) = library_margins(PlaneSettings(), X, y, X[[row]])
    p = expit(margin)

    view.map.hover(position=view.position(*X[row]))
    expected = [y[row], margin, p, p - y[row], p * (1 - p)]
    assert numbers(view.root.locator(".tip dd")) == pytest.approx(expected, abs=1e-3)

    view.map.click(position=view.position(-1.2, 1.2))
    view.root.get_by_role("radio", name="Blue").check()
    view.map.click(position=view.position(0.5, 0.25))
    view.wait().page.wait_for_url(re.compile("added=.*,"))
    added = PlaneSettings.from_texts({"added": view.page.url.split("added=")[1]}).added
    np.testing.assert_allclose(added, [(-1.2, 1.2, 1), (0.5, 0.25, 0)], atol=0.015)
    assert_shows(view, added=added)

    view.press("Remove added")
    assert_shows(view.wait())


def test_the_diagram_works_out_the_librarys_gain_and_leaf_value(visit):
    view = visit("stage=7")
    root = lecture_model(PlaneSettings()).fit(*TRAIN).tree(6)
    sums, formula = view.root.locator(".sums td"), view.root.locator(".formula")

    for node in (root, root.left, root.right):
        parts = (node.left, node.right, node)
        table = [[n.n_rows, n.grad_sum, n.hess_sum, n.grad_sum**2 / n.hess_sum] for n in parts]
        assert numbers(sums) == pytest.approx(np.ravel(table), abs=0.006)
        left, right, whole, gain = numbers(formula)
        assert gain == pytest.approx(node.gain, abs=0.001)
        assert gain == pytest.approx(left + right - whole, abs=0.002)
        view.press("Next node")
    assert numbers(formula)[-1] == pytest.approx(root.left.left.value, abs=0.001)

    diagram = view.root.locator(".diagram canvas")
    box = diagram.bounding_box()
    diagram.click(position={"x": box["width"] - 20, "y": box["height"] - 20})
    assert numbers(formula)[-1] == pytest.approx(root.right.right.value, abs=0.001)


def test_an_exercise_ticks_its_goals_and_then_gives_its_moral(visit):
    view = visit()
    card = view.root.get_by_role("region", name="Exercises")
    ticks = card.get_by_role("img", name="Done")
    card.get_by_role("radio", name="4").check()
    expect(card).to_contain_text("Not as the exercise needs: data set.")
    view.press("Set it up")
    view.wait()

    def answer(newton):
        losses = (library_losses(dataset="circle", newton=newton, stage=n) for n in range(40))
        return next(stage for stage, (training, _) in enumerate(losses) if training < 0.4)

    view.set(stage=answer(True) + 1)
    view.page.wait_for_timeout(700)
    expect(ticks).to_have_count(0)
    view.press("Step back")
    expect(ticks).to_have_count(1)
    expect(card).not_to_contain_text("four times")
    view.set(newton=False, stage=answer(False))
    expect(ticks).to_have_count(2)
    expect(card).to_contain_text("four times")


def test_the_keyboard_reaches_everything_and_everything_has_a_name(visit):
    view = visit()
    for widget in view.page.locator(".slopewood").all():
        roles = "slider|switch|radio|button|spinbutton|combobox|img|application"
        assert re.findall(rf'- (?:{roles})(?! ").*', widget.aria_snapshot()) == []

    view.root.get_by_role("radio", name="XOR").focus()
    reached = set()
    for _ in range(26):
        reached.update(view.root.locator(":focus").evaluate_all("n => n.map(e => e.ariaLabel)"))
        view.page.keyboard.press("Tab")
    assert {"Label noise", "Tree depth", "Subsample", "Step forward", "Stage"} <= reached

    # JupyterLab takes the keys that reach the document, like this.
    view.page.evaluate("document.addEventListener('keydown', event => event.preventDefault())")
    view.root.get_by_role("radio", name="XOR").press("ArrowRight")
    view.root.get_by_role("slider", name="Tree depth").press("ArrowRight")
    view.root.get_by_role("switch", name="Newton updates").press("Space")
    view.wait().stage.press("End")
    for key in ["ArrowUp", "ArrowUp", "ArrowLeft", "Enter"]:
        view.map.press(key)
    added = ((-0.05, 0.1, 1),)
    assert_shows(view.wait(), dataset="circle", depth=3, newton=False, stage=40, added=added)
    expect(view.root.locator(".tip").first).to_contain_text("Hessian")


def test_the_page_follows_dark_mode_and_fits_a_phone(visit):
    view = visit("stage=0&leaves=both", width=400, color_scheme="dark")
    assert max(colour_at(view, 0.5, 1.25)) < 80

    edges = view.page.locator(".slopewood :is(.card, canvas, button, label, td)").evaluate_all(
        "nodes => nodes.map(node => node.getBoundingClientRect().right)"
    )
    assert max(edges) <= 400
    assert view.map.bounding_box()["width"] > 280

    view.page.emulate_media(color_scheme="light")
    expect(view.root).to_have_attribute("data-theme", "light")
    assert min(colour_at(view, 0.5, 1.25)) > 220


def test_the_page_says_that_kernels_are_compiling_until_the_first_run_arrives(open_page, port):
    held = []

    def hold_runs(route):
        held.append(route) if '"run"' in route.request.post_data else route.continue_()

    page = open_page(
        f"http://127.0.0.1:{port}/",
        before=lambda page: page.route("**/set_model_value", hold_runs),
    )
    view = View(page)
    expect(view.root).to_have_attribute("data-state", "busy")
    expect(view.root).to_contain_text("compiles its kernels")

    deadline = time.monotonic() + PATIENCE_MS / 1000
    while len(held) < 2:
        assert time.monotonic() < deadline, "A widget never asked for its run."
        page.wait_for_timeout(50)
    for route in held:
        route.continue_()
    expect(view.wait().root).not_to_contain_text("compiles its kernels")
    expect(page.get_by_role("link", name="JLBoost.jl")).to_be_attached()
    expect(page.get_by_text("Rogozhnikov")).to_be_attached()
