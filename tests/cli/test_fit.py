"""`fit` and `evaluate`."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli.shell import houses
from sklearn import metrics

import slopewood as sw
from slopewood.cli import fit as fitting
from slopewood.cli.settings import ESTIMATORS

FIT = "fit t.csv -o m.slope --n-estimators 5"
TABLE = houses(120)


def write(**columns):
    TABLE.with_columns(**{k: pl.Series(np.resize(v, 120)) for k, v in columns.items()}).write_csv(
        "t.csv"
    )


def test_every_parameter_that_text_can_hold_has_a_flag(shell):
    listed = set(re.findall(r"--([a-z-]+)", shell("fit --help").replace("-\n", "")))
    declared = {
        item.name.replace("_", "-") for kind in ESTIMATORS.values() for item in fields(kind)
    }
    assert declared - listed == {"callbacks", "warm-start", "updatable"}


def test_flags_become_the_parameters_that_python_takes(shell):
    write()
    shell(
        f"{FIT} --target PRICE --drop zip_code --max-depth none --max-leaves 4 --linear-leaves "
        "--no-linear-guard --loss quantile --quantile 0.1,0.9 --learning-rate 1e-1 "
        "--interaction-constraints area,Tax --interaction-constraints city "
        "--feature-weights area=2 --feature-weights tax=0.5 --colsample 0.9 "
        """--linear-features '["area", "tax"]'"""
    )
    expected = sw.BoostRegressor(
        n_estimators=5,
        max_depth=None,
        max_leaves=4,
        linear_leaves=True,
        linear_guard=False,
        loss="quantile",
        quantile=[0.1, 0.9],
        learning_rate=0.1,
        interaction_constraints=[["area", "tax"], ["city"]],
        feature_weights={"area": 2, "tax": 0.5},
        colsample=0.9,
        linear_features=["area", "tax"],
    ).fit(TABLE.drop("price", "zip_code"), TABLE["price"])
    assert sw.load("m.slope").get_params() == expected.get_params()
    found = shell.table("predict m.slope t.csv")
    assert found.columns == ["prediction_0.1", "prediction_0.9"]
    np.testing.assert_array_equal(found, expected.predict(TABLE))


@pytest.mark.parametrize(
    ("y", "flags", "task"),
    [
        (["cheap", "dear"], "", "classification"),
        ([True, False], "--class-weight true=3", "classification"),
        ([2, 4], "--class-weight 2=3", "classification"),
        ([0, 1, 2], "", "classification"),
        ([0, 1, 2], "--task regression", "regression"),
        ([0, 1, 2], "--loss poisson", "regression"),
        ([0] * 20 + [1] * 7 + [2, 2, 3], "", "regression"),
        ([3, 4, 5, 6], "", "regression"),
        ([0.5, 1.5], "", "regression"),
        ([0, 1, 2], "--group zip_code", "ranking"),
        (["cheap", "dear"], "--group tax", "classification"),
        ([3, 9, 20], "--event garden", "survival"),
        ([3.5, 9, 20], "--distribution gamma", "distribution"),
        ([3.5, 9, 20], "--additive --n-bags 1 --pairs area,tax", "regression"),
    ],
)
def test_the_task_is_inferred_and_told_and_remembered(shell, y, flags, task):
    write(y=y)
    result = shell.json(f"{FIT} --target y {flags}")
    assert result["task"] == task
    assert f"Task: {task}" in shell.errors
    assert shell.json("evaluate m.slope t.csv")["scores"].keys() == result["scores"].keys()


def test_max_bytes_counts_all_that_the_file_holds(shell):
    write()
    shell(f"{FIT} --target price --linear-leaves --max-bytes 1500 --missing unknown")
    assert 1200 < Path("m.slope").stat().st_size <= 1500
    assert sw.load("m.slope").max_bytes == 1500


def test_scores_are_of_rows_that_the_trial_did_not_see(shell):
    write(y=np.random.default_rng(0).normal(size=120))
    result = shell.json(f"{FIT} --target y --learning-rate 1 --holdout 0.5")
    assert result["scored_rows"] == 60
    assert result["scores"]["rmse"] > result["baseline"]["rmse"]
    assert shell.json("evaluate m.slope t.csv")["scores"]["rmse"] < 0.5


@pytest.mark.parametrize("flag", ["--validation-time sold", "--validation-group zip_code"])
def test_the_trial_holds_out_the_latest_rows_or_whole_groups(shell, monkeypatch, flag):
    write()
    fitted, fit = [], fitting._fit
    monkeypatch.setattr(fitting, "_fit", lambda *a, **k: fitted.append(a[1].frame) or fit(*a, **k))
    shell(f"{FIT} --target price --early-stopping-rounds 2 {flag}")
    trial, held = fitted[0], fitted[1].join(fitted[0], on="price", how="anti")
    assert held.height
    if "time" in flag:
        assert trial["sold"].max() < held["sold"].min()
    else:
        assert not {*trial["zip_code"]} & {*held["zip_code"]}


def test_regression_scores_match_scikit_learn(shell):
    write(w=[1, 2, 3])
    new = houses(50, seed=1).with_columns(w=pl.int_range(50) + 1)
    new.write_csv("new.csv")
    tested = shell.json(f"{FIT} --target price --weight w --test new.csv")
    result = shell.json("evaluate m.slope new.csv --metric mape")
    y, weight, predicted = new["price"], new["w"], sw.load("m.slope").predict(new)
    for metric, measure in (
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("mape", metrics.mean_absolute_percentage_error),
    ):
        constants = [np.average(y, weights=weight), *y]  # one of these is the best
        best = min(measure(y, np.full(50, value), sample_weight=weight) for value in constants)
        for found in [result] if metric == "mape" else [result, tested]:
            assert found["scores"][metric] == pytest.approx(
                measure(y, predicted, sample_weight=weight)
            )
            assert found["baseline"][metric] == pytest.approx(best)
    unweighted = shell.json("evaluate m.slope new.csv --weight ''")["scores"]["mae"]
    assert unweighted == pytest.approx(metrics.mean_absolute_error(y, predicted))


@pytest.mark.parametrize(
    "flags", ["--loss absolute", "--loss gamma", "--distribution normal", "--target tax"]
)
def test_each_metric_has_its_own_best_constant(shell, flags):
    write()
    baseline = shell.json(f"{FIT} --target price --test t.csv {flags}")["baseline"]
    y = TABLE.select("price", *(["tax"] if "tax" in flags else [])).to_numpy()
    assert baseline["mae"] == pytest.approx(np.abs(y - np.median(y, axis=0)).mean())
    assert baseline["rmse"] == pytest.approx(np.sqrt(y.var(axis=0).mean()))


def test_the_baseline_of_a_model_with_exposure_is_a_constant_rate(shell):
    write()
    flags = "--target price --loss poisson --exposure tax --test t.csv"
    y, exposure = TABLE["price"].to_numpy(), TABLE["tax"].to_numpy()
    best = min(np.abs(y - rate * exposure).mean() for rate in y / exposure)
    assert shell.json(f"{FIT} {flags}")["baseline"]["mae"] == pytest.approx(best)


def test_class_weights_do_not_distort_the_scores(shell):
    y = np.where(TABLE["price"] > TABLE["price"].quantile(0.8), "dear", "cheap")
    write(y=y)
    shell(f"{FIT} --target y --drop price --class-weight balanced")
    result, model = shell.json("evaluate m.slope t.csv"), sw.load("m.slope")
    chances = model.predict_proba(TABLE)
    assert result["scores"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, model.predict(TABLE)),
            "auc": metrics.roc_auc_score(y, chances[:, 1]),
            "logloss": metrics.log_loss(y, chances),
        }
    )
    assert result["baseline"]["accuracy"] == pytest.approx(np.mean(y == "cheap"))


def test_only_a_survival_model_is_scored_with_events(shell, prices):
    write()
    assert "not a survival model" in shell.mistake(f"evaluate {prices} t.csv --event garden")


def test_columns_named_lower_and_upper_are_intervals_of_time(shell):
    write(lower=TABLE["tax"], upper=2 * TABLE["tax"])
    shell(f"{FIT} --task survival --loss aft --target lower --target upper")
    y = {"lower": TABLE["tax"].to_numpy(), "upper": 2 * TABLE["tax"].to_numpy()}
    expected = sw.BoostSurvival(loss="aft", n_estimators=5).fit(TABLE, y).predict(TABLE)
    np.testing.assert_array_equal(shell.table("predict m.slope t.csv")["prediction"], expected)


def test_an_undefined_score_is_null_in_json(shell):
    write(y=["a", "b"])
    shell(f"{FIT} --target y")
    write(y=["a"])
    assert shell.json("evaluate m.slope t.csv")["scores"]["auc"] is None


def test_rows_without_a_target_are_left_out_only_on_request(shell):
    write()
    assert "first in row 6" in shell.mistake(f"{FIT} --target area")
    assert shell.json(f"{FIT} --target area --drop-unlabelled")["rows"] == TABLE["area"].count()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--target"),
        ("--target prise", "Did you mean 'price'"),
        ("--target sold", "numbers or classes"),
        ("--target price --weight price", "two roles"),
        ("--target price --subsample 80", "--subsample must be a number above 0 and at most 1"),
        ("--target price --max-dept 3", "--max-depth"),
        ("--target price --num-leaves 3", "use --max-leaves"),
        ("--target price --drop-rate 0.5", "--drop-rate needs --booster dart"),
        ("--target price --metric auc", "got 'auc'"),
        ("--target price --monotone-constraints aria=1", "Did you mean 'area'"),
        ("--target price --task regression --class-weight balanced", "no meaning for regression"),
        ("--target price --task ranking", "--group"),
        (
            "--target tax --target price --task survival",
            "the event in the target 'tax' and 'price' must be 0 or 1",
        ),
        ("--target price --n-bags 2", "--n-bags needs --additive"),
        ("--target price --additive --subsample 0.5", "no meaning with --additive"),
        ("--target price --monotone-constraints area=2", "must be -1, 0 or 1"),
        ("--target price --holdout 1", "--holdout"),
        ("--target price --sheet Data", "--sheet has no meaning"),
        ("--target price --skip-row 500", "--skip-row 500"),
        ("--target price -o absent/m.slope", "no such folder"),
        ("--target price -o t.csv", "would replace t.csv"),
        ("--target price --report m.slope", "would replace m.slope"),
        ("--target change --loss poisson", f"row {(TABLE['change'] < 0).arg_max() + 2} is -"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_the_old_model(shell, flags, message):
    write()
    Path("m.slope").write_text("old")
    assert message in shell.mistake(f"{FIT} {flags}")
    assert Path("m.slope").read_text() == "old"


def test_a_model_file_that_was_not_named_is_never_replaced(shell):
    write()
    shell("fit t.csv --target price --n-estimators 1")
    assert "t.slope exists" in shell.mistake("fit t.csv --target price")


def test_scores_are_honest_about_copies_and_dates_and_say_so(shell):
    noise = pl.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), schema=[*"abcy"])
    pl.concat([noise, noise]).write_csv("twice.csv")
    result = shell.json("fit twice.csv --target y --n-estimators 50")
    assert result["scores"]["rmse"] > 0.9
    assert "600 rows are repeated" in result["held_out"]
    houses(200).sort("sold").write_csv("dated.csv")
    printed = shell("fit dated.csv --target price --n-estimators 5")
    assert "Held out: the latest rows, because the table is in order of 'sold'." in printed
