"""The decorators that compile Python with Numba."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload, register_jitable

from slopewood._runtime.kernel_cache import KernelFiles
from slopewood._runtime.numba_hooks import CHECKS_BOUNDS, INTERNAL_OPTIONS, cached_dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba checks a signed index for being negative, so hot loops use unsigned ones.
unsigned = cast("Callable[[Any], int]", numba.uint64)
# Numba compiles a function again for each integer type and each literal, so arguments are int64.
signed = cast("Callable[[Any], int]", numba.int64)

INLINE_OPTIONS: Any = {**INTERNAL_OPTIONS, "forceinline": True}
_IMPORT = re.compile(rb"^from slopewood([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def inline_jit(function: Function) -> Function:
    """Mark a function that Python, CPU kernels and GPU kernels can all call. It is inlined."""
    return register_jitable(**INLINE_OPTIONS)(function)


def internal_jit(function: Function) -> Function:
    """Mark a function that only CPU kernels call. It is cached as part of its caller."""
    return cast("Function", numba.njit(**INTERNAL_OPTIONS)(function))


def stamp(function: Callable[..., Any]) -> None:
    """Append a digest of a function's sources to its name, for a function that Numba caches.

    Numba's cache checks only the file that defines a function, so it would miss a change to a
    callee in another file.
    """
    digest = _digest(_source_modules(function))
    function.__qualname__ += f".source_{digest}" + "_checked" * CHECKS_BOUNDS


def kernel(function: Function, nogil: bool = True) -> Function:
    """Mark a compiled entry point: precompiled or cached on disk, and run without the GIL."""
    name = f"{function.__module__}.{function.__qualname__}"
    files = KernelFiles(name, _digest(_source_modules(function)))
    return cast("Function", cached_dispatcher(function, files, nogil))


def gil_kernel(function: Function) -> Function:
    """Mark a kernel that keeps the GIL, because it takes less time than regaining the GIL would."""
    return kernel(function, nogil=False)


def by_first_argument(versions: dict[type, Any]) -> Callable[..., Any]:
    """A function for kernels that calls one of `versions`, by the type of its first argument."""

    def chosen(*args: Any) -> Any:
        return versions[type(args[0])](*args)

    @overload(chosen, jit_options=INLINE_OPTIONS, strict=False)
    def choose(*args: Any) -> Callable[..., Any]:
        return versions[args[0].instance_class]

    return chosen


def specialise(template: Function, name: str, origin: Any, **bindings: object) -> Function:
    """Copy a function with some of its globals replaced. Unlike a closure, the copy can be cached.

    `origin` is the function that the bindings come from. Its sources become part of the digest.
    """
    copy = FunctionType(template.__code__, template.__globals__ | bindings, name)
    copy.__qualname__ = name
    vars(copy)["source_modules"] = _source_modules(template) | _source_modules(origin)
    return cast("Function", copy)


def _source_modules(function: Any) -> frozenset[str]:
    return vars(function).get("source_modules", frozenset([function.__module__]))


@functools.cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """The hash of one of the package's modules, and the names of the modules that it imports."""
    path = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py")
    text, imported = path.read_bytes() if path.exists() else b"", []
    for suffix, names in _IMPORT.findall(text):
        parent = f"slopewood{suffix.decode()}"
        is_package = not _source(parent)[0]
        imported += (
            [f"{parent}.{n}" for n in re.findall(r"\w+", names.decode())]
            if is_package
            else [parent]
        )
    return hashlib.sha256(text).digest() if text else b"", imported


@functools.cache
def _digest(modules: frozenset[str]) -> str:
    """A digest of some modules and of all that they import, directly or not."""
    found = {imported for module in modules for imported in _source(module)[1]} | modules
    if found != modules:
        return _digest(frozenset(found))
    return hashlib.sha256(b"".join(_source(name)[0] for name in sorted(found))).hexdigest()[:12]
