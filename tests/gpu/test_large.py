"""Fits at full size, which need a real GPU."""

import numpy as np
import pytest
from samples import saved_bytes, smooth, with_gaps

import slopewood as sw

FITS = {
    "depthwise": (sw.BoostRegressor, {}),
    "leafwise": (sw.BoostClassifier, {"growth": "leafwise", "min_samples_leaf": 20}),
    "symmetric": (sw.BoostRegressor, {"growth": "symmetric", "subsample": 0.7}),
    "linear": (sw.BoostRegressor, {"linear_leaves": True}),
    "absolute": (sw.BoostRegressor, {"loss": "absolute"}),
}


@pytest.mark.parametrize(("kind", "settings"), FITS.values(), ids=FITS)
def test_runs_are_identical_and_as_good_as_the_cpus(has_gpu, kind, settings, tmp_path):
    if not has_gpu:
        pytest.skip("needs a GPU")
    X, y = smooth(1_200_000, 20, noise=0.5)
    X, y = with_gaps(X, 0.05).astype(np.float32), y > 1 if kind is sw.BoostClassifier else y
    train, test = (X[:1_000_000], y[:1_000_000]), (X[1_000_000:], y[1_000_000:])
    model = kind(n_estimators=50, device="cuda", **settings)
    assert len({saved_bytes(model.fit(*train), tmp_path) for _ in range(3)}) == 1
    expected = kind(n_estimators=50, **settings).fit(*train).evaluate(*test)
    assert model.evaluate(*test) == pytest.approx(expected, rel=1e-3)
