import numba
import numpy as np

from slopewood._runtime.simd import (
    count,
    lane,
    load,
    separate,
    store,
    to_float,
    to_int,
    unzip,
    where,
)
from slopewood.losses.base import exp


def test_vector_operations_match_numpy():
    @numba.njit
    def run(values, out):
        even, odd = unzip(load(values, 0, 16))
        store(out, 0, where(even > odd, even * odd - 1.0, max(even, 0.0) / odd))
        store(out, 8, to_float((to_int(even * 1e9) >> 3) & 1023))
        return count(even <= odd), lane(min(even, odd), 5)

    values, out = np.random.default_rng(0).normal(size=16), np.empty(16)
    even, odd = values[::2], values[1::2]
    assert run(values, out) == ((even <= odd).sum(), min(even[5], odd[5]))
    np.testing.assert_array_equal(out[:8], np.where(even > odd, even * odd - 1, even.clip(0) / odd))
    np.testing.assert_array_equal(out[8:], np.rint(even * 1e9).astype(int) >> 3 & 1023)


def test_separate_puts_each_side_first_for_every_mask():
    @numba.njit
    def run(values, mask, out):
        clear, set_ = separate(load(values, 0, 8), load(mask, 0, 8) > 0)
        store(out, 0, clear)
        store(out, 8, set_)

    values, out = np.arange(10, 18, dtype=np.uint32), np.empty(16, np.uint32)
    for mask in np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1):
        run(values, mask, out)
        np.testing.assert_array_equal(out[: 8 - mask.sum()], values[mask == 0])
        np.testing.assert_array_equal(out[8 : 8 + mask.sum()], values[mask == 1])


def test_the_polynomial_exp_is_accurate():
    compiled = numba.njit(lambda x: exp(x))
    points = np.linspace(-700, 700, 5001)
    np.testing.assert_allclose([compiled(x) for x in points], np.exp(points), rtol=2e-14)
