"""The kinds of fit that the recipe tries. docs/defaults.md has the evidence for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from slopewood.losses.base import Loss
from slopewood.model.model import Link
from slopewood.params.declare import is_set
from slopewood.params.shared import Params

_MOST_SYMMETRIC_DEPTH = 10
_LARGE = 100_000
# Without a limit on steps, 26 classes fit well, and 500 diverge in the first round.
_MANY_CLASSES, _MAX_CLASS_STEP = 32, 4.0
_FEW_CLASS_ROWS = 64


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


SCOUT = _member("depthwise", 5, "", colsample_bynode=0.7, min_child_weight=3.0)
_RANDOM = _member("symmetric", 6, "linear random pairs")
_STEADY = _member("symmetric", 6, "linear")
_CAUTIOUS = _member("depthwise", 4, "", reg_lambda=10.0, colsample_bynode=0.4, subsample=0.7)
# Of 21 kinds that were tried, those that added most to a blend, for their time, come first.
_USUAL = [
    _RANDOM,
    _STEADY,
    _member("leafwise", 24, "linear random pairs", min_child_weight=2.0),
    _member("symmetric", 7, "random"),
    _member("symmetric", 6, "linear pairs"),
    _member("leafwise", 31, "", 0.8, colsample_bynode=0.25, min_child_weight=0.3, reg_lambda=1.0),
    _member("symmetric", 3, "linear pairs", 1.5),
    _CAUTIOUS,
    _member("symmetric", 8, "linear random"),
    _member("symmetric", 6, "", colsample_bynode=0.7),
    _member("leafwise", 48, "random pairs", 0.7),
    _member("leafwise", 63, "pairs", 0.7, colsample_bynode=0.4, subsample=0.8),
]
_MANY_ROWS = _member("leafwise", 63, "linear pairs", min_child_weight=20.0)


def _for_loss(member: Member, n_outputs: int, curvature: float) -> Member:
    """Penalties follow a row's Hessian. The more classes share a tree, the less each has."""
    settings, least, penalty = dict(member.settings), curvature, curvature
    if n_outputs > 1:
        settings["vector_leaves"] = n_outputs > 8 or settings["growth"] == "symmetric"
    if settings.get("vector_leaves"):
        least, penalty = least * min(4 / n_outputs, 1), penalty * min(8 / n_outputs, 1)
    if least < 1:
        settings["min_child_weight"] = round(settings.get("min_child_weight", 1.0) * least, 3)
    return replace(
        member, settings=settings | {"reg_lambda": round(settings["reg_lambda"] * penalty, 3)}
    )


def _for_many_classes(member: Member, rows_per_class: float, curvature: float) -> Member:
    """A rare class has a tiny Hessian, so its Newton steps overshoot unless they are limited.

    With few rows for each class, a large shared tree would hold far more numbers than the table.
    Each class then gets a small tree of its own.
    """
    settings = member.settings | {"max_delta_step": _MAX_CLASS_STEP}
    if rows_per_class < _FEW_CLASS_ROWS:
        depth = max(int(math.log2(rows_per_class)) - 1, 2)
        size = {"max_leaves": 2**depth} if "max_leaves" in settings else {"max_depth": depth}
        settings |= size | {"vector_leaves": False, "reg_lambda": curvature}
    return replace(member, settings=settings)


def for_table(loss: Loss, n_rows: int, is_alone: bool) -> list[Member]:
    """The members, in the order in which to try them."""
    curvature = 0.25 if loss.link in (Link.LOGIT, Link.SOFTMAX) and not is_alone else 1.0
    listed = [_MANY_ROWS] * (n_rows >= _LARGE) + [_STEADY] * is_alone + _USUAL
    listed = [_for_loss(own, loss.n_outputs, curvature) for own in listed]
    if loss.link is Link.SOFTMAX and loss.n_outputs > _MANY_CLASSES:
        return [_for_many_classes(own, n_rows / loss.n_outputs, curvature) for own in listed]
    return listed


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
    elif params.max_leaves not in ("auto", None):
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
