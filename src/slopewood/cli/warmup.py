"""`slopewood warmup`: small fits that leave the usual kernels compiled in the cache."""

import time

import numpy as np

import slopewood as sw

_N_ROWS = 2000  # enough for threads, and for prediction in blocks


def run() -> int:
    """Compile what plain and default fits of dense tables need, to predict and explain too."""
    start = time.perf_counter()
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(_N_ROWS, 8))
    y = numbers[:, 0] * numbers[:, 1] + rng.normal(size=_N_ROWS)
    mixed = numbers.astype(object)
    mixed[:, 2] = np.where(y > 0, "high", "low")
    mixed[:, 3] = rng.integers(30, size=_N_ROWS).astype(str)
    tasks = [
        (sw.BoostRegressor, y),
        (sw.BoostClassifier, y > 0),
        (sw.BoostClassifier, np.digitize(y, [-1, 1])),
    ]
    for X in numbers, numbers.astype(np.float32), mixed:
        # A default fit may not reach the kernel that predicts with linear leaves in blocks.
        sw.BoostRegressor(n_estimators=20, max_depth=4, linear_leaves=True).fit(X, y).predict(X)
        for kind, target in tasks:
            for n_estimators in "auto", 20:
                model = kind(n_estimators=n_estimators, learning_rate=0.5, verbose=False)
                model.fit(X, target)
                model.importance("effect")
                for n_rows in 1, 8, _N_ROWS:
                    getattr(model, "predict_proba", model.predict)(X[:n_rows])
    print(f"The kernels are compiled and cached, after {time.perf_counter() - start:.0f} s.")
    return 0
