"""Wheels with compiled kernels, built from an sdist whose jobs compile only one small kernel."""

import shutil
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from samples import run_python

from slopewood._runtime.kernel_cache import TIERS

ROOT = Path(__file__).parents[1]
SUPPORTED = [tier for tier in TIERS if tier.is_supported]
JOB = """
def bisect():
    from slopewood.data.bin_edges import _bisect
    found = np.zeros(3, np.int64)
    _bisect(np.array([0.0, 1.0, 2.0]), np.array([2.5, 0.5, 1.5]), found)
    return found.tolist()

COMMON_JOBS = ALL_JOBS = [bisect]
"""
USE = """
    import io, sys, numba
    {change}
    sys.stderr = io.StringIO()
    sys.stderr.isatty = lambda: {is_terminal}
    from slopewood._runtime.simd import HAS_WIDE_VECTORS
    from slopewood.data.bin_edges import _bisect
    from slopewood.warmup import bisect
    print((bisect(), len(_bisect.stats.cache_misses), HAS_WIDE_VECTORS, sys.stderr.getvalue()))
"""

pytestmark = pytest.mark.skipif(not SUPPORTED, reason="this processor belongs to no tier")
needs_both_tiers = pytest.mark.skipif(len(SUPPORTED) < 2, reason="this processor lacks AVX-512")


def call_backend(project, call, **environment):
    script = f"import sys; sys.path.append('tools'); from build_backend import *; print({call})"
    return run_python(script, project, **environment).splitlines()[-1]


def install(project, folder, scope=None, **environment):
    """Build a wheel and unpack it into a folder. Returns the wheel's name."""
    settings = scope and {"kernels": scope}
    name = call_backend(project, f"build_wheel({str(folder)!r}, {settings})", **environment)
    with zipfile.ZipFile(folder / name) as wheel:
        wheel.extractall(folder)
    return name


def use(site, change="", is_terminal=True, **environment):
    """The kernel's result, the number of compilations, whether vectors are wide, and the notice."""
    script = USE.format(change=change, is_terminal=is_terminal)
    unwritable = site / "slopewood" / "__init__.py" / "cache"
    return eval(run_python(script, site, NUMBA_CACHE_DIR=unwritable, **environment))


def compiled_folders(site):
    return {path.name for path in site.glob("slopewood/_compiled/*")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(folder / call_backend(ROOT, f"build_sdist({str(folder)!r})")) as sdist:
        sdist.extractall(folder, filter="data")
    (warmup,) = folder.glob("*/src/slopewood/warmup.py")
    text = warmup.read_text("utf-8")
    warmup.write_text(text.replace("\nif __name__", f"{JOB}\nif __name__"), "utf-8")
    return warmup.parents[2]


@pytest.fixture(scope="module")
def site(project, tmp_path_factory):
    """The wheel of a default build, installed."""
    folder = tmp_path_factory.mktemp("site")
    assert not install(project, folder).endswith("any.whl")
    return folder


@pytest.fixture(scope="module")
def expected(site):
    """The result of code that is compiled on first use."""
    result, n_compiled, *_ = use(site, NUMBA_OPT=1)
    assert n_compiled == 1
    assert len(set(result)) == 3
    return result


def test_a_default_build_runs_without_compiling_or_a_writable_cache(site, expected):
    assert compiled_folders(site) == {SUPPORTED[0].folder_name}
    assert use(site) == (expected, 0, SUPPORTED[0].has_wide_vectors, "")


@pytest.mark.parametrize(
    "change",
    [
        "numba.__version__ += '1'",
        "import importlib.machinery as m; m.EXTENSION_SUFFIXES.insert(0, '.other.so')",
    ],
)
def test_another_numba_or_python_compiles_and_says_why(site, expected, change):
    result, n_compiled, _, notice = use(site, change)
    assert (result, n_compiled, notice.count("\n")) == (expected, 1, 1)
    assert f"({SUPPORTED[0].folder_name}) do not suit" in notice


def test_a_damaged_kernel_is_compiled_again_and_a_log_gets_no_notice(site, expected, tmp_path):
    copy = shutil.copytree(site, tmp_path / "copy")
    (path,) = copy.glob("slopewood/_compiled/*/*")
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    result, n_compiled, _, notice = use(copy, is_terminal=False)
    assert (result, n_compiled, notice) == (expected, 1, "")


@needs_both_tiers
def test_a_release_pins_numba_and_loads_the_best_tier_that_is_supported(
    project, expected, tmp_path
):
    install(project, tmp_path, "release")
    (metadata,) = tmp_path.glob("*.dist-info/METADATA")
    assert f"Requires-Dist: numba=={version('numba')}\n" in metadata.read_text("utf-8")
    assert compiled_folders(tmp_path) == {tier.folder_name for tier in TIERS}

    assert use(tmp_path)[:3] == (expected, 0, True)
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": TIERS[1].features}
    assert use(tmp_path, **haswell)[:3] == (expected, 0, False)
    assert use(tmp_path, NUMBA_CPU_NAME="generic")[:3] == (expected, 1, False)
    shutil.rmtree(tmp_path / "slopewood" / "_compiled" / TIERS[0].folder_name)
    assert use(tmp_path)[:3] == (expected, 0, False)


def test_a_failure_to_compile_stops_only_a_build_that_asked_for_kernels(project, tmp_path):
    assert install(project, tmp_path, NUMBA_DISABLE_JIT=1).endswith("py3-none-any.whl")
    assert not compiled_folders(tmp_path)
    with pytest.raises(AssertionError, match="could not be compiled"):
        install(project, tmp_path, "release", NUMBA_DISABLE_JIT=1)
    with pytest.raises(AssertionError, match=r"kernels must be one of .*; got 'some'"):
        install(project, tmp_path, "some")


def test_warmup_caches_what_was_not_precompiled_and_needs_no_cli_extra(site, tmp_path):
    script = """
        import sys
        sys.modules["rich"] = None
        from slopewood import cli, warmup
        from slopewood.data.bin_edges import _bisect
        status = cli.main(["warmup"])
        warmup.bisect()
        print(status, len(_bisect.stats.cache_misses))
    """
    (tmp_path / "file").touch()
    for cache, expected in ("cache", "0 0"), ("file/unwritable", "2 1"):
        printed = run_python(script, site, NUMBA_CACHE_DIR=tmp_path / cache, NUMBA_OPT=1)
        assert printed.splitlines()[-1] == expected


def test_a_build_without_kernels_does_not_need_numba(project, tmp_path):
    assert "numba" in call_backend(project, "get_requires_for_build_wheel()")
    assert "numba" not in call_backend(project, "get_requires_for_build_editable()")
    assert call_backend(project, "get_requires_for_build_wheel({'kernels': 'none'})") == "[]"
    assert install(project, tmp_path, "none").endswith("py3-none-any.whl")
