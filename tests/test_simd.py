import numba
import numpy as np

from slopewood.losses.links import exp
from slopewood.simd import count, lane, load, store, to_float, to_int, unzip, where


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


def test_the_polynomial_exp_is_accurate():
    compiled = numba.njit(lambda x: exp(x))
    points = np.linspace(-700, 700, 5001)
    np.testing.assert_allclose([compiled(x) for x in points], np.exp(points), rtol=2e-14)
