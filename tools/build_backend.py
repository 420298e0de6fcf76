"""The build back end: hatchling's, with compiled kernels added to a wheel.

The setting `kernels` chooses them, as in `pip install -C kernels=all .`:

    none      no kernels
    common    the default: the usual ones for this processor's tier, or none if that fails
    all       all of them for this processor's tier
    release   all of them for every tier, with Numba pinned to the release that compiled them
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from hatchling.build import build_editable, build_sdist, get_requires_for_build_editable
from hatchling.builders.wheel import WheelBuilder

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
]

Settings = dict[str, Any] | None
SCOPES = "none", "common", "all", "release"


def _scope(settings: Settings) -> str:
    scope = (settings or {}).get("kernels", "common")
    if scope not in SCOPES:
        raise SystemExit(f"kernels must be one of {', '.join(SCOPES)}; got {scope!r}.")
    return scope


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """Compiling runs the package, so it needs the package's dependencies."""
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    return [] if _scope(config_settings) == "none" else project["dependencies"]


def _precompile(scope: str, folder: str) -> dict[str, Any]:
    """Compile kernels into a folder, and return the build data of a wheel that holds them."""
    # pip makes the build's dependencies visible through PYTHONPATH, so it is extended.
    path = os.pathsep.join(filter(None, [os.path.abspath("src"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "slopewood.warmup", scope, folder]
    if subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode:
        if scope != "common":
            raise SystemExit("The kernels could not be compiled.")
        print("The kernels were not precompiled. They will compile on first use.", file=sys.stderr)
        return {}
    # The code calls only Python, Numba and the C library, so it runs wherever this Numba does.
    tags = distribution("numba").read_text("WHEEL").split("Tag: ")
    pinned = ["numba", "llvmlite"] if scope == "release" else []
    return {
        "force_include": {folder: "slopewood/_compiled"},
        "pure_python": False,
        "tag": tags[-1].split()[0],
        "dependencies": [f"{name}=={version(name)}" for name in pinned],
    }


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    scope = _scope(config_settings)
    with tempfile.TemporaryDirectory() as folder:
        build_data = {} if scope == "none" else _precompile(scope, folder)

        class Builder(WheelBuilder):
            def get_default_build_data(self) -> dict[str, Any]:
                return super().get_default_build_data() | build_data

        (wheel,) = Builder(os.getcwd()).build(directory=wheel_directory, versions=["standard"])
    return os.path.basename(wheel)
