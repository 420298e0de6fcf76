"""The jobs that compile kernels ahead of time."""

from samples import run_python

# The script compares the kernels that the process has loaded, so it does not matter whether other
# tests have already filled the cache on disk.
SCRIPT = """
    import gc
    import numpy as np, pandas as pd
    from numba.core.dispatcher import Dispatcher
    import slopewood as sw
    from slopewood.warmup import COMMON_JOBS

    def loaded_kernels():
        kernels = [item for item in gc.get_objects() if issubclass(type(item), Dispatcher)]
        return {(k.__module__, k.__qualname__, str(args)) for k in kernels for args in k.signatures}

    for job in COMMON_JOBS:
        job()
    warmed = loaded_kernels()
    assert len(warmed) > 20

    rng = np.random.default_rng(1)
    numbers = rng.normal(size=(700, 5))
    y = numbers[:, 0] + np.abs(numbers[:, 1]) + rng.normal(0, 0.3, 700)
    frame = pd.DataFrame(numbers).add_prefix("x")
    frame["shop"] = rng.integers(25, size=700).astype(str)
    frame["x2"] = frame["x2"].mask(rng.random(700) < 0.1)
    for X in numbers.astype(np.float32), frame:
        for n_estimators in "auto", 10:
            for kind, target in (sw.BoostRegressor, y), (sw.BoostClassifier, y > 1):
                model = kind(n_estimators=n_estimators).fit(X, target)
                model.predict(X), model.predict(X[:1]), model.explain(X[:10])
    print("not warmed:", sorted(loaded_kernels() - warmed))
"""


def test_the_common_jobs_cover_plain_and_default_fits_with_predictions_and_explanations():
    assert run_python(SCRIPT).splitlines()[-1] == "not warmed: []"
