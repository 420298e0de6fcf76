"""Five exercises that check themselves.

A goal is graded for all stages of a run at once, so the page ticks it off while scrubbing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slopewood.playground.settings import PlaneSettings

# Changing one of these would change the question, not answer it.
ALWAYS_FIXED = ("dataset", "noise", "seed", "leaves", "added")
NEAR_LOWEST = 0.002  # Less than a pixel on the chart.


@dataclass(frozen=True)
class Losses:
    """Log loss at each stage, from 0."""

    training: Sequence[float]
    validation: Sequence[float]


Check = Callable[[Losses], np.ndarray]


@dataclass(frozen=True)
class Goal:
    """Met at the stages that `check` marks, in a run that has the settings in `needs`."""

    text: str
    check: Check
    needs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Exercise:
    """`moral` appears once every goal is met. `fixed` names settings that must stay as set up."""

    title: str
    question: str
    setup: PlaneSettings
    fixed: tuple[str, ...]
    goals: tuple[Goal, ...]
    moral: str


def _validation_below(limit: float, from_stage: int = 0) -> Check:
    return lambda losses: (np.array(losses.validation) < limit) & (_stages(losses) >= from_stage)


def _reach_stage(stage: int) -> Check:
    return lambda losses: _stages(losses) >= stage


def _lowest_validation(losses: Losses) -> np.ndarray:
    return np.array(losses.validation) <= min(losses.validation) + NEAR_LOWEST


def _training_first_below(limit: float) -> Check:
    return lambda losses: np.cumsum(np.array(losses.training) < limit) == 1


def _stages(losses: Losses) -> np.ndarray:
    return np.arange(len(losses.training))


_START = PlaneSettings(trees=150, stage=0)

EXERCISES = (
    Exercise(
        "Stumps on XOR",
        "A stump has just one split. Can many of them learn XOR?",
        replace(_START, depth=1),
        fixed=("rotation",),
        goals=(
            Goal(
                "Play all 150 stumps, and watch the validation loss.",
                _reach_stage(150),
                {"depth": 1, "rotate_trees": False},
            ),
            Goal("Change one control to bring it below 0.35.", _validation_below(0.35)),
        ),
        moral="Upright stumps add up to f(x₁) + g(x₂), and in XOR neither input says anything "
        "alone, so they never beat a shrug. A second level lets the question about x₂ depend on "
        "the answer about x₁.",
    ),
    Exercise(
        "Stripes at 45°",
        "Turning the data changes nothing that you can see in the pattern. Do trees agree?",
        replace(_START, dataset="stripes", depth=3),
        fixed=("depth", "learning_rate"),
        goals=(
            Goal(
                "With upright stripes, get the validation loss below 0.30.",
                _validation_below(0.30),
                {"rotation": 0},
            ),
            Goal(
                "Rotate the data by 45° and scrub to the lowest validation loss.",
                _lowest_validation,
                {"rotation": 45, "rotate_trees": False, "trees": 150},
            ),
            Goal("Still at 45°, get it below 0.42.", _validation_below(0.42), {"rotation": 45}),
        ),
        moral="Five cuts separate upright stripes. Tilted ones need staircases, with data to place "
        "every step. Rotating each tree wins most of the loss back, because some trees line up "
        "with the stripes.",
    ),
    Exercise(
        "Learning the noise",
        "One label in five is wrong, and the trees are deep. When should you stop?",
        replace(_START, dataset="circle", noise=0.2, depth=6, learning_rate=0.5),
        fixed=(),
        goals=(
            Goal(
                "Scrub to the lowest validation loss.",
                _lowest_validation,
                {"depth": 6, "learning_rate": 0.5, "trees": 150},
            ),
            Goal(
                "Find settings that keep it below 0.60 at stage 150.",
                _validation_below(0.60, from_stage=150),
            ),
        ),
        moral="Deep trees have the circle within a few stages. After that they build islands round "
        "flipped labels: training loss heads for 0 while validation loss climbs past log 2. Stop "
        "early, or take shorter steps with shallower trees.",
    ),
    Exercise(
        "Newton against gradient",
        "Both kinds of step go downhill. How many trees does each one need?",
        replace(_START, dataset="circle"),
        fixed=("depth", "learning_rate", "subsample", "rotate_trees"),
        goals=(
            Goal(
                "Stop at the first stage with a training loss below 0.40.",
                _training_first_below(0.40),
                {"newton": True},
            ),
            Goal(
                "Switch Newton updates off, and find that stage again.",
                _training_first_below(0.40),
                {"newton": False},
            ),
        ),
        moral="Gradient steps need over four times as many trees. At margin 0 the Hessian is ¼, so "
        "Newton's first step is four times as long, and its lead grows as points become certain.",
    ),
    Exercise(
        "The spiral",
        "No upright cut follows a spiral for long. Can randomness help?",
        replace(_START, dataset="spiral", depth=4, learning_rate=0.1),
        fixed=(),
        goals=(
            Goal(
                "With upright trees, scrub to the lowest validation loss.",
                _lowest_validation,
                {"rotate_trees": False, "trees": 150},
            ),
            Goal(
                "Rotate each tree, subsample 0.5, and get it below 0.38.",
                _validation_below(0.38),
                {"rotate_trees": True, "subsample": 0.5},
            ),
        ),
        moral="Each tilted tree is as crude as an upright one, but their corners fall in different "
        "places and average into a curve. The rotations do the work: subsampling alone does not "
        "help, though with rotations half the points do about as well as all of them.",
    ),
)


def describe_exercises() -> list[dict[str, Any]]:
    """The exercises as the page shows them."""
    return [
        {
            "title": exercise.title,
            "question": exercise.question,
            "setup": {key: text for key, text in exercise.setup.texts().items() if key != "lock"},
            "goals": [goal.text for goal in exercise.goals],
            "moral": exercise.moral,
        }
        for exercise in EXERCISES
    ]


def grade(settings: PlaneSettings, losses: Losses) -> list[dict[str, Any]]:
    """For each exercise, the settings that have strayed and the stages that meet each goal."""
    grades = []
    for exercise in EXERCISES:
        fixed = {name: getattr(exercise.setup, name) for name in ALWAYS_FIXED + exercise.fixed}
        met = [
            []
            if _differing(settings, {**fixed, **goal.needs})
            else np.flatnonzero(goal.check(losses)).tolist()
            for goal in exercise.goals
        ]
        grades.append({"strayed": _differing(settings, fixed), "met": met})
    return grades


def _differing(settings: PlaneSettings, wanted: Mapping[str, Any]) -> list[str]:
    return [name for name, value in wanted.items() if getattr(settings, name) != value]
