"""Callbacks, and fits that resume."""

import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from samples import mixed, smooth

import slopewood as sw
from slopewood.boosting.checkpoint import Folder
from slopewood.formats import files

TABLE, Y = mixed()


def worst(y, prediction):
    return np.abs(y - prediction).max()


def fail_at(n_calls, seen):
    def callback(round_):
        seen.append(round_.index)
        if len(seen) == n_calls:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize(
    "settings",
    [
        {"subsample": 0.6, "colsample_bynode": 0.5, "linear_leaves": True},
        {"booster": "dart", "drop_rate": 0.3},
        {"booster": "linear"},
        {"extrapolate": "date", "loss": "absolute"},
        {"early_stopping_rounds": 20, "target_statistics": True},
        {"n_estimators": "auto"},
        {"loss": lambda y, f: (f - y, 1), "early_stopping_rounds": 20, "metric": ["auto", worst]},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_an_interrupted_fit_resumes_to_the_identical_model(settings, tmp_path):
    settings, calls, later = {"n_estimators": 40} | settings, [], []
    whole = sw.BoostRegressor(callbacks=fail_at(0, calls), **settings).fit(TABLE, Y)
    model = sw.BoostRegressor(checkpoint=tmp_path, checkpoint_every=7, **settings)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=fail_at(len(calls) - 15, [])).fit(TABLE, Y)
    model.set_params(callbacks=fail_at(0, later)).fit(TABLE, Y)
    np.testing.assert_array_equal(model.predict(TABLE), whole.predict(TABLE))
    assert model.evals_result_ == whole.evals_result_
    assert 15 < len(later) <= 15 + 7
    assert not list(tmp_path.iterdir())


def test_a_killed_process_leaves_a_checkpoint_that_only_the_same_fit_uses(tmp_path):
    X, y = smooth()
    np.savez(tmp_path / "rows.npz", X=X, y=y)
    script = (
        "import os, numpy, slopewood; slopewood.BoostRegressor(n_estimators=30, checkpoint='kept', "
        "callbacks=lambda at: at.index == 25 and os._exit(9)).fit(**numpy.load('rows.npz'))"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    for target, first_round in (-y, 0), (y, 20):
        model, seen = sw.BoostRegressor(n_estimators=30), []
        expected = model.fit(X, target).predict(X)
        model.set_params(checkpoint=tmp_path / "kept", callbacks=fail_at(0, seen)).fit(X, target)
        assert seen[0] == first_round
        np.testing.assert_array_equal(model.predict(X), expected)


def constant_rate(round_, rate):
    return rate


def captured_rate(rate):
    return lambda _: rate


@dataclass
class Rate:
    rate: float

    def __call__(self, round_):
        return self.rate


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("learning_rate", lambda _: 0.01, lambda _: 0.3),
        ("learning_rate", captured_rate(0.01), captured_rate(0.3)),
        ("learning_rate", partial(constant_rate, rate=0.01), partial(constant_rate, rate=0.3)),
        ("learning_rate", Rate(0.01), Rate(0.3)),
        ("loss", lambda y, f: (f - y, 1), lambda y, f: (np.sign(f - y), 1)),
        ("loss", sw.CustomLoss(lambda y, f: (f - y, 1)), sw.CustomLoss(lambda y, f: (f - y, 2))),
    ],
    ids=["constant", "closure", "partial", "object", "loss", "CustomLoss"],
)
def test_only_the_same_function_resumes_a_checkpoint(name, first, second, tmp_path):
    model = sw.BoostRegressor(n_estimators=20, checkpoint=tmp_path, **{name: first})
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=fail_at(15, [])).fit(TABLE, Y)
    for function, first_round in (second, 0), (first, 10):
        seen = []
        model.set_params(callbacks=fail_at(0, seen), **{name: function}).fit(TABLE, Y)
        expected = sw.BoostRegressor(n_estimators=20, **{name: function}).fit(TABLE, Y)
        np.testing.assert_array_equal(model.predict(TABLE), expected.predict(TABLE))
        assert seen[0] == first_round


