"""The disk cache of compiled code, tried on a copy of the package."""

import shutil
import sys
from pathlib import Path

import pytest
from samples import run_python

import slopewood
from slopewood._runtime import kernel_cache
from slopewood._runtime.kernel_cache import KernelFiles

SCRIPT = """
    import numpy as np
    from slopewood.tree import leaf_values as values, split_gain as split
    from slopewood.model.ensemble import NODE

    nodes = np.zeros(1, NODE)
    nodes["grad_sum"], nodes["hess_sum"] = -6, 2
    values.set_steps(nodes, split.SplitParams(1.0, 0.0, 0.0, 0.0, 0.0), False, 1.0)
    print(nodes["value"][0], sum(values.set_steps.stats.cache_hits.values()))
"""
COMPILED, LOADED = "2.0 0", "2.0 1"
CODE = bytes(range(256)) * 40


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    skipped = shutil.ignore_patterns("__pycache__", "_compiled")
    return shutil.copytree(Path(slopewood.__file__).parent, tmp_path / "slopewood", ignore=skipped)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Two empty cache folders, in place of this process's."""
    folders = [tmp_path / "first", tmp_path / "second"]
    monkeypatch.setattr(kernel_cache, "_CACHES", folders)
    monkeypatch.setattr(kernel_cache, "_SEARCHED", folders)
    return folders


def cached_files(package):
    return list(package.glob("__pycache__/*/*"))


def test_editing_a_callee_in_another_file_replaces_the_cached_caller(package):
    assert [run_python(SCRIPT, package.parent) for _ in range(2)] == [COMPILED, LOADED]
    (old,) = cached_files(package)
    callee = package / "tree" / "split_gain.py"
    callee.write_bytes(callee.read_bytes().replace(b"0.0 - _soft_", b"0.0 + _soft_"))
    assert run_python(SCRIPT, package.parent) == "-2.0 0"
    (new,) = cached_files(package)
    assert new != old
    # The Microsoft Store's Python installs packages about 160 characters deep; the limit is 260.
    assert len(str(new.relative_to(package.parent))) < 100


def test_damaged_machine_code_is_compiled_again_and_replaced(package):
    run_python(SCRIPT, package.parent)
    (path,) = cached_files(package)
    content = bytearray(path.read_bytes())
    content[2000:6096] = bytes(4096)
    path.write_bytes(content)
    assert [run_python(SCRIPT, package.parent) for _ in range(2)] == [COMPILED, LOADED]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:10],
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content[:500] + bytes(100) + content[600:],
    ],
    ids=["empty", "cut in its key", "cut in its code", "extended", "zeroed"],
)
def test_a_damaged_file_is_not_read(folders, damage):
    files = KernelFiles("kernel", "digest")
    files.write("float32", CODE)
    assert files.read("float32") == CODE
    (path,) = folders[0].iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert files.read("float32") is None


def test_a_file_is_not_read_for_another_signature_of_the_same_file_name(folders, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_short_hash", lambda value: "same")
    files = KernelFiles("kernel", "digest")
    files.write("float32", b"single")
    files.write("float64", b"double")
    assert [files.read("float32"), files.read("float64")] == [None, b"double"]


def test_a_full_disk_leaves_no_partial_file_and_the_next_folder_is_used(folders, monkeypatch):
    write = Path.write_bytes

    def write_until_full(path, content):
        if path.parent == folders[0]:
            write(path, content[:100])
            raise OSError(28, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    KernelFiles("kernel", "digest").write("float32", CODE)
    assert list(folders[0].iterdir()) == []
    assert KernelFiles("kernel", "digest").read("float32") == CODE


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache folder cannot be moved")
def test_kernels_run_where_no_folder_is_writable(package):
    # A file in a folder's place stops even the superuser.
    (package / "__pycache__").touch()
    blocked = package / "__pycache__" / "home"
    for _ in range(2):
        assert run_python(SCRIPT, package.parent, HOME=blocked, XDG_CACHE_HOME=blocked) == COMPILED


def test_numba_disable_jit_is_refused_by_name():
    with pytest.raises(AssertionError, match=r"ImportError: slopewood cannot .* NUMBA_DISABLE_JIT"):
        run_python("import slopewood; slopewood.BoostRegressor", NUMBA_DISABLE_JIT=1)


def test_a_process_that_compiles_nothing_gives_the_same_predictions(tmp_path):
    script = """
        import sys, numpy as np, slopewood as sw
        X = np.random.default_rng(0).normal(size=(3000, 4))
        model = sw.BoostClassifier(n_estimators=9, linear_leaves=True).fit(X, X[:, 0] > X[:, 1])
        print(model.predict_proba(X)[:, 0].sum(), model.predict_proba(X[:1])[0, 0])
        print("numba.np.arraymath" in sys.modules)
    """
    first, later = (run_python(script, tmp_path).split() for _ in range(2))
    assert later == [*first[:2], "False"]
