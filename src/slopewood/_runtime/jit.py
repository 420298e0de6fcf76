"""The decorators that compile Python, and the disk cache behind them."""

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

# An unsigned index spares Numba's test for a negative one.
unsigned = cast("Callable[[Any], int]", numba.uint64)
# Numba compiles a function anew for each integer type, and for each literal.
signed = cast("Callable[[Any], int]", numba.int64)

CHECKS_BOUNDS = bool(vars(numba.config)["BOUNDSCHECK"])

# Callers allocate, so kernels need no reference counts, which threads would fight over.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_IDLE_PASSES = {"inline_closure_likes", "nopython_rewrites", "with_lifting"}

if sys.platform != "win32":
    # A child would wait for ever for a lock that another thread held at the fork, so the fork
    # waits until that thread has compiled or loaded its kernel.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _KernelLibrary(JITCodeLibrary):
    """Numba would also optimise each function alone, which serves only reference counts."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout


class _LinkOnlyLibrary(_KernelLibrary):
    """Code that only kernels call. Numba would optimise it anew at every level of nesting."""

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
        """Kernels have no closures, array expressions or `with`, so nothing need look for any."""
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [own for own in pipeline.passes if own[0].name() not in _IDLE_PASSES]
        return [pipeline]


class _KernelCompiler(_LinkOnlyCompiler):
    library = _KernelLibrary

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library.enable_object_caching()

    def compile_extra(self, function: Any) -> Any:
        # Collections, set off by the compiler's many small objects, took a sixth of its time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class _KernelCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all its implementations, which only compiling needs."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


_INNER = {**OPTIONS, "pipeline_class": _LinkOnlyCompiler, "no_cpython_wrapper": True}


def inline_jit(function: Function) -> Function:
    """Mark mathematics that Python and every back end's kernels may call."""
    return register_jitable(forceinline=True, **_INNER)(function)


def internal_jit(function: Function) -> Function:
    """Mark a loop that only compiled code calls; it is cached as part of its caller."""
    return cast("Function", numba.njit(**_INNER)(function))


def stamp(function: Callable[..., Any]) -> tuple[str, str]:
    """End a function's name in a digest of its sources; return the rest, and the digest."""
    # Numba checks only a function's own file, and would keep a callee's old code.
    stem, digest = f"{function.__qualname__}.{_STAMP}", _digest(_homes(function))
    function.__qualname__ = stem + digest + "_checked" * CHECKS_BOUNDS
    return stem, digest


def kernel(function: Function, is_brief: bool = False) -> Function:
    """Mark a compiled entry point: cached on disk, and run without the GIL."""
    stem, digest = stamp(function)
    compiled: Any = numba.njit(nogil=not is_brief, pipeline_class=_KernelCompiler, **OPTIONS)(
        function
    )
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled._cache = _KernelCache(function)
        _prune(
            compiled.stats.cache_path, f"{Path(function.__code__.co_filename).stem}.{stem}", digest
        )
    return cast("Function", compiled)


def gil_kernel(function: Function) -> Function:
    """Mark one that keeps the GIL, as getting it back from another thread would take longer."""
    return kernel(function, is_brief=True)


def by_first_argument(versions: dict[type, Any]) -> Callable[..., Any]:
    """A function for kernels that is one of `versions`, by the named tuple passed first."""

    def chosen(*args: Any) -> Any:
        return versions[type(args[0])](*args)

    @overload(chosen, jit_options=cast("Any", _INNER | {"forceinline": True}), strict=False)
    def choose(*args: Any) -> Callable[..., Any]:
        return versions[args[0].instance_class]

    return chosen


def specialise(template: Function, name: str, origin: Any, **bindings: object) -> Function:
    """Copy a function with some of its globals replaced; unlike a closure, the copy caches.

    `origin` is the function that the bindings are made from.
    """
    copy = FunctionType(template.__code__, template.__globals__ | bindings, name)
    copy.__qualname__ = name
    vars(copy)["homes"] = _homes(template) | _homes(origin)
    return cast("Function", copy)


_STAMP = "source_"
_IMPORT = re.compile(rb"^from slopewood([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def _homes(function: Any) -> frozenset[str]:
    return vars(function).get("homes", frozenset([function.__module__]))


@functools.cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """One of the package's modules, and the modules that it may import from."""
    path = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py")
    text, imported = path.read_bytes() if path.exists() else b"", []
    for home, names in _IMPORT.findall(text):
        parent = f"slopewood{home.decode()}"
        is_package = not _source(parent)[0]
        imported += (
            [f"{parent}.{n}" for n in re.findall(r"\w+", names.decode())]
            if is_package
            else [parent]
        )
    return hashlib.sha256(text).digest() if text else b"", imported


@functools.cache
def _digest(modules: frozenset[str]) -> str:
    """A fingerprint of some modules, and of all that their compiled code could draw on."""
    found = {imported for module in modules for imported in _source(module)[1]} | modules
    if found != modules:
        return _digest(frozenset(found))
    return hashlib.sha256(b"".join(_source(name)[0] for name in sorted(found))).hexdigest()[:12]


@functools.cache
def _cached_files(folder: str) -> list[str]:
    return [path.name for path in Path(folder).glob(f"*.{_STAMP}*.nb[ci]")]


def _prune(folder: str, stem: str, digest: str) -> None:
    for name in _cached_files(folder):
        if name.startswith(stem) and digest not in name:
            with contextlib.suppress(OSError):
                Path(folder, name).unlink()
