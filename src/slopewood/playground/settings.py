"""The settings of the two lessons.

Each is declared once, and its control, its text in a link and its check follow from that. The
browser holds every setting as the text that a link carries.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

DATASETS = {
    "xor": "XOR",
    "circle": "Circle",
    "rings": "Rings",
    "stripes": "Stripes",
    "spiral": "Spiral",
    "wave": "Wave",
}
FILE_DATASET = "csv"
_LEAVES = {"constant": "Constant", "linear": "Linear", "both": "Both"}
_LEARNING_RATES = (0.03, 0.1, 0.2, 0.5, 1.0)
_MAX_TREES = 150
_MAX_ADDED = 200
MAP_REACH = 1.45  # Holds the unit square at any rotation.
_ADDED_REACH = 2.1  # Holds the map's corners at any rotation.

LINE_TREES = 30
LINE_X = (0, 10)
LINE_Y = (-2, 8)

_MAX_QUOTE_LENGTH = 40

AddedPoints = tuple[tuple[float, float, int], ...]


class InputError(ValueError):
    """Something that the student supplied cannot be used. The message goes on the page.

    `choices` are the ways to read an ambiguous file, which the page offers as buttons.
    """

    def __init__(self, message: str, choices: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.choices = choices


def quote(text: str) -> str:
    """The student's text, cut to a length that fits in a message."""
    return f"“{text[:_MAX_QUOTE_LENGTH]}{'…' if len(text) > _MAX_QUOTE_LENGTH else ''}”"


@dataclass(frozen=True)
class Control:
    """How a setting turns into text and back. `read` raises ValueError or KeyError."""

    allowed: str
    read: Callable[[str], Any]
    write: Callable[[Any], str] = str
    form: Mapping[str, Any] = field(default_factory=dict)

    def setting(self, default: Any) -> Any:
        """A field of a `Settings` class."""
        return field(default=default, metadata={"control": self})


def _slider(label: str, values: Iterable[float], default: float, hint: str, unit: str = "") -> Any:
    """A number from a fixed list."""
    steps = {float(value): value for value in values}
    texts = [f"{value:g}" for value in steps]
    listed = texts if len(texts) <= 6 else [*texts[:3], "…", texts[-1]]
    return Control(
        allowed=f"one of {', '.join(listed)}",
        read=lambda text: steps[float(text)],
        write=lambda value: f"{value:g}",
        form={"kind": "slider", "label": label, "values": texts, "hint": hint, "unit": unit},
    ).setting(default)


