"""Imports run one way."""

import ast
from pathlib import Path

import pytest

import slopewood

PACKAGE = Path(slopewood.__file__).parent
LAYERS = """
    errors _runtime config model data losses metrics predict tree
    backends formats explain
    boosting ebm automl uncertainty distributed fitted training
    estimators model_selection plot
    __init__ tables playground cli __main__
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
    assert used & set(LAYERS) <= ({"errors"} if package == "playground" else allowed) | {package}
