"""The stand-ins' stepwise fits, and the settings that they add, on the GPU."""

import numpy as np

import slopewood.lightgbm as lgb


def test_a_stand_in_trains_the_same_model_on_the_gpu(n_rows):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(9, size=n_rows), rng.geometric(0.05, n_rows)]).astype(float)
    y = X[:, 0] + rng.normal(size=1000)[X[:, 1].astype(int)] + rng.normal(size=n_rows)
    params = {"num_leaves": 6, "bagging_fraction": 0.5, "bagging_freq": 2}
    data, valid = lgb.Dataset(X, y, categorical_feature=[1]), lgb.Dataset(X[:99], y[:99])
    cpu, gpu = (lgb.train(params | {"device": x}, data, 3, [valid]) for x in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.predict(X), cpu.predict(X), rtol=1e-6)
    np.testing.assert_allclose(*(x.best_score["valid_0"]["l2"] for x in (gpu, cpu)), rtol=1e-6)
