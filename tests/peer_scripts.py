"""Data and a comparison for running one script with a peer and with its stand-in.

The features have few values, so both libraries make the same bins and should grow the same trees.
"""

import numpy as np
import pandas as pd

N_ROWS = 600


def make(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 9, (N_ROWS, 4)).astype(float)
    X[rng.random(N_ROWS) < 0.1, 3] = np.nan
    signal = 0.4 * X[:, 0] + np.sin(X[:, 1]) + 0.05 * X[:, 2] * np.nan_to_num(X[:, 3], nan=7) - 3
    return X, signal + rng.normal(size=N_ROWS)


def target(kind, y):
    return {
        "real": y,
        "positive": np.exp(y / 2),
        "count": np.floor(np.exp(y / 2)),
        "share": 1 / (1 + np.exp(-y)),
        "binary": (y > 0.5).astype(int),
        "class": np.digitize(y, [-1, 0.5]),
        "time": np.exp(-y) * np.where(np.arange(len(y)) % 4, 1, -1),
        "pair": np.column_stack([y, y * y]),
        "labels": np.column_stack([y > 0, y > 1]).astype(int),
    }[kind]


def frame(X, categories=("red", "green", "blue")):
    table = pd.DataFrame(X, columns=["size", "depth", "a b", "gaps"])
    colours = np.array(["red", "green", "blue"])[X[:, 1].astype(int) % 3]
    return table.assign(colour=pd.Categorical(colours, categories))


(X, Y), (NEW, NEW_Y) = make(0), make(1)
WEIGHT = np.random.default_rng(2).uniform(0.5, 20, N_ROWS)
GROUP = [20] * (N_ROWS // 20)


def assert_alike(ours, theirs, tolerance=1e-3, where="result"):
    """Compare nested results. The order of a dict's keys counts too."""
    if isinstance(theirs, pd.DataFrame):
        ours, theirs = ours.to_dict("list"), theirs.to_dict("list")
    if isinstance(theirs, dict):
        assert [*ours] == [*theirs], where
        for key in theirs:
            assert_alike(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, tolerance, f"{where}[{index}]")
    elif np.asarray(theirs).dtype.kind == "f":
        assert np.shape(ours) == np.shape(theirs), where
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=where)
    else:
        np.testing.assert_array_equal(ours, theirs, err_msg=where)
