"""Random streams keyed by seed, purpose and round, so that no draw depends on an earlier one."""

import hashlib
from enum import IntEnum
from typing import Any

import numpy as np

from slopewood._runtime.jit import inline_jit


class RandomStream(IntEnum):
    """What a stream is for. The numbers seed the streams, so changing one changes models."""

    THRESHOLDS = 0
    HOLDOUT = 1
    ROWS = 2
    FEATURES = 3
    LOSS = 4
    DROPOUT = 5
    TARGET_ENCODING = 6
    TEXT = 7


def generator(seed: int, stream: RandomStream, *keys: int) -> np.random.Generator:
    """A NumPy generator for one purpose."""
    return np.random.default_rng([seed, stream, *keys])


def draw_key(seed: int, stream: RandomStream, *keys: int) -> int:
    """A key for `uniform`. Hashing takes a twentieth as long as creating a generator."""
    text = b" ".join(b"%d" % number for number in (seed, stream, *keys))
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


@inline_jit
def uniform(key: int, index: Any) -> Any:
    """The `index`-th number of a stream, in [0, 1), by SplitMix64 (Steele, Lea and Flood, 2014).

    Outside kernels, `index` is an array.
    """
    state = np.uint64(key) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int32(state >> np.uint64(33)) * 2.0**-31
