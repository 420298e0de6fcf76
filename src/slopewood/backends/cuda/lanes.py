"""Running code that is written for the CPU's vectors, with a GPU thread for each lane."""

from types import FunctionType, ModuleType
from typing import Any

from slopewood.arrays import Floats
from slopewood.backends.cuda.device import helper
from slopewood.jit import rule


@rule
def _load(array: Floats, index: int, width: int) -> float:
    return array[index]


@rule
def _store(array: Floats, index: int, value: float) -> None:
    array[index] = value


@rule
def _splat(value: float, width: int) -> float:
    return value


@rule
def _where(mask: bool, chosen: float, other: float) -> float:
    return chosen if mask else other


@rule
def _only_lane(value: float) -> float:
    return value


# As in Python and on vectors, a NaN on the left stays. CUDA's own would drop it.
@rule
def _min(left: float, right: float) -> float:
    return right if right < left else left


@rule
def _max(left: float, right: float) -> float:
    return right if right > left else left


_ONE_LANE = {
    "LANES": 1,
    "load": _load,
    "store": _store,
    "splat": _splat,
    "where": _where,
    "count": _only_lane,
    "total": _only_lane,
    "min": _min,
    "max": _max,
}


def with_one_lane(module: ModuleType) -> dict[str, Any]:
    """A module's names, with its functions copied for vectors that are plain floats."""
    names = vars(module) | _ONE_LANE
    for name, value in vars(module).items():
        function = getattr(value, "py_func", value)
        if isinstance(function, FunctionType) and function.__globals__ is vars(module):
            names[name] = helper(FunctionType(function.__code__, names, name))
    return names
