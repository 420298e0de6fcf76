"""pyproject.toml declares what the package and its tests import."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "slopewood"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
USER_EXTRAS = EXTRAS.keys() - {"test", "dev"}
DISTRIBUTIONS = {"sklearn": "scikit-learn", "cuda": "cuda-core", "mlflow": "mlflow-skinny"}
# Modules that are imported only when their extra is in use.
EXTRA_OF = {
    "backends/cuda/": "cuda",
    "cli/": "cli",
    "distributed/": "dask",
    "data/streaming.py": "parquet",
    "formats/onnx/": "onnx",
    "mlflow.py": "mlflow",
    "optuna.py": "optuna",
    "playground/": "playground",
    "plot/": "plot",
    "tables/": "tables",
}


def requirements(*extras):
    """What installing some extras asks for, including the extras that they name."""
    found = [*PROJECT["dependencies"]]
    for requirement in (line for extra in extras for line in EXTRAS[extra]):
        nested = re.match(r"slopewood\[(.*)\]", requirement)
        found += requirements(*nested[1].split(",")) if nested else [requirement]
    return found


def declared(*extras):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements(*extras)}


def imported(nodes):
    """The distributions that some statements import, by `import` or by `import_module`."""
    modules = set()
    for node in nodes:
        match node:
            case ast.Import(names=names):
                modules |= {alias.name for alias in names}
            case ast.ImportFrom(module=str(module), level=0):
                modules.add(module)
            case ast.Call(func=function, args=[ast.Constant(str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "importorskip")):
                    modules.add(module)
    packages = {module.partition(".")[0] for module in modules}
    packages -= {*sys.stdlib_module_names, "slopewood"}
    return {DISTRIBUTIONS.get(package, package.replace("_", "-")) for package in packages}


def parsed(folder):
    return {
        path.relative_to(folder).as_posix(): ast.parse(path.read_text("utf-8"))
        for path in folder.rglob("*.py")
    }


@pytest.fixture(scope="module")
def sources():
    return parsed(PACKAGE)


def test_a_module_imports_only_what_its_extra_installs(sources):
    for name, tree in sources.items():
        extras = [extra for start, extra in EXTRA_OF.items() if name.startswith(start)]
        assert imported(tree.body) <= declared(*extras), name


def test_imports_inside_functions_are_declared_and_nothing_else_is(sources):
    used = imported(node for tree in sources.values() for node in ast.walk(tree))
    assert used == declared(*USER_EXTRAS) - {"xgboost-cpu"}


def test_the_test_extra_installs_what_the_tests_import():
    local = {path.stem.replace("_", "-") for path in (ROOT / "tests").rglob("*")}
    for name, tree in parsed(ROOT / "tests").items():
        assert imported(ast.walk(tree)) - local <= declared("test"), name


def test_no_extra_holds_numpy_back():
    assert not [line for line in requirements(*EXTRAS) if re.match("numpy.*<", line)]