SETTINGS = np.ones(len(Y))
READERS = {
    "loss": {"loss": lambda y, f: (SETTINGS * (f - y), 1)},
    "Hessian": {"loss": lambda y, f: (f - y, SETTINGS)},
    "baseline": {
        "loss": sw.CustomLoss(lambda y, f: (f - y, 1), baseline=lambda y, _: SETTINGS[7]),
    },
    "metric": {"metric": lambda y, p: np.mean(SETTINGS * (y - p) ** 2)},
    "later loss": {"loss": lambda y, f: ((f - y) * (SETTINGS if np.ptp(f) else 1), 1)},
    "later rate": {"learning_rate": lambda round_: 0.1 * SETTINGS[round_]},
}


@pytest.mark.parametrize("name", READERS)
def test_a_checkpoint_is_not_resumed_once_an_array_that_a_function_reads_has_changed(
    name, tmp_path, recwarn
):
    SETTINGS[:], seen, validation = 1, [], {"eval_set": (TABLE, Y)}
    model = sw.BoostRegressor(n_estimators=20, checkpoint=tmp_path, **READERS[name])
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=fail_at(15, [])).fit(TABLE, Y, **validation)
    SETTINGS[7] = 1.5
    model.set_params(callbacks=fail_at(0, seen)).fit(TABLE, Y, **validation)
    expected = sw.BoostRegressor(n_estimators=20, **READERS[name]).fit(TABLE, Y, **validation)
    assert seen[0] == 0
    assert model.evals_result_ == expected.evals_result_
    assert any("starts again" in str(w.message) for w in recwarn) == name.startswith("later")


def test_a_refresh_does_not_resume_a_fit(tmp_path):
    X, y = smooth()
    model = sw.BoostRegressor(n_estimators=20).fit(X, X[:, 3])
    expected = model.refresh(X, y).predict(X)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=tmp_path, callbacks=fail_at(15, [])).fit(X, y)
    np.testing.assert_array_equal(model.refresh(X, y).predict(X), expected)


@pytest.mark.parametrize("suffix", [".checkpoint", ".rounds"])
def test_a_damaged_checkpoint_is_named(tmp_path, suffix):
    model = sw.BoostRegressor(n_estimators=20, checkpoint=tmp_path, callbacks=fail_at(15, []))
    with pytest.raises(KeyboardInterrupt):
        model.fit(TABLE, Y)
    (path,) = tmp_path.glob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match=f"{path.stem}.checkpoint is damaged"):
        model.fit(TABLE, Y)


def test_a_kill_between_the_log_and_the_head_loses_only_that_save(tmp_path, monkeypatch):
    model, seen = sw.BoostRegressor(n_estimators=40, checkpoint=tmp_path), []
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=fail_at(15, [])).fit(TABLE, Y)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write", None)
        with pytest.raises(TypeError):
            model.set_params(callbacks=None).fit(TABLE, Y)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=fail_at(25, seen)).fit(TABLE, Y)
    model.set_params(callbacks=fail_at(0, seen)).fit(TABLE, Y)
    assert seen == [*range(10, 35), *range(30, 40)]
    expected = sw.BoostRegressor(n_estimators=40).fit(TABLE, Y)
    np.testing.assert_array_equal(model.predict(TABLE), expected.predict(TABLE))


def test_a_save_writes_no_more_as_the_model_grows(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        Folder, "write", lambda _, name, head, at, entry: sizes.append(len(head + entry))
    )
    model = sw.BoostRegressor(n_estimators=300, max_depth=2, checkpoint=tmp_path)
    model.fit(TABLE, Y, eval_set=(TABLE, Y))
    assert len(sizes) == 30
    assert max(sizes) < 1.1 * sizes[0]


def test_a_callback_sees_the_scores_and_may_stop_the_fit():
    model = sw.BoostRegressor(n_estimators=99, callbacks=lambda at: at.scores[0]["rmse"] < 1)
    scores = model.fit(TABLE, Y, eval_set=(TABLE, Y)).evals_result_[0]["rmse"]
    assert scores[-1] < 1 < scores[-2]
    assert model.n_estimators_ == len(scores)
