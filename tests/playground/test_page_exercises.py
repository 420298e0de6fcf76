"""The exercises in a browser."""

from playground.driver import loaded
from playground.oracle import library_losses
from playwright.sync_api import expect


class Card:
    def __init__(self, view):
        self.view = view
        self.root = view.root.get_by_role("region", name="Exercises")
        self.ticks = self.root.get_by_role("img", name="Done")
        self.explanation = self.root.locator(".moral")

    def set_up(self, number):
        self.root.get_by_role("radio", name=str(number)).check()
        self.view.press("Set it up")
        self.view.wait()

    def expect_refusal(self, stage, reason):
        expect(self.root.locator(f".verdict[data-stage='{stage}']")).to_contain_text(reason)


def test_every_answer_gets_a_tick_or_a_reason_and_ticks_survive_a_reload(visit):
    view = visit()
    card = Card(view)
    card.root.get_by_role("radio", name="3").check()
    card.expect_refusal(10, "set Data set to Circle, set Label noise to 0.2")
    card.set_up(3)
    expect(card.root).to_contain_text("to within 0.002")
    setup = {"dataset": "circle", "noise": 0.2, "depth": 6, "learning_rate": 0.5}
    best = min(range(10), key=lambda stage: library_losses(**setup, stage=stage)[1])

    card.expect_refusal(0, "lower at a later stage")
    view.set(trees=40, stage=best + 1)
    card.expect_refusal(best + 1, "lower at an earlier stage")
    expect(card.ticks).to_have_count(0)
    view.press("−1: Step back")
    expect(card.ticks).to_have_count(1)
    view.set(stage=40)
    card.expect_refusal(40, "set Trees to 150")
    view.set(trees=150, stage=150)
    card.expect_refusal(150, "not below 0.60")
    expect(card.explanation).to_be_empty()

    view.set(learning_rate=0.03, newton=False)
    expect(card.ticks).to_have_count(2)
    explanation = card.explanation.inner_text()
    assert "lowered the learning rate" in explanation
    assert "Newton updates off" in explanation
    assert "shallower" not in explanation

    view.set(dataset="wave")
    view.copied_link()
    view.page.reload()
    loaded(view.page)
    expect(card.ticks).to_have_count(2)
    expect(card.explanation).to_have_text(explanation)
    view.press("Clear ticks")
    card.expect_refusal(0, "lower at a later stage")
    expect(card.ticks).to_have_count(0)


def test_play_solves_nothing_and_a_locked_setting_is_named(visit):
    view = visit("lock=rotation&rotation=0")
    card = Card(view)
    card.set_up(1)
    view.set(stage=145)
    view.press("Play")
    card.expect_refusal(150, "at an earlier stage")
    expect(card.ticks).to_have_count(0)

    card.set_up(2)
    losses = (library_losses(dataset="stripes", depth=3, stage=stage) for stage in range(40))
    view.set(stage=next(stage for stage, (_, loss) in enumerate(losses) if loss < 0.3))
    expect(card.ticks).to_have_count(1)
    view.set(stage=50)
    card.expect_refusal(50, "set Data rotation to 45° (locked for this lesson)")
