"""These tests run on a GPU if there is one, and otherwise on a fake driver."""

import pytest

pytest.importorskip("numba_cuda")


@pytest.fixture(scope="session")
def has_gpu():
    from numba import cuda

    return cuda.is_available()


@pytest.fixture(scope="session")
def installed_driver(has_gpu):
    if has_gpu:
        pytest.skip("a real GPU is in use")
    from gpu.fake_driver import FakeDriver

    driver = FakeDriver()
    driver.install()
    return driver


@pytest.fixture
def fake_driver(installed_driver):
    installed_driver.reset()
    return installed_driver


@pytest.fixture
def n_rows(has_gpu, request):
    """Rows for a test's table, enough for several blocks. Asking for them provides a GPU."""
    if has_gpu:
        return 30_000
    request.getfixturevalue("fake_driver")
    return 4500
