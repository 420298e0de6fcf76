"""Random streams keyed by seed, purpose and round, so that no draw depends on an earlier one."""

import hashlib
from enum import IntEnum
from typing import Any

import numpy as np

from slopewood._runtime.jit import inline_jit


class RandomStream(IntEnum):
    """What a stream is for."""

    CUTS = 0
    HOLDOUT = 1
    ROWS = 2
    COLUMNS = 3
    LOSS = 4
    DROPS = 5
    STATISTICS = 6


def generator(seed: int, stream: RandomStream, *keys: int) -> np.random.Generator:
    """The generator for one purpose."""
    return np.random.default_rng([seed, stream, *keys])


def draw_key(seed: int, stream: RandomStream, *keys: int) -> int:
    """A key for `uniform`. A hash takes a twentieth of the time of making a generator."""
    text = b" ".join(b"%d" % number for number in (seed, stream, *keys))
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


@inline_jit
def uniform(key: int, index: Any) -> Any:
    """Draw number `index` of a stream, in [0, 1): SplitMix64 (Steele, Lea and Flood, 2014).

    Outside kernels, `index` is an array.
    """
    state = np.uint64(key) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int32(state >> np.uint64(33)) * 2.0**-31
