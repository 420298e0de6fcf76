"""These tests run on a GPU if there is one, and else on a stand-in for its driver."""

import pytest

pytest.importorskip("numba_cuda")


@pytest.fixture(scope="session")
def has_gpu():
    from numba import cuda

    return cuda.is_available()


@pytest.fixture
def stand_in(has_gpu, monkeypatch):
    """Blocks are tiny, so that a few rows fill several.

    Only host code may read what is changed here, as compiled kernels are cached for real GPUs too.
    """
    if has_gpu:
        pytest.skip("a real GPU is in use")
    from gpu.stand_in import StandIn

    from slopewood.backends.cuda import device

    context = StandIn()
    context.install(monkeypatch)
    monkeypatch.setattr(device, "THREADS", 4)
    monkeypatch.setattr(device, "MIN_BLOCK_ROWS", 64)
    return context


@pytest.fixture
def n_rows(has_gpu, request):
    """Rows for a test's table. Asking for them provides a GPU, real or not."""
    if has_gpu:
        return 30_000
    request.getfixturevalue("stand_in")
    return 150
