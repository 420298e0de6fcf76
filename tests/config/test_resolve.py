"""From an estimator's parameters to the frozen configuration."""

import inspect
from dataclasses import FrozenInstanceError, fields

import numpy as np
import pytest
from samples import smooth

import slopewood as sw
from slopewood.config.declaration import is_allowed
from slopewood.config.resolve import Config
from slopewood.estimators.base import config_of
from slopewood.estimators.classes import KINDS

DECIDED_LATER = {"n_estimators", "metric", "huber_delta", "aft_scale", "pairs", "verbose"}
DECIDED_LATER |= {"text_features"}


@pytest.mark.parametrize("kind", KINDS.values())
def test_every_default_is_allowed_as_fit_does_not_check_it(kind):
    assert [
        one.name for one in fields(kind._params_class) if not is_allowed(one, one.default)
    ] == []


@pytest.mark.parametrize("kind", KINDS.values())
def test_auto_remains_only_where_the_data_decide(kind):
    config = config_of(kind())
    assert {
        one.name for one in fields(config) if getattr(config, one.name) == "auto"
    } == DECIDED_LATER
    with pytest.raises(FrozenInstanceError):
        config.max_depth = 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"learning_rate": 0.1, "max_depth": 6, "max_leaves": None, "max_bins": 255}),
        ({"growth": "leafwise"}, {"max_depth": None, "max_leaves": 31}),
        ({"growth": "leafwise", "max_leaves": None}, {"max_depth": None, "max_leaves": None}),
        ({"max_leaves": 100}, {"max_depth": None, "max_leaves": 100}),
        ({"growth": "symmetric", "max_leaves": 100}, {"max_depth": 16}),
        ({"booster": "linear"}, {"learning_rate": 0.5, "target_statistics": True}),
    ],
    ids=str,
)
def test_auto_stands_for_the_documented_values(settings, expected):
    config = Config.of(**settings)
    assert {name: getattr(config, name) for name in expected} == expected


def test_a_setting_is_fixed_even_if_it_equals_what_auto_stands_for():
    config = Config.of(learning_rate=0.1, validation_fraction=0.2, reg_lambda="auto")
    candidate = config.with_defaults(learning_rate=0.3, reg_lambda=3.0)
    assert (candidate.learning_rate, candidate.reg_lambda) == (0.1, 3.0)
    assert config.with_settings(learning_rate=0.3).learning_rate == 0.3
    assert (config.holdout_fraction(0.05), Config.of().holdout_fraction(0.05)) == (0.2, 0.05)


def test_a_numpy_integer_gives_the_model_of_the_same_int():
    X, y = smooth(300, noise=0.3)
    models = [sw.BoostRegressor(effort="fast", max_depth=kind(2)) for kind in (int, np.int64)]
    np.testing.assert_array_equal(*(model.fit(X, y).predict(X) for model in models))


@pytest.mark.parametrize("kind", KINDS.values())
def test_the_constructor_and_the_docstring_list_every_parameter(kind):
    defaults = {name: one.default for name, one in inspect.signature(kind).parameters.items()}
    assert defaults == vars(kind())
    assert all(kind.__doc__.count(f"\n{name} : ") == 1 for name in defaults)


@pytest.mark.parametrize(
    ("kind", "name"), [(sw.AdditiveRegressor, "max_depth"), (sw.BoostDistribution, "effort")]
)
def test_an_estimator_refuses_a_parameter_that_only_others_take(kind, name):
    with pytest.raises(sw.ParameterError, match=f"unknown parameter '{name}'"):
        kind(**{name: 1})
