"""The classification lesson in a browser: its controls and its pictures."""

import re
from decimal import Decimal

import numpy as np
import pytest
from playground.oracle import LESSON, lecture_model, library_losses, library_margins
from playwright.sync_api import expect
from scipy.special import expit
from sklearn.metrics import log_loss

from slopewood.playground.lesson import PlaneRun
from slopewood.playground.settings import DATASETS, PlaneSettings

TRAIN, _ = PlaneRun(LESSON, PlaneSettings()).points()
MAP = "[role=application]"
SAMPLES = """canvases => canvases.map(canvas => {
    const context = new OffscreenCanvas(20, 20).getContext("2d");
    context.drawImage(canvas, 0, 0, 20, 20);
    return [...context.getImageData(0, 0, 20, 20).data];
})"""


def assert_shows(view, **values):
    assert view.losses() == pytest.approx(library_losses(**values), abs=1e-4), values


def assert_shows_the_true_rule(view, **values):
    settings = PlaneSettings(**values)
    expected = [
        log_loss(y, np.where(X[:, 0] * X[:, 1] > 0, 1 - settings.noise, settings.noise))
        for X, y in PlaneRun(LESSON, settings).points()
    ]
    assert numbers(view.root.locator(".true-rule")) == pytest.approx(expected, abs=5e-4)


def numbers(locator):
    text = " ".join(locator.all_inner_texts()).replace("−", "-")
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def tree_in_selected_panel(view):
    """The panel that the selected one looks like. Their sizes can differ by a pixel."""
    *first, selected = np.array(view.root.locator(".panels canvas:visible").evaluate_all(SAMPLES))
    (matching,) = np.flatnonzero(np.abs(first - selected).mean(axis=1) < 1)
    return matching + 1


def test_every_control_gives_the_librarys_losses(visit):
    view = visit()
    assert_shows(view)
    assert_shows_the_true_rule(view)
    view.set(seed=7, noise=0.2)
    assert_shows_the_true_rule(view, seed=7, noise=0.2)
    view.set(seed=42, noise=0.05)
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

    for typed in ["0", "2.5", "", "10001"]:
        view.type("seed", typed)
        expect(view.alert).to_contain_text("whole number from 1 to 10,000. It is still 10000.")
        expect(view.input("seed")).to_have_value("10000")
        view.press("Dismiss")


def test_the_stage_drives_every_picture_without_calling_python(visit):
    view = visit()
    calls = []
    view.page.on("request", lambda request: "/api/" in request.url and calls.append(request.url))
    driven = [MAP, ".losses canvas", ".selected canvas", ".diagram canvas"]
    before = [view.pixels(selector) for selector in driven]

    view.set(stage=3)
    assert_shows(view, stage=3)
    assert all(view.pixels(each) != old for each, old in zip(driven, before, strict=True))
    assert tree_in_selected_panel(view) == 3

    view.set(stage=0)
    assert view.losses() == [0.6931, 0.6931]
    assert tree_in_selected_panel(view) == 1

    view.press("+1: Step forward")
    view.press("+1: Step forward")
    view.press("−1: Step back")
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

    assert view.colour_at(0.4, 1.2) == pytest.approx([0xED, 0x8B, 0x23], abs=4)
    assert view.colour_at(0.4, -1.2) == pytest.approx([0x26, 0x76, 0xB8], abs=4)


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

    # The points turn with the data, and a new one still lands under the pointer.
    view.set(rotation=90)
    assert view.colour_at(-added[1][1], added[1][0]) == [0x26, 0x76, 0xB8]
    view.map.click(position=view.position(1.25, 0.5))
    view.wait().map.hover(position=view.position(1.25, 0.5))
    assert numbers(view.root.locator(".tip dd"))[0] == 0
    view.set(rotation=0)
    assert view.colour_at(0.5, -1.25) == [0x26, 0x76, 0xB8]
    view.set(rotation=45)
    expect(view.about_data).to_contain_text("beyond the map's edge, which still train: 1")

    view.set(rotation=0)
    view.press("Remove added")
    assert_shows(view.wait())


