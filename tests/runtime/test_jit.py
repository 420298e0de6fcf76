"""The disk cache of compiled code, tried on a copy of the package."""

import shutil
from pathlib import Path

import pytest
from samples import run_python

import slopewood

SCRIPT = """
    import numpy as np
    from slopewood.tree import leaf_values as values, split_gain as split
    from slopewood.model.ensemble import NODE

    nodes = np.zeros(1, NODE)
    nodes["grad_sum"], nodes["hess_sum"] = -6, 2
    values.set_steps(nodes, split.SplitParams(1.0, 0.0, 0.0, 0.0, 0.0), False)
    print(nodes["value"][0], sum(values.set_steps.stats.cache_hits.values()))
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    source, skipped = Path(slopewood.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "slopewood", ignore=skipped)


def test_editing_a_callee_in_another_file_replaces_the_cached_caller(package):
    assert [run_python(SCRIPT, package.parent) for _ in range(2)] == ["2.0 0", "2.0 1"]
    n_files = len(list(package.rglob("*.nb?")))
    callee = package / "tree" / "split_gain.py"
    callee.write_text(callee.read_text().replace("0.0 - _soft_", "0.0 + _soft_"))
    assert run_python(SCRIPT, package.parent) == "-2.0 0"
    assert len(list(package.rglob("*.nb?"))) == n_files


def test_kernels_run_where_no_folder_is_writable(package):
    # A file in a folder's place stops even the superuser.
    for module in list(package.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    blocked = package / "__pycache__" / "home"
    assert run_python(SCRIPT, package.parent, HOME=blocked, XDG_CACHE_HOME=blocked) == "2.0 0"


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
