"""The kinds of fit that the recipe tries. docs/defaults.md has the evidence for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slopewood.params.declare import is_set
from slopewood.params.shared import Params

_MOST_SYMMETRIC_DEPTH = 10


@dataclass(frozen=True)
class Member:
    """Settings, and whether the fit sees the columns derived from pairs."""

    settings: dict[str, Any]
    uses_pairs: bool
    pace: float = 1.0  # multiplies the learning rate


def _member(growth: str, size: int, flags: str, pace: float = 1.0, **others: Any) -> Member:
    settings = {
        "growth": growth,
        "max_leaves" if growth == "leafwise" else "max_depth": size,
        "linear_leaves": "linear" in flags,
        "extra_trees": "random" in flags,
        "reg_lambda": 3.0,
    }
    return Member(settings | others, "pairs" in flags, pace)


SCOUT = _member("depthwise", 5, "", colsample_bynode=0.7)
ONE_OUTPUT = [
    _member("symmetric", 6, "linear random pairs"),
    _member("symmetric", 6, "linear"),
    _member("leafwise", 24, "linear random pairs", min_child_weight=2.0),
    _member("leafwise", 24, "linear random", min_child_weight=2.0),
    _member("symmetric", 6, ""),
    _member("leafwise", 48, "random pairs", 0.7),
    _member("symmetric", 7, "random pairs"),
    _member("depthwise", 4, "", reg_lambda=10.0, colsample_bynode=0.4, subsample=0.8),
]
MANY_OUTPUTS = ONE_OUTPUT
LARGE = ONE_OUTPUT


def _adapted(member: Member, params: Params) -> Member:
    """Without the settings that would undercut the user's."""
    settings = dict(member.settings)
    if is_set(params, "growth") and params.growth != settings["growth"]:
        settings.pop("max_leaves", None)
        settings.pop("max_depth", None)
    if is_set(params, "max_depth"):
        depth = params.max_depth
        if not (isinstance(depth, int) and depth <= _MOST_SYMMETRIC_DEPTH):
            settings["growth"] = settings["growth"].replace("symmetric", "leafwise")
    elif is_set(params, "max_leaves") and not is_set(params, "growth"):
        settings["growth"] = "leafwise"
        settings.pop("max_depth", None)
    if getattr(params, "class_subsample", None) is not None:
        settings.pop("subsample", None)
    if is_set(params, "colsample") or is_set(params, "colsample_bylevel"):
        settings.pop("colsample_bynode", None)
    settings = {name: value for name, value in settings.items() if not is_set(params, name)}
    return Member(settings, member.uses_pairs, member.pace)


def suited(members: list[Member], params: Params, has_pairs: bool) -> Iterator[Member]:
    """The members that still differ once the user's settings are in force."""
    seen = []
    for member in members:
        own = _adapted(member, params)
        key = own.settings, own.uses_pairs and has_pairs
        if key not in seen:
            seen.append(key)
            yield Member(*key, own.pace)
