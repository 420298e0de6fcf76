"""Everything that relies on Numba's private classes. Check this file for each new Numba release.

The subclasses of the compiler only shorten the time to compile. `_Cache` lets the package keep
compiled code in files of its own, because Numba's cache is unchecked and tied to one processor.
"""

import gc
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, Protocol

import llvmlite
import numba
from llvmlite.binding import Linkage, parse_assembly
from numba._dispatcher import compute_fingerprint
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps
from numba.misc.appdirs import AppDirs

_CONFIG = vars(numba.config)
if _CONFIG["DISABLE_JIT"]:
    raise ImportError(
        "slopewood cannot run while NUMBA_DISABLE_JIT is set, because its kernels use vector "
        "instructions that Python lacks. Unset that variable."
    )

CHECKS_BOUNDS = bool(_CONFIG["BOUNDSCHECK"])
CACHE_DIR: str = _CONFIG["CACHE_DIR"]
USER_CACHE_DIR: str = AppDirs("numba", appauthor=False).user_cache_dir
# These follow NUMBA_CPU_NAME and NUMBA_CPU_FEATURES.
TRIPLE, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
# What else decides the machine code, apart from the source and Numba's version.
CODE_SETTINGS = llvmlite.__version__, CHECKS_BOUNDS, int(_CONFIG["OPT"]), _CONFIG["USING_SVML"]

# Callers allocate, so kernels need no reference counts, which threads would contend for.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Kernels have no closures, array expressions or `with` blocks for these passes to find.
_SKIPPED_PASSES = {"inline_closure_likes", "nopython_rewrites", "with_lifting"}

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


INTERNAL_OPTIONS = {**_OPTIONS, "pipeline_class": _LinkOnlyCompiler, "no_cpython_wrapper": True}


class CodeStore(Protocol):
    """Keeps one kernel's compiled code, as bytes for each signature."""

    def read(self, signature: str) -> bytes | None: ...

    def write(self, signature: str, code: bytes) -> None: ...


class _Cache(NullCache):
    def __init__(self, store: CodeStore) -> None:
        self._store = store

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without importing all of Numba's implementations, which only compiling needs."""
        if (code := self._store.read(", ".join(map(str, signature)))) is None:
            return None
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "the code holds addresses in this process"
        # The annotated source is only for `inspect_types`, and takes much space.
        parts = result._replace(type_annotation="")._reduce()
        self._store.write(", ".join(map(str, signature)), dumps(parts))


def cached_dispatcher(function: Callable[..., Any], store: CodeStore, nogil: bool) -> Any:
    """Like `numba.njit`, but it compiles only the signatures that `store` lacks."""
    dispatcher: Any = numba.njit(nogil=nogil, pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    dispatcher._cache = _Cache(store)
    return dispatcher


_entry_points: dict[tuple[Any, bytes], Callable[..., Any]] = {}


def with_fixed_types(kernel: Any) -> Callable[..., Any]:
    """A kernel for calls whose arguments all have the same types as in the first call.

    Numba takes about a microsecond to find the type of each named tuple, in every call.
    """
    code, entry_point, first = kernel.py_func.__code__, None, b""
    n_named = code.co_argcount if code.co_flags & inspect.CO_VARARGS else None

    def call(*args: Any) -> Any:
        nonlocal entry_point, first
        if n_named is not None:
            args = *args[:n_named], args[n_named:]
        if entry_point is None:
            if (kernel, first := compute_fingerprint(args)) not in _entry_points:
                _entry_points[kernel, first] = kernel._compile_for_args(*args)
            entry_point = _entry_points[kernel, first]
        assert not CHECKS_BOUNDS or compute_fingerprint(args) == first, "the types have changed"
        return entry_point(*args)

    return call


def emit_call(context: Any, builder: Any, compiled: Any, args: list[Any]) -> Any:
    """Emit a call to a compiled function, and return the flag that says whether it raised."""
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, args
    )
    return status.is_error
