"""Settings from other libraries, and misspelt ones, are refused together with the right advice."""

import re

import pytest
from samples import smooth

import slopewood as sw
from slopewood.config.names import RENAMED, REPLACED
from slopewood.estimators.classes import KINDS

X, Y = smooth(50)


def refusal(function, *arguments, **settings):
    with pytest.raises(sw.ParameterError) as caught:
        function(*arguments, **settings)
    return str(caught.value)


@pytest.mark.parametrize("function", [sw.BoostRegressor, sw.BoostRegressor().set_params])
def test_all_unknown_parameters_are_listed(function):
    assert refusal(function, num_leaves=9, max_depth=3, subsampel=1, zzz=0).splitlines() == [
        "3 settings cannot be used:",
        "- 'num_leaves' is another library's parameter; use max_leaves.",
        "- unknown parameter 'subsampel'. Did you mean 'subsample'?",
        "- unknown parameter 'zzz'.",
    ]


def test_all_bad_values_are_listed():
    text = refusal(sw.BoostRegressor(max_depth=-1, verbose=-1, loss="l2").fit, X, Y)
    assert sorted(re.findall(r"^- (\w+) must be", text, re.M)) == ["loss", "max_depth", "verbose"]


def test_all_unknown_arguments_of_fit_are_listed():
    names = "eval_metric", "callbacks", "init_score", "eval_sample_weight", "sample_weights"
    assert refusal(sw.BoostRegressor().fit, X, Y, **dict.fromkeys(names)).splitlines()[1:] == [
        "- fit has no argument 'eval_metric'. Give BoostRegressor the parameter metric.",
        "- fit has no argument 'callbacks'. Give BoostRegressor the parameter callbacks.",
        "- fit has no argument 'init_score'. Use start_margin.",
        "- fit has no argument 'eval_sample_weight'. Use eval_set=(X, y, sample_weight).",
        "- fit has no argument 'sample_weights'. Did you mean 'sample_weight'?",
    ]


@pytest.mark.parametrize(
    ("loss", "ours"), [("quantile", "quantile"), ("huber", "huber_delta"), ("squared", "reg_alpha")]
)
def test_the_advice_for_alpha_follows_the_loss(loss, ours):
    advice = f"'alpha' is another library's parameter; use {ours}."
    assert refusal(sw.BoostRegressor, alpha=0.9, loss=loss) == advice
    assert advice in refusal(sw.BoostRegressor, alpha=0.9, objective=loss)
    assert refusal(sw.BoostRegressor(loss=loss).set_params, alpha=0.9) == advice


@pytest.mark.parametrize("kind", KINDS.values())
def test_no_advice_leads_to_a_parameter_that_the_estimator_lacks(kind):
    everyones = {name for other in KINDS.values() for name in other().get_params()}
    lacked = everyones - kind().get_params().keys()
    for name in {*" ".join((RENAMED | REPLACED).values()).split(), *lacked}:
        text = refusal(kind, **{name: 1})
        assert not lacked & {*re.findall(r"; use (\w+)", text)}
        assert "Did you mean" not in text


@pytest.mark.parametrize("name", ["max_cat_threshold", "cat_smooth", "subsample_for_bin"])
def test_a_peers_parameter_is_not_taken_for_one_that_looks_like_it(name):
    assert not re.search(r"Did you mean|use \w+\.", refusal(sw.BoostRegressor, **{name: 5}))
