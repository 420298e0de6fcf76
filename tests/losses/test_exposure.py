"""Offset and exposure columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_predict

import slopewood as sw

RNG = np.random.default_rng(0)
POLICIES = pd.DataFrame({"age": RNG.uniform(18, 80, 4000), "years": RNG.uniform(0.05, 3, 4000)})
CLAIMS = RNG.poisson(POLICIES["years"] * np.where(POLICIES["age"] < 30, 0.8, 0.2))
COUNTS = {"loss": "poisson", "n_estimators": 100, "max_depth": 2}


@pytest.mark.parametrize("n_estimators", [40, "auto"])
def test_predictions_are_proportional_to_exposure_also_after_loading(n_estimators, tmp_path):
    model = sw.BoostRegressor(loss="poisson", exposure="years", n_estimators=n_estimators)
    model.fit(POLICIES, CLAIMS).save(tmp_path / "claims.slope")
    year, others = (
        sw.load(tmp_path / "claims.slope").predict(POLICIES.assign(years=years))
        for years in (1, np.arange(4000))
    )
    np.testing.assert_allclose(others, year * np.arange(4000))
    assert year[POLICIES["age"] < 29].mean() == pytest.approx(0.8, rel=0.1)


def test_exposure_is_an_offset_of_its_logarithm():
    logged = POLICIES.assign(years=np.log(POLICIES["years"]))
    by_offset = sw.BoostRegressor(offset="years", **COUNTS).fit(logged, CLAIMS).predict(logged)
    by_exposure = sw.BoostRegressor(exposure="years", **COUNTS).fit(POLICIES, CLAIMS)
    np.testing.assert_allclose(by_exposure.predict(POLICIES), by_offset)


def test_an_offset_is_the_same_as_boosting_the_rest():
    model, ages = sw.BoostRegressor(n_estimators=5), POLICIES[["age"]]
    rest = model.fit(ages, CLAIMS - POLICIES["years"]).predict(ages)
    found = model.set_params(offset="years").fit(POLICIES, CLAIMS).predict(POLICIES)
    np.testing.assert_allclose(found, rest + POLICIES["years"])


def test_cross_validation_keeps_the_exposure():
    model = sw.BoostRegressor(exposure="years", **COUNTS)
    ours = sw.cross_validate(model, POLICIES, CLAIMS).predictions
    for predicted in ours, cross_val_predict(model, POLICIES, CLAIMS):
        assert predicted.sum() == pytest.approx(CLAIMS.sum(), rel=0.02)


@pytest.mark.parametrize(
    ("years", "message"),
    [
        (-1, "'years' must be zero or more, but row 7"),
        (np.nan, "'years' must be finite, but row 7"),
    ],
)
def test_a_bad_exposure_is_named_in_fitting_and_predicting(years, message):
    model = sw.BoostRegressor(exposure="years", **COUNTS).fit(POLICIES, CLAIMS)
    spoilt = POLICIES.assign(years=POLICIES["years"].mask(POLICIES.index == 7, years))
    with pytest.raises(ValueError, match=message):
        model.fit(spoilt, CLAIMS)
    with pytest.raises(ValueError, match=message):
        model.predict(spoilt)


def test_exposure_without_meaning_is_refused():
    with pytest.raises(ValueError, match="exposure needs loss='poisson'"):
        sw.BoostRegressor(exposure="years").fit(POLICIES, CLAIMS)
    with pytest.raises(ValueError, match="where exposure is 0, y must be 0"):
        sw.BoostRegressor(exposure="years", **COUNTS).fit(POLICIES.assign(years=0), CLAIMS)