def test_the_diagram_works_out_the_librarys_gain_and_leaf_value(visit):
    view = visit("stage=7")
    root = lecture_model(PlaneSettings()).fit(*TRAIN).tree(6)
    sums, formula = view.root.locator(".sums td"), view.root.locator(".formula")

    for node in (root, root.left, root.right):
        parts = (node.left, node.right, node)
        table = [[n.n_rows, n.grad_sum, n.hess_sum, n.grad_sum**2 / n.hess_sum] for n in parts]
        assert numbers(sums) == pytest.approx(np.ravel(table), abs=0.001)
        assert numbers(formula)[-1] == pytest.approx(node.gain, abs=0.002)
        view.press("Next node")
    assert numbers(formula)[-1] == pytest.approx(root.left.left.value, abs=0.001)

    diagram = view.root.locator(".diagram canvas")
    box = diagram.bounding_box()
    diagram.click(position={"x": box["width"] - 20, "y": box["height"] - 20})
    assert numbers(formula)[-1] == pytest.approx(root.right.right.value, abs=0.001)


def test_the_arithmetic_of_every_node_can_be_checked_to_the_last_digit(visit):
    view = visit("learning_rate=1&subsample=0.2&trees=150")
    texts = view.root.evaluate("""root => {
        const [slider, next] = [".transport input", ".heading button + button"]
            .map(selector => root.querySelector(selector));
        const texts = [];
        for (let stage = 1; stage <= 150; stage++) {
            slider.value = stage;
            slider.dispatchEvent(new Event("input"));
            for (let node = 0; node < 4; node++, next.click()) {
                texts.push([...root.querySelectorAll(".sums :is(td, p)")].map(n => n.textContent));
            }
        }
        return texts;
    }""")
    kinds = set()
    for _, *cells in texts:
        text = " ".join(cells).replace("−", "-")
        figures = [Decimal(number) for number in re.findall(r"-?\d+\.?\d*", text)]
        penalty = figures[-1]
        table = np.reshape(figures[: 12 if "gain" in text else 4], (-1, 4))
        for _, G, H, score in table:
            assert (G * G / (H + penalty)).quantize(score) == score, text
        if "gain" in text:
            kinds.add("split")
            left, right, whole, gain = figures[12:16]
            assert [left, right, whole] == [*table[:, 3]]
            assert left + right - whole == gain > 0, text
            assert (table[0, :3] + table[1, :3] == table[2, :3]).all(), text
        elif table[0, 2] < 1 and "output = 0" in text:
            kinds.add("too light")
            assert "adds nothing. Its H is below 1" in text
        else:
            kinds.add("leaf")
            rate, G, H, value = figures[4:8]
            assert (rate * G / (H + penalty)).quantize(value) == value, text
            assert "change this" not in text
    assert kinds == {"split", "leaf", "too light"}


def test_play_stops_when_the_student_takes_over(visit):
    view = visit("trees=150")
    for selector, event in [
        (".exercises button", "click"),
        (".losses canvas", "pointerdown"),
        (".panels figure", "click"),
        ("[data-setting=newton] input", "click"),
    ]:
        # Within one script Play cannot reach the end, however slow the machine.
        captions = view.wait().root.evaluate(
            """(root, [selector, type]) => {
                const play = root.querySelector(".play");
                play.click();
                const before = play.textContent;
                root.querySelector(selector).dispatchEvent(new PointerEvent(type, { buttons: 1 }));
                return [before, play.textContent];
            }""",
            [selector, event],
        )
        assert captions == ["Pause", "Play"], selector
        stage = view.stage.input_value()
        view.page.wait_for_timeout(200)  # Several steps, if Play were still running.
        assert view.stage.input_value() == stage
