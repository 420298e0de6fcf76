"""The decorators that compile Python with Numba, and the disk cache behind them.

The subclasses of Numba's internal classes only shorten the time to compile or load a kernel.
"""

import contextlib
import functools
import gc
import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import Linkage, parse_assembly
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime.nrt import rtsys
from numba.extending import overload, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba checks a signed index for being negative, so hot loops use unsigned ones.
unsigned = cast("Callable[[Any], int]", numba.uint64)
# Numba compiles a function again for each integer type and each literal, so arguments are int64.
signed = cast("Callable[[Any], int]", numba.int64)

CHECKS_BOUNDS = bool(vars(numba.config)["BOUNDSCHECK"])

# Callers allocate, so kernels need no reference counts, which threads would contend for.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Kernels have no closures, array expressions or `with` blocks for these passes to find.
_SKIPPED_PASSES = {"inline_closure_likes", "nopython_rewrites", "with_lifting"}
_DIGEST_PREFIX = "source_"
_IMPORT = re.compile(rb"^from slopewood([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

if sys.platform != "win32":
    # A child would wait for ever for a lock that another thread held at the fork, so the fork
    # waits until that thread has compiled or loaded its kernel.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _KernelLibrary(JITCodeLibrary):
    """Skips Numba's optimisation of each function alone, which only helps reference counting."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout


class _LinkOnlyLibrary(_KernelLibrary):
    """Leaves optimisation to the calling kernel. Numba would repeat it at each level of calls."""

    def _optimize_final_module(self) -> None:
        self._shared_module = module = self._final_module
        for function in module.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = Linkage.linkonce_odr
        # Numba writes to a function's environment variable, so the engine still needs that.
        variables = (str(v) for v in module.global_variables if v.linkage == Linkage.common)
        self._final_module = parse_assembly("\n".join(variables))


class _LinkOnlyCompiler(Compiler):
    library: type[JITCodeLibrary] = _LinkOnlyLibrary

    def __init__(self, typing: Any, target: Any, _: Any, *args: Any) -> None:
        super().__init__(typing, target, self.library(target.codegen(), "slopewood"), *args)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (stage, text) for stage, text in pipeline.passes if stage.name() not in _SKIPPED_PASSES
        ]
        return [pipeline]


class _KernelCompiler(_LinkOnlyCompiler):
    library = _KernelLibrary

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library.enable_object_caching()

    def compile_extra(self, function: Any) -> Any:
        # The compiler makes many small objects, and garbage collection took a sixth of its time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class _KernelCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without importing all of Numba's implementations, which only compiling needs."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


_INTERNAL_OPTIONS = {**_OPTIONS, "pipeline_class": _LinkOnlyCompiler, "no_cpython_wrapper": True}
INLINE_OPTIONS: Any = {**_INTERNAL_OPTIONS, "forceinline": True}


def inline_jit(function: Function) -> Function:
    """Mark a function that Python, CPU kernels and GPU kernels can all call. It is inlined."""
    return register_jitable(**INLINE_OPTIONS)(function)


def internal_jit(function: Function) -> Function:
    """Mark a function that only CPU kernels call. It is cached as part of its caller."""
    return cast("Function", numba.njit(**_INTERNAL_OPTIONS)(function))


def stamp(function: Callable[..., Any]) -> tuple[str, str]:
    """Append a digest of a function's sources to its name, and return the stem and the digest.

    Numba's cache checks only the file that defines a function, so it would miss a change to a
    callee in another file.
    """
    stem, digest = f"{function.__qualname__}.{_DIGEST_PREFIX}", _digest(_source_modules(function))
    function.__qualname__ = stem + digest + "_checked" * CHECKS_BOUNDS
    return stem, digest


def kernel(function: Function, nogil: bool = True) -> Function:
    """Mark a compiled entry point: cached on disk, and run without the GIL."""
    stem, digest = stamp(function)
    compiled: Any = numba.njit(nogil=nogil, pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled._cache = _KernelCache(function)
        _prune(
            compiled.stats.cache_path, f"{Path(function.__code__.co_filename).stem}.{stem}", digest
        )
    return cast("Function", compiled)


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


@functools.cache
def _cached_files(folder: str) -> list[str]:
    return [path.name for path in Path(folder).glob(f"*.{_DIGEST_PREFIX}*.nb[ci]")]


def _prune(folder: str, stem: str, digest: str) -> None:
    """Delete the cached code of a kernel's earlier versions."""
    for name in _cached_files(folder):
        if name.startswith(stem) and digest not in name:
            with contextlib.suppress(OSError):
                Path(folder, name).unlink()
