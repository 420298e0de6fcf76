"""Packing an array changes none of its bits."""

import numpy as np
import pytest

from slopewood.formats.packing import Unpacker, deflate, inflate, pack

RNG = np.random.default_rng(0)
BITS = RNG.integers(-(2**63), 2**63, 300)
ODD = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 5e-324, 1.7e308])
FIELDS = {
    "any integers": BITS,
    "sorted integers": np.sort(np.append(BITS, [-(2**63), 2**63 - 1])),
    "small integers": RNG.integers(-5, 5, 300).astype(np.int32),
    "runs": BITS.repeat(RNG.integers(1, 6, 300))[:300],
    "booleans": BITS > 0,
    "any floats": BITS.view(np.float64),
    "float32": RNG.normal(size=300).astype(np.float32),
    "odd floats": ODD,
    "repeated floats": RNG.choice(ODD, 300),
    "multiples": RNG.integers(-99, 99, 300) * 0.375,
    "multiples and minus zero": np.array([2.0, 4.0, -0.0, 0.0]),
    "tiny multiples": np.arange(9) * 5e-324,
    "huge multiples": np.arange(4) * 2.0**1022,
    "zeros": np.zeros(300),
    "empty": np.zeros(0),
}


@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_a_field_comes_back_bit_for_bit(field):
    unpacker = Unpacker(inflate(deflate([*pack(field), *pack(BITS)]), 10**4), 0)
    assert unpacker.field(len(field), field.dtype).astype(field.dtype).tobytes() == field.tobytes()
    assert unpacker.field(len(BITS)).tolist() == BITS.tolist()


def test_rounded_values_take_little_more_than_their_entropy():
    values = RNG.integers(-8, 8, 4000) * 0.375
    assert len(deflate(pack(values))) < 1.05 * len(values) * 4 / 8
