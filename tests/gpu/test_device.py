"""What is refused, what goes wrong, and how the kernels are checked."""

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


def test_too_little_memory_is_reported(stand_in):
    from slopewood.backends.cuda import device

    stand_in.free = 100
    with pytest.raises(sw.DeviceError, match=r"this fit needs .* MiB of GPU memory"):
        sw.BoostRegressor(**SMALL, device="cuda").fit(X, y)
    with pytest.raises(sw.DeviceError, match="needs 8 MiB of GPU memory, but 0 MiB is free"):
        device.empty((2**20,), np.float64)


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
    assert "pip install '.[cuda]'" in without_package
    assert "needs an NVIDIA GPU and its driver" in without_gpu


def test_numbas_own_simulator_gives_the_cpus_models(request):
    printed = run_python(
        """
        import numpy as np, slopewood as sw
        from gpu import simulator
        from gpu.parity import SMALL, fit_on_both
        from samples import mixed

        simulator.install()
        X, y = mixed(24)
        X, small = X[["depth", "colour"]], SMALL | dict(max_depth=2, max_bins=3, n_estimators=1)
        small |= dict(linear_leaves=True, min_child_weight=0.1)
        for model, target in (sw.BoostRegressor(**small), y), (sw.BoostClassifier(**small), y > 1):
            both = fit_on_both(model, X, target)
            np.testing.assert_allclose(*(fit.predict_margin(X) for fit in both))
            np.testing.assert_allclose(*(fit.explain(X[:2]).values for fit in both), atol=1e-12)
            print(len(both[0].model_.ensemble.nodes))
        """,
        request.path.parents[1],
        NUMBA_ENABLE_CUDASIM=1,
    )
    assert min(map(int, printed.split())) >= 5


def test_numbas_simulator_is_refused_without_the_tests_patches():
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


def test_the_stand_in_catches_what_the_simulator_hides(stand_in):
    from gpu.emulator import run_kernel
    from gpu.stand_in import as_numpy
    from numba import cuda

    from slopewood.backends.cuda import device

    def racing(cells):
        cells[cuda.threadIdx.x] = cells[1 - cuda.threadIdx.x]

    def parting(cells):
        if cuda.threadIdx.x:
            cuda.syncthreads()

    cells = device.upload(np.zeros(2))
    for function, complaint in (racing, "a race"), (parting, "part ways"):
        with pytest.raises(AssertionError, match=complaint):
            run_kernel(function, 1, 2, (cells,), as_numpy)
    with pytest.raises(AssertionError, match="host code"):
        cells[0]


def test_the_simulators_threads_share_an_array_that_they_ask_for_at_once(request):
    printed = run_python(
        """
        import threading
        import numpy as np
        from gpu import simulator
        from numba import cuda

        device = simulator.install()

        def kernel(seen):
            cells = cuda.shared.array(2, np.int64)
            cells[cuda.threadIdx.x] = 7 + cuda.threadIdx.x
            cuda.syncthreads()
            seen[cuda.threadIdx.x] = cells[1 - cuda.threadIdx.x]

        def empty_in_step(shape, dtype):
            both.wait()
            return np.zeros(shape, dtype)

        seen, both, empty = device.empty((2,), np.int64), threading.Barrier(2), np.empty
        np.empty = empty_in_step
        cuda.jit(kernel)[1, 2](seen)
        np.empty = empty
        print(device.read(seen))
        """,
        request.path.parents[1],
        NUMBA_ENABLE_CUDASIM=1,
    )
    assert printed == "[8 7]"
