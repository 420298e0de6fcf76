"""The same fit on both devices."""

import numpy as np
from sklearn.base import clone

SHAPE = ["left", "column", "threshold", "missing_left", "size", "n_rows"]
SMALL = {"n_estimators": 2, "max_depth": 3, "max_bins": 7, "learning_rate": 0.5}


def assert_same_trees(found, expected):
    for name in SHAPE:
        np.testing.assert_array_equal(found.nodes[name], expected.nodes[name], name)
    np.testing.assert_array_equal(found.categories, expected.categories)
    for name in "value", "intercept", "grad_sum", "hess_sum":
        np.testing.assert_allclose(
            found.nodes[name], expected.nodes[name], 1e-7, 1e-8, err_msg=name
        )
    for name in found.terms.dtype.names:
        np.testing.assert_allclose(
            found.terms[name], expected.terms[name], 1e-7, 1e-9, err_msg=name
        )


def fit_on_both(estimator, *args, **named):
    """Fit on the GPU and on the CPU, check that the models agree, and return both."""
    on_cpu = clone(estimator).fit(*args, **named)
    on_gpu = clone(estimator).set_params(device="cuda").fit(*args, **named)
    assert_same_trees(on_gpu.model_.ensemble, on_cpu.model_.ensemble)
    return on_gpu, on_cpu
