"""The checks that stand in for a GPU do catch faulty kernels."""

import numpy as np
import pytest
from numba import cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*low occupancy")
SOUND, RACE, RACE_OF_BLOCKS, SHARED_RACE, ATOMIC_RACE, DIVERGED, LEFT_EARLY, OVERRUN = range(8)


def faulty(cells, fault):
    """Swaps the halves of `cells`, unless a fault is asked for."""
    shared = cuda.shared.array(256, np.int64)
    thread, at = cuda.threadIdx.x, cuda.grid(1)
    if fault == LEFT_EARLY and cuda.blockIdx.x == 1:
        return
    value = cells[len(cells) - 1 - at + (fault == OVERRUN)]
    if fault != RACE_OF_BLOCKS:
        cuda.cg.this_grid().sync()
    shared[255 - thread] = value
    if fault != SHARED_RACE:
        cuda.syncthreads()
    if fault == DIVERGED and thread:
        cuda.syncthreads()
    cells[at] = shared[thread]
    if fault == RACE:
        cells[at ^ 1] = 0
    if fault == ATOMIC_RACE:
        cuda.atomic.add(cells, at ^ 1, 1)


@pytest.fixture(scope="module")
def launch(installed_driver):
    from slopewood.backends.cuda import device

    kernel = cuda.jit(faulty)

    def run(fault):
        cells = device.upload(np.arange(512))
        kernel[2, 256](cells, fault)
        return device.read(cells)

    return run


def test_a_sound_kernel_passes(launch):
    np.testing.assert_array_equal(launch(SOUND), np.r_[256:512, 0:256])


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (RACE, "a race"),
        (RACE_OF_BLOCKS, "a race"),
        (SHARED_RACE, "a race"),
        (ATOMIC_RACE, "a race"),
        (DIVERGED, "only some threads"),
        (LEFT_EARLY, "only some threads"),
        (OVERRUN, "out of bounds"),
    ],
)
def test_a_fault_is_caught(launch, fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        launch(fault)


def test_host_code_cannot_index_a_device_array(fake_driver):
    from slopewood.backends.cuda import device

    with pytest.raises(AssertionError, match="host code"):
        device.upload(np.zeros(2))[0]
