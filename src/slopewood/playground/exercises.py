"""Five exercises that check themselves.

A goal is graded at every stage of a run at once, so the page can answer while the student scrubs.
No goal is met at the last stage of an exercise's first run, so pressing Play solves nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slopewood.playground.settings import PlaneSettings

# Changing one of these would change the question, not answer it.
_ALWAYS_FIXED = ("dataset", "noise", "seed", "leaves", "added")
_TOLERANCE = 0.002  # Less than a pixel on the chart.


class Losses(NamedTuple):
    """Log loss at each stage, from 0."""

    training: Sequence[float]
    validation: Sequence[float]


# Why each stage does not meet a goal, or "" if it does.
Check = Callable[[Losses], list[str]]


@dataclass(frozen=True)
class Goal:
    """Met at the stages that `check` accepts, in a run that has the settings in `needs`."""

    text: str
    check: Check
    needs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Exercise:
    """`fixed` names the settings that must stay as they are set up.

    Once every goal is met, the page shows `explanation`. It adds those of `methods` whose condition
    holds for the settings that met the last goal.
    """

    title: str
    question: str
    setup: PlaneSettings
    fixed: tuple[str, ...]
    goals: tuple[Goal, ...]
    explanation: str
    methods: tuple[tuple[Callable[[PlaneSettings], bool], str], ...] = ()


def _validation_below(limit: float) -> Check:
    def check(losses: Losses) -> list[str]:
        lowest = min(losses.validation)
        if lowest >= limit:
            refusal = f"With these settings, the lowest validation loss is {lowest:.4f}."
        else:
            refusal = f"The validation loss is below {limit:.2f} only at other stages."
        return ["" if loss < limit else refusal for loss in losses.validation]

    return check


def _final_validation_below(limit: float) -> Check:
    def check(losses: Losses) -> list[str]:
        *earlier, final = losses.validation
        refusal = f"At the last stage the validation loss is {final:.4f}, not below {limit:.2f}."
        return ["Go to the last stage."] * len(earlier) + ["" if final < limit else refusal]

    return check


def _lowest_validation(losses: Losses) -> list[str]:
    lowest = min(losses.validation)
    best = losses.validation.index(lowest)
    refusals = []
    for stage, loss in enumerate(losses.validation):
        side = "an earlier" if best < stage else "a later"
        refusal = f"The validation loss is more than {_TOLERANCE} lower at {side} stage."
        refusals.append(refusal if loss > lowest + _TOLERANCE else "")
    return refusals


def _first_below(name: str, limit: float) -> Check:
    def check(losses: Losses) -> list[str]:
        curve = getattr(losses, name)
        first = next((stage for stage, loss in enumerate(curve) if loss < limit), None)
        if first is None:
            return [f"The {name} loss is not below {limit:.2f} at any stage of this run."] * len(
                curve
            )
        too_early = [f"The {name} loss is not below {limit:.2f} yet."] * first
        too_late = [f"The {name} loss gets below {limit:.2f} at an earlier stage."] * (
            len(curve) - first - 1
        )
        return [*too_early, "", *too_late]

    return check


_START = PlaneSettings(trees=150, stage=0)
_PLAIN_TREES = {"rotate_trees": False, "subsample": 1.0, "newton": True}
_LOWEST = f"the lowest validation loss, to within {_TOLERANCE}"

EXERCISES = (
    Exercise(
        "Stumps on XOR",
        "A stump is a tree with one split. Can many of them learn XOR?",
        replace(_START, depth=1),
        fixed=("rotation",),
        goals=(
            Goal(
                "Stop at the first stage where the stumps' training loss is below 0.65.",
                _first_below("training", 0.65),
                {"depth": 1, "rotate_trees": False},
            ),
            Goal(
                "Change the model to get the validation loss below 0.35.", _validation_below(0.35)
            ),
        ),
        explanation="Upright stumps add up to f(x₁) + g(x₂). In XOR neither feature tells you "
        "anything alone, so the stumps fit only noise, and do no better than tossing a coin.",
        methods=(
            (
                lambda settings: settings.depth > 1,
                "You made the trees deeper, so a split on x₂ can depend on a split on x₁.",
            ),
            (
                lambda settings: settings.rotate_trees,
                "You rotated each tree, so a single split can use both features at once.",
            ),
        ),
    ),
    Exercise(
        "Stripes at 45°",
        "To you, rotated stripes are the same pattern. Are they the same to trees?",
        replace(_START, dataset="stripes", depth=3),
        fixed=("depth", "learning_rate"),
        goals=(
            Goal(
                "With upright stripes, stop at the first stage with a validation loss below 0.30.",
                _first_below("validation", 0.30),
                {**_PLAIN_TREES, "rotation": 0},
            ),
            Goal(
                f"Rotate the data by 45° and stop at {_LOWEST}.",
                _lowest_validation,
                {**_PLAIN_TREES, "rotation": 45, "trees": 150},
            ),
            Goal("Still at 45°, get it below 0.42.", _validation_below(0.42), {"rotation": 45}),
        ),
        explanation="Five splits separate upright stripes. Tilted stripes need staircases, and "
        "enough data to place every step.",
        methods=(
            (
                lambda settings: settings.rotate_trees,
                "You rotated each tree, so some of the trees line up with the stripes.",
            ),
        ),
    ),
    Exercise(
        "Learning the noise",
        "About one label in five is wrong, and the trees are deep. When should you stop?",
        replace(_START, dataset="circle", noise=0.2, depth=6, learning_rate=0.5),
        fixed=("rotation",),
        goals=(
            # The lowest loss comes within the first ten trees, so any number of trees will do.
            Goal(
                f"Stop at {_LOWEST}.",
                _lowest_validation,
                {**_PLAIN_TREES, "depth": 6, "learning_rate": 0.5},
            ),
            Goal(
                "Find settings that keep it below 0.60 at stage 150.",
                _final_validation_below(0.60),
                {"trees": 150},
            ),
        ),
        explanation="Deep trees find the circle within a few stages. After that they build islands "
        "around flipped labels, so the training loss falls while the validation loss climbs. This "
        "is overfitting, and stopping at the lowest validation loss is called early stopping.",
        methods=(
            (
                lambda settings: settings.depth < 6,
                "You made the trees shallower, which makes it harder to isolate one point.",
            ),
            (
                lambda settings: settings.learning_rate < 0.5,
                "You lowered the learning rate, so 150 trees get less far into the noise.",
            ),
            (
                lambda settings: not settings.newton,
                "You switched Newton updates off, which shortens each step as a lower rate would.",
            ),
            (
                lambda settings: settings.subsample < 1,
                "You subsampled, so each flipped label is seen by only some of the trees.",
            ),
        ),
    ),
    Exercise(
        "Newton against gradient",
        "Both kinds of step lower the loss. How many trees does each one need?",
        replace(_START, dataset="circle"),
        fixed=("rotation", "depth", "learning_rate", "subsample", "rotate_trees"),
        goals=(
            Goal(
                "Stop at the first stage with a training loss below 0.40.",
                _first_below("training", 0.40),
                {"newton": True},
            ),
            Goal(
                "Switch Newton updates off, and find that stage again.",
                _first_below("training", 0.40),
                {"newton": False},
            ),
        ),
        explanation="Gradient steps need over four times as many trees. At margin 0 the Hessian is "
        "¼, so Newton's first step is four times as long. Its lead grows as the points become "
        "more certain and their Hessians shrink.",
    ),
    Exercise(
        "The spiral",
        "No upright split follows a spiral for long. Can randomness help?",
        replace(_START, dataset="spiral", depth=4, learning_rate=0.1),
        fixed=("rotation", "depth", "learning_rate", "newton"),
        goals=(
            Goal(
                "With upright trees, stop at the first stage with a validation loss below 0.45.",
                _first_below("validation", 0.45),
                {"rotate_trees": False},
            ),
            Goal(
                "Rotate each tree, subsample 0.5, and get it below 0.38.",
                _validation_below(0.38),
                {"rotate_trees": True, "subsample": 0.5},
            ),
        ),
        explanation="Each tilted tree is as crude as an upright one, but their corners fall in "
        "different places and average into a curve. The rotations do the work. Subsampling alone "
        "does not help, but with rotations half the points do about as well as all of them.",
    ),
)


def describe_exercises() -> list[dict[str, Any]]:
    """The exercises as the page shows them."""
    return [
        {
            "title": exercise.title,
            "question": exercise.question,
            "setup": {
                name: text
                for name, text in exercise.setup.texts().items()
                if name not in ("lock", "sized")
            },
            "goals": [goal.text for goal in exercise.goals],
        }
        for exercise in EXERCISES
    ]


def grade(settings: PlaneSettings, losses: Losses) -> list[dict[str, Any]]:
    """For each exercise, how this run does at each goal, and the explanation that fits it."""
    grades = []
    for exercise in EXERCISES:
        fixed = {name: getattr(exercise.setup, name) for name in _ALWAYS_FIXED + exercise.fixed}
        goals = [
            {
                "wrong": _wrong_settings(settings, {**fixed, **goal.needs}),
                "refusals": goal.check(losses),
            }
            for goal in exercise.goals
        ]
        methods = [text for applies, text in exercise.methods if applies(settings)]
        grades.append({"goals": goals, "explanation": " ".join([exercise.explanation, *methods])})
    return grades


def _wrong_settings(settings: PlaneSettings, needed: Mapping[str, Any]) -> dict[str, str]:
    """The settings that differ from what is needed, each with the text of its needed value."""
    controls = settings.controls()
    return {
        name: controls[name].write(value)
        for name, value in needed.items()
        if getattr(settings, name) != value
    }
