import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import smooth
from sklearn.exceptions import NotFittedError

import slopewood as sw

X, Y = smooth(40)
FRAME = pd.DataFrame({"size": X[:, 0], "town": np.where(X[:, 1] > 0, "Oslo", "Rome")})


def spoilt(values, bad):
    values = np.array(values, type(bad) if isinstance(bad, float) else object)
    values[7] = bad
    return values


@pytest.mark.parametrize(
    "settings",
    [
        {"n_estimators": 0},
        {"n_estimators": 2.5},
        {"learning_rate": 0},
        {"learning_rate": np.nan},
        {"growth": "lossguide"},
        {"max_depth": -1},
        {"max_depth": True},
        {"subsample": 80},
        {"max_bins": 1},
        {"reg_lambda": -1},
        {"linear_leaves": "yes"},
        {"n_jobs": 0},
        {"loss": "nonsense"},
        {"max_depth": None, "growth": "symmetric"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(settings):
    with pytest.raises(sw.ParameterError, match=next(iter(settings))):
        sw.BoostRegressor(**settings).fit(X, Y)


def test_an_unknown_parameter_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"'subsampel'\. Did you mean 'subsample'"):
        sw.BoostRegressor(subsampel=0.5)
    with pytest.raises(ValueError, match="subsampel"):
        sw.BoostRegressor().set_params(subsampel=0.5)


def test_a_parameter_without_effect_is_reported():
    with pytest.warns(UserWarning, match="max_bins has no effect"):
        sw.BoostRegressor(n_estimators=1, splits="exact", max_bins=9).fit(X, Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, spoilt(Y, np.nan)), "y must be finite.*row 7 is NaN"),
        ((X, spoilt(Y, np.inf)), "y must be finite.*row 7 is inf"),
        ((X, spoilt(Y, None)), "row 7 is NaN or missing"),
        ((X, spoilt(Y, "n/a")), "y mixes types.*'n/a' in row 7"),
        ((X, Y[1:]), "y must hold one value for each of the 40 rows"),
        ((X, Y, spoilt(Y * 0 + 1, -1.0)), "sample_weight must be zero or more, but row 7"),
        ((X, Y, spoilt(Y * 0 + 1, np.nan)), "sample_weight.*row 7"),
        ((X, Y, Y * 0), "sample_weight is zero in every row"),
        ((X, Y, [1, 2]), "sample_weight must hold one value"),
        ((X[:0], Y[:0]), "X is empty"),
        ((X[:, :0], Y), "X is empty"),
        ((X[:, 0], Y), "X must be a table"),
        (([[1, 2], [3]], [1, 2]), "rows of X differ"),
        ((X * 1j, Y), "complex"),
        ((FRAME.assign(size=spoilt(X[:, 0], "?")), Y), "'size' mixes types.*row 7"),
        ((FRAME.assign(tags=[["a"]] * 40), Y), "column 'tags'"),
        ((FRAME.set_axis(["a", "a"], axis=1), Y), "more than one column named 'a'"),
        ((pl.from_pandas(FRAME).lazy(), "absent"), "y names 'absent'"),
        ((FRAME, Y, None, (FRAME[["size"]], Y)), "eval_set 0.*'town'"),
        ((X, Y, None, X), "eval_set must be"),
    ],
)
def test_bad_data_is_named_and_leaves_the_old_model(arguments, message):
    model = sw.BoostRegressor(n_estimators=2).fit(X, Y)
    before = model.predict(X)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*arguments)
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 40, "only one class, 'a'"),
        (spoilt(["a", "b"] * 20, None), "row 7"),
        (Y, "continuous"),
    ],
)
def test_bad_labels_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        sw.BoostClassifier().fit(X, y)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FRAME[["size"]], "lacks 1 of the training columns: 'town'"),
        (FRAME.astype(str), "'size' held numbers in training, but holds text"),
        (FRAME.assign(town=1), "'town' held categories"),
        (FRAME.assign(size=pd.Timestamp(0)), "'size' held numbers in training, but holds dates"),
        (X, "X has 4 features"),
    ],
)
def test_a_missing_or_retyped_column_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        sw.BoostRegressor(n_estimators=2).fit(FRAME, Y).predict(table)


def test_an_unfitted_model_says_so(tmp_path):
    with pytest.raises(NotFittedError):
        sw.BoostRegressor().predict(X)
    with pytest.raises(NotFittedError):
        sw.BoostRegressor().save(tmp_path / "model.slope")


def test_a_diverging_fit_is_refused():
    with pytest.raises(ValueError, match="learning_rate"):
        sw.BoostRegressor(n_estimators=500, learning_rate=1e6).fit(X, Y)
