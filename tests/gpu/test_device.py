"""What is refused, and what goes wrong."""

import gc
from importlib import import_module

import numpy as np
import pytest
from gpu.parity import SMALL
from samples import run_python, saved_bytes, smooth
from scipy import sparse

import slopewood as sw

X, y = smooth(40)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"splits": "exact"}, "splits='exact'"),
        ({"splits": "approx"}, "splits='approx'"),
        ({"booster": "dart"}, "booster='dart'"),
        ({"booster": "linear"}, "booster='linear'"),
        ({"max_bins": 256}, "max_bins above 255"),
        ({"extrapolate": 0}, "extrapolate"),
        ({"checkpoint": "unused"}, "checkpoint"),
        ({"intervals": True}, "intervals"),
        ({"loss": lambda y, margin: (margin - y, np.ones_like(y))}, "a custom loss"),
    ],
)
def test_a_setting_without_gpu_code_is_refused_by_name(settings, name):
    with pytest.raises(sw.ParameterError, match=f"^{name} needs device='cpu'"):
        sw.BoostRegressor(n_estimators=2, device="cuda", **settings).fit(X, y)


def test_other_estimators_and_tables_are_refused_by_name(tmp_path, monkeypatch):
    import dask.array
    import pandas as pd

    for kind in sw.BoostRanker, sw.BoostSurvival, sw.BoostDistribution:
        group = np.arange(40) // 10 if kind is sw.BoostRanker else None
        with pytest.raises(sw.ParameterError, match=f"^{kind.__name__} needs device='cpu'"):
            kind(device="cuda").fit(X, 1 + (y > 0), group=group)
    with pytest.raises(sw.ParameterError, match="'device'"):
        sw.AdditiveRegressor(device="cuda")
    model = sw.BoostRegressor(device="cuda")
    with pytest.raises(sw.ParameterError, match="a sparse X needs"):
        model.fit(sparse.csr_array(X), y)
    with pytest.raises(sw.ParameterError, match="device='cuda' needs a table on one machine"):
        model.fit(dask.array.from_array(X), dask.array.from_array(y))
    pd.DataFrame({"x": X[:, 0], "y": y}).to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr("slopewood.data.streaming.MAX_HELD_CELLS", 10)
    with pytest.raises(sw.ParameterError, match="streams its table from disk needs"):
        model.fit(tmp_path / "rows.parquet", "y")


@pytest.mark.parametrize("name", ["slopes", "apply", "predict_interval", "refresh", "calibrate"])
def test_a_method_without_gpu_code_is_refused_by_name(name):
    model = sw.BoostRegressor(**SMALL).fit(X, y).set_params(device="cuda")
    with pytest.raises(sw.ParameterError, match=f"^{name} needs device='cpu'"):
        getattr(model, name)(*(X, y)[: 1 + (name in ("refresh", "calibrate"))])


def test_a_model_is_the_same_in_every_run_and_loads_for_the_cpu(n_rows, tmp_path):
    rows = smooth(n_rows, 3, noise=0.3)
    model = sw.BoostRegressor(**SMALL, linear_leaves=True, device="cuda")
    assert len({saved_bytes(model.fit(*rows), tmp_path) for _ in range(2)}) == 1
    loaded = sw.load(tmp_path / "model.slope")
    assert loaded.device == "cpu"
    np.testing.assert_allclose(loaded.predict(rows[0]), model.predict(rows[0]), atol=1e-12)


def test_too_little_memory_is_reported(fake_driver):
    from slopewood.backends.cuda import device

    gc.collect()
    fake_driver.capacity -= device.free_bytes() - 100
    with pytest.raises(sw.DeviceError, match=r"this fit needs .* MiB of GPU memory"):
        sw.BoostRegressor(**SMALL, device="cuda").fit(X, y)
    with pytest.raises(sw.DeviceError, match="needs 8 MiB of GPU memory, but 0 MiB is free"):
        device.empty((2**20,), np.float64)


def test_the_memory_of_dead_arrays_counts_as_free(fake_driver):
    from slopewood.backends.cuda import device

    gc.collect()
    before = device.free_bytes()
    array = device.empty((2**20,), np.float64)
    assert device.free_bytes() == before - array.nbytes
    del array
    assert device.free_bytes() == before


def test_numpy_is_left_as_it_was():
    import_module("slopewood.backends.cuda.device")
    assert hasattr(np, "row_stack") == (np.lib.NumpyVersion(np.__version__) < "2.5.0")


def test_only_the_gpu_needs_numba_cuda_and_a_driver():
    printed = run_python(
        """
        import sys, slopewood as sw
        model = sw.BoostRegressor(n_estimators=1).fit([[1.0], [2.0]], [1, 2])
        model.predict([[1.0], [2.0]])
        assert not [name for name in sys.modules if name.startswith(("numba.cuda", "cuda."))]
        sys.modules["numba_cuda"] = None
        for _ in range(2):
            try:
                model.set_params(device="cuda").predict([[1.0]])
            except sw.DeviceError as error:
                print(error)
            sys.modules.pop("numba_cuda")
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    without_package, without_gpu = printed.splitlines()
    assert "pip install '.[cuda13]'" in without_package
    assert "needs an NVIDIA GPU and its driver" in without_gpu


def test_numbas_simulator_is_refused():
    printed = run_python(
        """
        import slopewood as sw
        try:
            sw.BoostRegressor(n_estimators=1, device="cuda").fit([[1.0], [2.0]], [1, 2])
        except sw.DeviceError as error:
            print(error)
        """,
        NUMBA_ENABLE_CUDASIM=1,
    )
    assert "unset NUMBA_ENABLE_CUDASIM" in printed
