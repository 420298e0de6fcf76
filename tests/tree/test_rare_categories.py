"""The two settings that restrain categorical splits."""

import numpy as np
import pytest

import slopewood as sw

# Two common categories with means -1 and 1, and two of five rows with means -3 and 3.
CODES = np.repeat([0, 1, 2, 3], [50, 50, 5, 5])[:, None]
Y = np.array([-1.0, 1, -3, 3])[CODES[:, 0]]


def predictions(**settings):
    plain = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0, "categorical_features": 0}
    return sw.BoostRegressor(**plain | settings).fit(CODES, Y).predict([[0], [1], [2], [3]])


@pytest.mark.parametrize(("min_rows", "expected"), [(5, [-1, 1, -3, 3]), (6, [-1, 1, 0, 0])])
def test_rare_categories_are_pooled(min_rows, expected):
    np.testing.assert_allclose(predictions(min_category_rows=min_rows), expected, atol=1e-12)


def test_light_categories_are_sorted_as_average():
    """A single split then cannot isolate the outliers, though that has the highest gain."""
    codes = np.repeat([0, 1, 2], [50, 50, 5])[:, None]
    y = np.array([-1.0, 1, 20])[codes[:, 0]]
    for weight, alone in (5, 2), (5.5, 0):
        model = sw.BoostRegressor(n_estimators=1, max_depth=1, categorical_features=0)
        found = model.set_params(min_category_weight=weight).fit(codes, y).predict([[0], [1], [2]])
        assert (found == found[alone]).sum() == 1


@pytest.mark.parametrize("odd", [-1, 0.5, 1e6, np.inf])
def test_codes_that_are_not_small_whole_numbers_are_categories_too(odd):
    X = np.array([0, 3, odd, np.nan] * 9)[:, None]
    model = sw.BoostRegressor(n_estimators=1, learning_rate=1, reg_lambda=0, categorical_features=0)
    np.testing.assert_allclose(model.fit(X, [1, 2, 3, 4] * 9).predict(X[:4]), [1, 2, 3, 4])
