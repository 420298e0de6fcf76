"""The regression lesson in a browser."""

import numpy as np
import pytest
from playground.oracle import printed_numbers
from playwright.sync_api import expect

import slopewood as sw
from slopewood.playground.notebook import make_line
from slopewood.playground.settings import LineSettings


def edge_predictions(view):
    texts = view.root.locator("[data-edge]").all_text_contents()
    return [float(text.replace("−", "-")) for text in texts]


def assert_shows(view, **values):
    settings = LineSettings(**values)
    x, y = make_line(settings.outlier_x, settings.outlier_y)
    errors, at_edge = [], []
    for leaves in ({}, {"linear_leaves": True, "linear_guard": settings.guard}):
        model = sw.BoostRegressor(
            n_estimators=settings.stage,
            max_depth=settings.depth,
            learning_rate=settings.learning_rate,
            splits="exact",
            reg_lambda=1e-6,
            min_samples_leaf=3,
            verbose=False,
            **leaves,
        ).fit(x[:, None], y)
        errors.append(np.sqrt(np.mean((model.predict(x[:, None]) - y) ** 2)))
        at_edge.append(model.predict(np.array([[10.0]]))[0])

    assert view.losses() == pytest.approx(errors, abs=1e-4), values
    assert edge_predictions(view) == pytest.approx(at_edge, abs=0.01)


def test_every_control_gives_the_librarys_numbers(visit):
    view = visit(view="line")
    # At the opening stage, the guard alone makes the difference.
    guarded = edge_predictions(view)
    view.set(guard=False)
    assert abs(edge_predictions(view)[1]) > 4 * abs(guarded[1])
    view.set(stage=1)
    expect(view.root).to_contain_text("the first tree has no slopes")
    view.set(guard=True)
    values = {}
    for name, value in [
        ("stage", 8),
        ("depth", 3),
        ("learning_rate", 0.2),
        ("guard", False),
        ("outlier_x", 8.5),
        ("outlier_y", -1.0),
    ]:
        pictures = [view.pixels(f".linear .{name} canvas") for name in ("sum", "next")]
        view.set(**{name: value})
        values[name] = value
        assert_shows(view, **values)
        assert view.pixels(".linear .sum canvas") != pictures[0]
        assert view.pixels(".linear .next canvas") != pictures[1]
    assert printed_numbers(view.copied_python()) == view.losses()


def test_dragging_the_outlier_refits(visit):
    view = visit("line.outlier_x=5&line.outlier_y=3&line.stage=30&line.guard=off", view="line")
    canvas = view.root.locator(".sum canvas").last
    box = canvas.bounding_box()
    # The outlier is near the middle of the chart. Hovering waits until the page is still.
    canvas.hover(position={"x": box["width"] / 2 + 10, "y": box["height"] / 2 - 7})

    view.page.mouse.down()
    box = canvas.bounding_box()
    view.page.mouse.move(box["x"] + box["width"] + 5, box["y"] - 5, steps=8)
    view.page.mouse.up()

    expect(view.input("outlier_x")).to_have_attribute("aria-valuetext", "10")
    assert_shows(view.wait(), outlier_x=10.0, outlier_y=8.0, stage=30, guard=False)
