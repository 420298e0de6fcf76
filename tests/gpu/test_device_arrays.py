"""Arrays that are already on the GPU, as CuPy's and PyTorch's are."""

import numpy as np
import pytest
from gpu.parity import SMALL, assert_same_trees
from samples import smooth, with_gaps

import slopewood as sw


class ForeignArray:
    """All that another library's array has in common with ours, here a view of some columns."""

    def __init__(self, array, n_columns=None, **changes):
        from slopewood.backends.cuda import device

        self._owner = device.upload(array.ravel("K"))
        self._interface = self._owner.__cuda_array_interface__ | changes
        shape = array.shape if n_columns is None else (len(array), n_columns)
        self._interface |= {"shape": shape, "strides": array.strides} | changes

    @property
    def __cuda_array_interface__(self):
        return self._interface


def assert_same_fit(model, X, given, y, weight=None):
    expected = model.fit(X, y, weight).model_
    found = model.set_params(device="cuda").fit(given, ForeignArray(y), weight).model_
    assert_same_trees(found.ensemble, expected.ensemble)
    np.testing.assert_array_equal(found.schema.profile.deciles, expected.schema.profile.deciles)
    assert found.schema.profile.spans.tolist() == expected.schema.profile.spans.tolist()


@pytest.mark.parametrize(("order", "dtype"), [("C", np.float32), ("F", np.float64)])
def test_a_table_is_read_in_place(n_rows, order, dtype):
    X, y = smooth(n_rows, 4, noise=0.1)
    X = np.asarray(with_gaps(X), dtype, order)
    model, weight = sw.BoostRegressor(**SMALL, linear_leaves=True), np.arange(n_rows) % 3
    assert_same_fit(model, X[:, :3], ForeignArray(X, 3), y, weight)
    np.testing.assert_array_equal(model.predict(ForeignArray(X, 3)), model.predict(X[:, :3]))
    values = [model.explain(rows).values for rows in (ForeignArray(X[:5].copy(), 3), X[:5, :3])]
    np.testing.assert_array_equal(*values)


def test_only_a_sample_and_columns_with_rare_values_come_to_the_host(n_rows, monkeypatch):
    from slopewood.backends.cuda.binning import DeviceTable
    from slopewood.data import bin_edges

    sample, fetched, read = np.arange(0, n_rows, 3), [], DeviceTable.read
    monkeypatch.setattr(bin_edges, "sample_rows", lambda *_, **__: sample)
    monkeypatch.setattr(DeviceTable, "read", lambda self, j: fetched.append(j) or read(self, j))
    X, y = smooth(n_rows, 5)
    X[:, 1], X[:, 2:] = X[:, 1] > 0, 0.0
    X[1, 2], X[2, 3], y[1:3] = 1.0, np.nan, (50, -50)
    assert_same_fit(sw.BoostRegressor(**SMALL), X, ForeignArray(X), y)
    assert fetched == [2, 3]


def test_a_large_host_array_is_copied_once(n_rows, monkeypatch):
    from slopewood.backends.cuda import device

    sizes, write = [], device.write
    monkeypatch.setattr("slopewood.boosting.devices.MIN_COPIED_CELLS", 0)
    monkeypatch.setattr(
        device, "write", lambda to, data: sizes.append(data.size) or write(to, data)
    )
    X, y = smooth(n_rows, 3)
    assert_same_fit(sw.BoostRegressor(**SMALL, linear_leaves=True), X, X, y)
    assert sizes.count(X.size) == 1


def test_bad_tables_are_refused(n_rows):
    X, y = smooth(8)
    model = sw.BoostRegressor(**SMALL, device="cuda")
    with pytest.raises(sw.ColumnTypeError, match="float32 or float64; got int32"):
        model.fit(ForeignArray(X.astype(np.int32)), y)
    with pytest.raises(sw.ColumnTypeError, match="contiguous copy"):
        model.fit(ForeignArray(X, strides=(-32, 8)), y)
    with pytest.raises(sw.DataError, match="rows and columns"):
        model.fit(ForeignArray(y), y)
    with pytest.raises(sw.DataError, match="empty"):
        model.fit(ForeignArray(X[:0]), y[:0])
    with pytest.raises(sw.ColumnTypeError, match="device='cuda'"):
        model.set_params(device="cpu").fit(ForeignArray(X), y)


def test_a_table_on_another_gpu_is_refused(fake_driver):
    X, y = smooth(8)
    fake_driver.device_of_pointers = 1
    with pytest.raises(sw.DeviceError, match="on GPU 1, but the current one is 0"):
        sw.BoostRegressor(**SMALL, device="cuda").fit(ForeignArray(X), y)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_real_tensors_are_taken(has_gpu, library):
    if not has_gpu:
        pytest.skip("needs a GPU")
    module, (X, y) = pytest.importorskip(library), smooth(100_000)
    given = module.asarray(X) if library == "cupy" else module.asarray(X, device="cuda")
    assert_same_fit(sw.BoostRegressor(**SMALL), X, given, y)
