"""Declare a setting once; its control, its text in a link and its check follow from that.

The browser holds every setting as text, the same text that a link carries.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

LONGEST_QUOTE = 40


class InputError(ValueError):
    """Something that the student supplied cannot be used. The message goes on the page."""


def quote(text: str) -> str:
    """The student's own text, cut to a length that fits in a message."""
    return f"“{text[:LONGEST_QUOTE]}{'…' if len(text) > LONGEST_QUOTE else ''}”"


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


def slider(label: str, values: Iterable[float], default: float, hint: str, unit: str = "") -> Any:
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


def whole_number(label: str, low: int, high: int, default: int, hint: str = "") -> Any:
    """An integer from `low` to `high`."""

    def read(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return int(text)

    form = {"kind": "number", "label": label, "low": low, "high": high, "hint": hint}
    return Control(f"a whole number from {low} to {high:,}", read, form=form).setting(default)


def switch(label: str, default: bool, hint: str, refits: bool = True) -> Any:
    """On or off."""
    return Control(
        allowed="on or off",
        read=lambda text: {"on": True, "off": False}[text],
        write=lambda value: {True: "on", False: "off"}[value],
        form={"kind": "switch", "label": label, "hint": hint, "refits": refits},
    ).setting(default)


def choice(label: str, options: Mapping[str, str], default: str, hint: str = "") -> Any:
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
    ).setting(())

    @classmethod
    def controls(cls) -> dict[str, Control]:
        """Each setting's control, by name."""
        return {each.name: each.metadata["control"] for each in fields(cls)}

    def texts(self) -> dict[str, str]:
        """Each setting as a link spells it."""
        return {name: each.write(getattr(self, name)) for name, each in self.controls().items()}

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
