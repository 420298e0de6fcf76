"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import slopewood

PACKAGE = Path(slopewood.__file__).parent
LAYERS = """
    errors _runtime config model data losses metrics predict tree
    backends formats explain
    boosting ebm automl uncertainty distributed fitted training
    estimators model_selection plot
    __init__ _standins lightgbm xgboost mlflow optuna warmup tables playground cli __main__
""".split()  # noqa: SIM905
APART = {"backends", "formats", "explain"}
MODULES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES.values(), ids=MODULES)
def test_a_module_imports_only_from_below(path):
    package = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    used = {name[1] for name in imports_of(path) if name[0] == "slopewood" and len(name) > 1}
    allowed = set(LAYERS[: LAYERS.index(package)]) - (APART if package in APART else set())
    if package == "playground":
        allowed = {"errors", "tables"}
    assert used & set(LAYERS) <= allowed | {package}


@pytest.mark.parametrize("package", ["playground", "tables"])
def test_a_packages_modules_import_each_other_in_no_cycle(package):
    graph = {
        path.stem: {name[2] for name in imports_of(path) if name[:2] == ["slopewood", package]}
        for path in (PACKAGE / package).glob("*.py")
    }
    TopologicalSorter(graph).prepare()
