"""Each exercise's explanation is true, and its goals can be met but not by accident."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from playground.oracle import LESSON

from slopewood.playground.exercises import EXERCISES
from slopewood.playground.lesson import PlaneRun

STUMPS, STRIPES, NOISE, NEWTON, SPIRAL = range(5)


@cache
def attempt(exercise, **changes):
    return PlaneRun(LESSON, replace(EXERCISES[exercise].setup, **changes)).document()


def curve(name, exercise, **changes):
    return np.array(attempt(exercise, **changes)["models"][0]["losses"][name])


def met_stages(exercise, goal, **changes):
    grade = attempt(exercise, **changes)["grades"][exercise]["goals"][goal]
    assert len(grade["refusals"]) == changes.get("trees", 150) + 1
    return [] if grade["wrong"] else [i for i, reason in enumerate(grade["refusals"]) if not reason]


def test_stumps_never_beat_a_coin_on_xor_and_a_second_level_does():
    run = attempt(STUMPS)
    model = run["models"][0]
    pictures = model["outputs"].reshape(-1, run["side"], run["side"])

    assert all((each == each[0]).all() or (each.T[0] == each.T).all() for each in pictures)
    assert curve("validation", STUMPS).min() > np.log(2) - 0.005
    assert curve("validation", STUMPS, depth=2).min() < 0.3


def test_turning_the_stripes_hurts_and_turning_the_trees_wins_most_of_it_back():
    upright = curve("validation", STRIPES).min()
    turned = curve("validation", STRIPES, rotation=45).min()
    rescued = curve("validation", STRIPES, rotation=45, rotate_trees=True).min()

    assert turned > 2 * upright
    assert upright < rescued < (upright + turned) / 2


def test_deep_trees_learn_the_noise_and_short_shallow_steps_do_not():
    validation = curve("validation", NOISE)

    assert 1 <= validation.argmin() <= 5
    assert curve("training", NOISE)[-1] < 0.05
    assert validation[-1] > np.log(2)
    assert curve("validation", NOISE, depth=2, learning_rate=0.03)[-1] < validation.min() + 0.01


def test_gradient_steps_need_over_four_times_as_many_trees():
    newton, plain = (np.argmax(curve("training", NEWTON, newton=on) < 0.4) for on in (True, False))
    assert plain > 4 * newton > 0


def test_the_first_newton_step_is_four_times_as_long():
    newton, plain = (attempt(NEWTON, newton=on)["models"][0]["margins"][1] for on in (True, False))
    np.testing.assert_allclose(newton, 4 * plain, rtol=1e-5)


def test_on_the_spiral_rotations_do_the_work_and_half_the_points_are_enough():
    upright, sampled, rotated, both = (
        curve("validation", SPIRAL, rotate_trees=rotate, subsample=share).min()
        for rotate in (False, True)
        for share in (1.0, 0.5)
    )

    assert rotated < upright - 0.07
    assert sampled > upright - 0.01
    assert both == pytest.approx(rotated, abs=0.02)


@pytest.mark.parametrize(
    ("exercise", "goal", "answer", "near_miss"),
    [
        (STUMPS, 0, {}, {"trees": 40}),
        (STUMPS, 1, {"depth": 2}, {"learning_rate": 1.0}),
        (STUMPS, 1, {"rotate_trees": True}, {"leaves": "linear"}),
        (STRIPES, 0, {}, {"noise": 0.0}),
        (STRIPES, 1, {"rotation": 45}, {"rotation": 30}),
        (STRIPES, 2, {"rotation": 45, "rotate_trees": True}, {"rotation": 45, "subsample": 0.5}),
        (NOISE, 0, {}, {"depth": 5}),
        (NOISE, 0, {"trees": 10}, {"seed": 1}),
        (NOISE, 1, {"depth": 2, "learning_rate": 0.03}, {"depth": 2}),
        (NEWTON, 0, {}, {"newton": False}),
        (NEWTON, 1, {"newton": False}, {"newton": False, "learning_rate": 1.0}),
        (SPIRAL, 0, {}, {"rotate_trees": True}),
        (SPIRAL, 1, {"rotate_trees": True, "subsample": 0.5}, {"subsample": 0.5}),
    ],
)
def test_a_goal_accepts_its_answer_and_refuses_a_near_miss(exercise, goal, answer, near_miss):
    met = met_stages(exercise, goal, **answer)

    assert met
    assert 0 not in met
    assert met_stages(exercise, goal, **near_miss) == []


@pytest.mark.parametrize("exercise", range(5))
def test_playing_an_exercise_to_its_end_meets_no_goal(exercise):
    for goal in range(len(EXERCISES[exercise].goals)):
        assert not {0, 150} & {*met_stages(exercise, goal)}


@pytest.mark.parametrize(
    ("exercise", "changes", "said", "not_said"),
    [
        (STUMPS, {"depth": 2}, "deeper", "rotated"),
        (STUMPS, {"rotate_trees": True}, "rotated each tree", "deeper"),
        (NOISE, {"depth": 2, "learning_rate": 0.03}, "shallower", "Newton"),
        (NOISE, {"subsample": 0.2, "learning_rate": 0.03}, "subsampled", "shallower"),
    ],
)
def test_the_explanation_is_about_what_the_student_changed(exercise, changes, said, not_said):
    explanation = attempt(exercise, **changes)["grades"][exercise]["explanation"]

    assert met_stages(exercise, -1, **changes)
    assert said in explanation
    assert not_said not in explanation
