"""Compiled kernels on disk: those that were installed with the package, and those cached since.

Each processor, Numba release and Python version has a folder, with a file for each signature of
each kernel. A file holds its key, a checksum and the code. One that fails either check is ignored.
Names are short hashes, because Windows limits a path to 260 characters.
"""

import contextlib
import functools
import hashlib
import sys
import uuid
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

import numba

from slopewood._runtime import numba_hooks

_PACKAGE = Path(__file__).parents[1]
_PRECOMPILED = _PACKAGE / "_compiled"  # only a wheel has this folder
_ARCHITECTURE = numba_hooks.TRIPLE.partition("-")[0]


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


class Target(NamedTuple):
    """A kind of processor to compile for, in LLVM's names."""

    cpu: str
    features: str
    has_wide_vectors: bool

    @property
    def folder_name(self) -> str:
        python = "".join(map(str, sys.version_info[:2]))
        details = self, _ARCHITECTURE, EXTENSION_SUFFIXES[0], numba_hooks.CODE_SETTINGS
        return f"{self.cpu}-numba{numba.__version__}-py{python}-{_short_hash(details)}"

    @property
    def is_supported(self) -> bool:
        return set(self.features.split(",")) - _HINTS <= {"", *numba_hooks.CPU_FEATURES.split(",")}


# These change no result, and run on any processor of the tier. One without PREFETCHW skips it.
_HINTS = {"+prfchw"}
_V3 = "+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+prfchw,+sahf,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_ARMV8 = [Target("generic", "", False)]
# The targets that kernels are precompiled for, best first.
TIERS = {
    "x86_64": [Target("x86-64-v4", _V4, True), Target("x86-64-v3", _V3, False)],
    "aarch64": _ARMV8,
    "arm64": _ARMV8,
}.get(_ARCHITECTURE, [])

_LOADED_TIER = next(
    (tier for tier in TIERS if tier.is_supported and (_PRECOMPILED / tier.folder_name).is_dir()),
    None,
)
# Kernels that are compiled now must agree with the precompiled ones on the width of vectors.
TARGET = Target(
    numba_hooks.CPU_NAME,
    numba_hooks.CPU_FEATURES,
    _LOADED_TIER.has_wide_vectors if _LOADED_TIER else "+avx512bw" in numba_hooks.CPU_FEATURES,
)


def _cache_folders() -> list[Path]:
    """The folders that hold newly compiled code. It is written to the first that accepts it."""
    if not (_PACKAGE / "__init__.py").exists():  # without the source, old code would look current
        return []
    install = f"slopewood-{_short_hash(str(_PACKAGE))}"
    if numba_hooks.CACHE_DIR:
        roots = [Path(numba_hooks.CACHE_DIR, install)]
    else:
        roots = [_PACKAGE / "__pycache__", Path(numba_hooks.USER_CACHE_DIR, install)]
    return [root / TARGET.folder_name for root in roots]


_CACHES = _cache_folders()
_SEARCHED = [_PRECOMPILED / _LOADED_TIER.folder_name, *_CACHES] if _LOADED_TIER else _CACHES
unsaved: list[str] = []  # the kernels that this process compiled, but no folder accepted


class KernelFiles:
    """The files of one kernel, whose sources have the given digest."""

    def __init__(self, name: str, digest: str) -> None:
        self._name, self._digest = name, digest

    def _locate(self, signature: str) -> tuple[str, bytes]:
        """A file's name and its key."""
        parts = self._name, self._digest, signature
        return "-".join(map(_short_hash, parts)), " ".join(parts).encode()

    def read(self, signature: str) -> bytes | None:
        name, key = self._locate(signature)
        for folder in _SEARCHED:
            with contextlib.suppress(OSError, ValueError):
                found_key, checksum, code = (folder / name).read_bytes().split(b"\n", 2)
                if (found_key, checksum) == (key, _checksum(code)):
                    return code
        if is_interactive():
            _announce_compiling()
        return None

    def write(self, signature: str, code: bytes) -> None:
        """Cache some code if any folder accepts it, and delete the kernel's earlier versions."""
        name, key = self._locate(signature)
        kernel, version, _ = name.split("-")
        for folder in _CACHES:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                for path in folder.glob(f"{kernel}-*"):
                    if not path.name.startswith(f"{kernel}-{version}"):
                        path.unlink(missing_ok=True)
                _replace_file(folder / name, b"\n".join([key, _checksum(code), code]))
                return
        unsaved.append(self._name)


def _checksum(code: bytes) -> bytes:
    return hashlib.sha256(code).hexdigest().encode()


def _replace_file(path: Path, content: bytes) -> None:
    """Write in one step, as other processes may be writing the same file."""
    partial = path.with_name(f".{uuid.uuid4().hex[:16]}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_interactive() -> bool:
    """Whether a person is watching, in a terminal or a notebook."""
    marimo = sys.modules.get("marimo")
    in_notebook = "ipykernel" in sys.modules or bool(marimo and marimo.running_in_notebook())
    return in_notebook or bool(sys.stderr and sys.stderr.isatty())


@functools.cache
def _announce_compiling() -> None:
    installed = sorted(path.name for path in _PRECOMPILED.glob("*"))
    reason = "`slopewood warmup` compiles them all ahead of time."
    if installed and not _LOADED_TIER:
        reason = (
            f"Its precompiled ones ({', '.join(installed)}) do not suit this processor, Numba or "
            f"Python ({TARGET.folder_name}). Reinstall it, or run `slopewood warmup`."
        )
    print(f"slopewood is compiling kernels, which takes some seconds. {reason}", file=sys.stderr)