def _whole_number(label: str, low: int, high: int, default: int, hint: str = "") -> Any:
    """An integer from `low` to `high`."""

    def read(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return int(text)

    form = {"kind": "number", "label": label, "low": low, "high": high, "hint": hint}
    return Control(f"a whole number from {low} to {high:,}", read, form=form).setting(default)


def _switch(label: str, default: bool, hint: str, refits: bool = True) -> Any:
    """On or off."""
    return Control(
        allowed="on or off",
        read=lambda text: {"on": True, "off": False}[text],
        write=lambda value: {True: "on", False: "off"}[value],
        form={"kind": "switch", "label": label, "hint": hint, "refits": refits},
    ).setting(default)


def _choice(label: str, options: Mapping[str, str], default: str, hint: str = "") -> Any:
    """One key of `options`, whose values are the captions."""
    keys = {key: key for key in options}
    form = {"kind": "choice", "label": label, "options": dict(options), "hint": hint}
    return Control(f"one of {', '.join(keys)}", keys.__getitem__, form=form).setting(default)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the settings of both lessons share. `lock` names controls that a link freezes."""

    lock: tuple[str, ...] = Control(
        "names of settings, with commas between them",
        read=lambda text: tuple(filter(None, text.split(","))),
        write=",".join,
        form={"refits": False},
    ).setting(())

    @classmethod
    def controls(cls) -> dict[str, Control]:
        """Each setting's control, by name."""
        return {setting.name: setting.metadata["control"] for setting in fields(cls)}

    def texts(self) -> dict[str, str]:
        """Each setting as a link spells it."""
        return {
            name: control.write(getattr(self, name)) for name, control in self.controls().items()
        }

    def reconciled(self) -> tuple[Self, list[str]]:
        """Repair settings that are valid alone but not together, and say what was wrong."""
        known = tuple(name for name in self.lock if name in self.controls())
        unknown = [name for name in self.lock if name not in known]
        problems = [f"There is no setting {quote(name)} to lock." for name in unknown]
        return replace(self, lock=known), problems

    def with_texts(self, pairs: Iterable[tuple[str, str]]) -> tuple[Self, list[str]]:
        """Apply the (name, text) pairs that can be used, and say why the others cannot."""
        controls = self.controls()
        changes: dict[str, Any] = {}
        problems = []
        for name, text in pairs:
            if name not in controls:
                known = ", ".join(sorted(controls))
                problems.append(f"There is no setting {quote(name)}. The settings are {known}.")
            elif name in changes:
                problems.append(f"{name} is given more than once.")
            else:
                try:
                    changes[name] = controls[name].read(text)
                except (ValueError, KeyError):
                    problems.append(f"{name} must be {controls[name].allowed}; got {quote(text)}.")
        settings, conflicts = replace(self, **changes).reconciled()
        return settings, problems + conflicts

    @classmethod
    def from_texts(cls, texts: Mapping[str, str]) -> Self:
        """Like `with_texts` on the defaults, but any problem raises."""
        settings, problems = cls().with_texts(texts.items())
        if problems:
            raise InputError(" ".join(problems))
        return settings

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Check settings that were given as Python values."""
        controls = cls.controls()
        texts = {}
        for name, value in values.items():
            try:
                texts[name] = controls[name].write(value)
            except (ValueError, KeyError, TypeError):
                texts[name] = repr(value)
        return cls.from_texts(texts)


def _read_added(text: str) -> AddedPoints:
    triples = [point.split("_") for point in text.split(",") if point]
    points = tuple((float(x), float(y), ["0", "1"].index(label)) for x, y, label in triples)
    is_near = all(abs(x) <= _ADDED_REACH and abs(y) <= _ADDED_REACH for x, y, _ in points)
    if not is_near or len(points) > _MAX_ADDED:
        raise ValueError(text)
    return points


def _write_added(points: AddedPoints) -> str:
    return ",".join(f"{x:g}_{y:g}_{label}" for x, y, label in points)


_ADDED = Control(
    f"at most {_MAX_ADDED} points within ±{_ADDED_REACH}, written like 0.5_-0.2_1,0_0.3_0",
    _read_added,
    _write_added,
    form={"label": "Added points", "max": _MAX_ADDED},
)


@dataclass(frozen=True, kw_only=True)
class PlaneSettings(Settings):
    """Two classes of points on a plane."""

    dataset: str = _choice("Data set", {**DATASETS, FILE_DATASET: "Your file"}, "xor")
    noise: float = _slider(
        "Label noise", [i / 40 for i in range(9)], 0.05, "The probability that a label is flipped."
    )
    rotation: int = _slider(
        "Data rotation", range(0, 181, 15), 0, "Turns the points about the centre.", unit="°"
    )
    seed: int = _whole_number("Seed", 1, 10_000, 42, "Fixes every random draw.")
    depth: int = _slider("Tree depth", range(1, 7), 2, "The most splits from the root to a leaf.")
    learning_rate: float = _slider(
        "Learning rate", _LEARNING_RATES, 0.2, "The share of each tree's step that is taken."
    )
    trees: int = _slider("Trees", range(10, _MAX_TREES + 1, 10), 40, "How many trees to grow.")
    subsample: float = _slider(
        "Subsample",
        [i / 10 for i in range(2, 11)],
        1.0,
        "The share of points that each tree sees.",
    )
    newton: bool = _switch("Newton updates", True, "Off sets every Hessian to 1.")
    rotate_trees: bool = _switch(
        "Rotate each tree", False, "Each tree sees the plane at a different random angle."
    )
    leaves: str = _choice("Leaves", _LEAVES, "constant", "A linear leaf holds a tilted plane.")
    sized: bool = _switch(
        "Size points by |y − p|", True, "Large points pull hardest.", refits=False
    )
    stage: int = _whole_number("Stage", 0, _MAX_TREES, 10)
    # In the coordinates of the unrotated data, so that these points turn with the others.
    added: AddedPoints = field(default=(), metadata={"control": _ADDED})

    def reconciled(self) -> tuple[Self, list[str]]:
        settings, problems = super().reconciled()
        if self.stage > self.trees:
            problems.append(f"stage must be at most trees ({self.trees}); got {self.stage}.")
        return replace(settings, stage=min(self.stage, self.trees)), problems


def _tenths(low: int, high: int) -> list[float]:
    return [i / 10 for i in range(10 * low, 10 * high + 1)]


@dataclass(frozen=True, kw_only=True)
class LineSettings(Settings):
    """Regression on one input."""

    depth: int = _slider("Tree depth", range(1, 5), 2, "The most splits from the root to a leaf.")
    learning_rate: float = _slider(
        "Learning rate", _LEARNING_RATES, 0.5, "The share of each tree's step that is taken."
    )
    outlier_x: float = _slider("Outlier x", _tenths(*LINE_X), 7.4, "Or drag the ringed point.")
    outlier_y: float = _slider("Outlier y", _tenths(*LINE_Y), 5.5, "Or drag the ringed point.")
    guard: bool = _switch(
        "Guard the slopes", True, "Shrinks each slope, and stops it where its leaf's data end."
    )
    # By this stage, switching the guard off sends the prediction off the chart.
    stage: int = _whole_number("Stage", 0, LINE_TREES, 10)
