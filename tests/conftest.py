import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from samples import smooth

import slopewood as sw
from slopewood.estimators.base import with_model
from slopewood.model.schema import DerivedFeature, Operation, Schema

# MLflow sends usage statistics unless it is told not to.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["DO_NOT_TRACK"] = "true"


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-compiling",
        action="store_true",
        help="fail if a kernel is compiled; set NUMBA_CACHE_DIR to an empty folder",
    )


@pytest.fixture(scope="session", autouse=True)
def count_compilations(request):
    """Each compilation, in this process or any that it starts, leaves a file that names it."""
    yield
    if request.config.getoption("--forbid-compiling"):
        files = Path(os.environ["NUMBA_CACHE_DIR"]).glob("slopewood-*/*/*-*")
        compiled = [path.read_bytes().partition(b"\n")[0].decode() for path in files]
        assert not compiled, "\n".join(["slopewood/warmup.py must call these:", *compiled])


@pytest.fixture(scope="session")
def derived_pair():
    """A model that derives a product and a ratio but has no profile, and its training table."""
    X = smooth(500, 3)[0] + 2
    wide = np.column_stack([X, X[:, 0] * X[:, 1], X[:, 0] / X[:, 2]])
    model = sw.BoostRegressor(n_estimators=10, max_depth=3, linear_leaves=True)
    model.fit(wide, wide @ [0, 1, -1, 1, 4])
    derived = DerivedFeature(Operation.PRODUCT, (0, 1)), DerivedFeature(Operation.RATIO, (0, 2))
    return with_model(model, replace(model.model_, schema=Schema(3, derived=derived))), X
