"""Fits on a cluster of separate processes, with one process as the oracle."""

import json
import os
import signal
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from samples import mixed, panel, relative_error, reviews, smooth

import slopewood as sw
from slopewood.cli import main
from slopewood.distributed import monitor
from slopewood.uncertainty import conformal

TABLE, Y = mixed(1500)
RNG = np.random.default_rng(5)
WEIGHT, QUERY = RNG.integers(0, 4, len(Y)) * 1.0, RNG.integers(90, size=len(Y))
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y, [0.5, 2])]


def partitioned(table, stops):
    """A Dask frame whose partitions end at `stops`."""
    parts = [table.iloc[a:b] for a, b in zip([0, *stops], [*stops, len(table)], strict=True)]
    return from_parts(parts)


def from_parts(parts, example=None):
    empty = (parts[0] if example is None else example).iloc[:0]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed([*map(dask.delayed, parts)], empty, verify_meta=False)


def fit_both_ways(kind, settings, y=Y, stops=(100, 100, 700, 1100), table=TABLE, **rows):
    settings = {"n_estimators": 5, "max_depth": 3} | settings
    frame = partitioned(table.assign(y=y, **rows), stops)
    on_cluster = kind(**settings).fit(frame, "y", **{name: name for name in rows})
    return on_cluster, kind(**settings).fit(table, y, **rows)


def assert_same(on_cluster, alone, table=TABLE):
    ours, theirs = on_cluster.model_.ensemble, alone.model_.ensemble
    assert len(theirs.nodes) > 3 * theirs.n_trees
    assert on_cluster.model_.schema.encoded == alone.model_.schema.encoded
    for field in "left", "column", "threshold", "missing_left", "n_rows":
        np.testing.assert_array_equal(ours.nodes[field], theirs.nodes[field])
    np.testing.assert_allclose(
        on_cluster.predict_margin(table), alone.predict_margin(table), atol=1e-7
    )


def logged_ranks(client):
    """Each worker logs its rank at the end of a fit."""
    return [event["rank"] for _, event in client.get_events("slopewood")]


@pytest.mark.parametrize("n_workers", [1, 2, 3])
def test_any_number_of_workers_grows_the_trees_of_one_process(client, n_workers):
    """There are more rows than in the sample that bin edges come from."""
    X, y = smooth(90_000, noise=0.3)
    X[:, 3] = X[:, 3].round(1)
    arrays = da.from_array(X, (len(X) // n_workers, 2)), da.from_array(y, 7000)
    n_earlier = len(logged_ranks(client))
    assert_same(*(sw.BoostRegressor(n_estimators=8).fit(*rows) for rows in (arrays, (X, y))), X)
    assert sorted(logged_ranks(client)[n_earlier:]) == [*range(n_workers)]


@pytest.mark.parametrize("store", [lambda X: X[::-1].copy()[::-1], lambda X: X.astype(int)])
def test_one_worker_may_hold_its_block_in_another_layout_or_type(client, store):
    X, y = smooth(900)
    X = (50 * X).round()
    blocks = da.from_array(X, (300, 4)).map_blocks(
        lambda block, block_id: store(block) if block_id[0] == 1 else block, meta=X[:0]
    )
    on_cluster = sw.BoostRegressor(n_estimators=3).fit(blocks, da.from_array(y))
    assert_same(on_cluster, sw.BoostRegressor(n_estimators=3).fit(X, y), X)


def test_weighted_bin_edges_do_not_depend_on_the_partitions(client):
    X, y = smooth(80_000, noise=0.3)
    weight = np.random.default_rng(6).exponential(size=len(y))
    table = pd.DataFrame(X).add_prefix("x")
    models = fit_both_ways(sw.BoostRegressor, {}, y, (9, 50_000), table, sample_weight=weight)
    assert_same(*models, table)


def test_a_cluster_keeps_to_a_size_budget(client, tmp_path):
    settings = {"linear_leaves": True, "target_statistics": True, "max_bytes": 1500}
    on_cluster, alone = fit_both_ways(sw.BoostRegressor, settings, sample_weight=WEIGHT)
    on_cluster.save(tmp_path / "model.slope")
    assert (tmp_path / "model.slope").stat().st_size <= 1500
    assert relative_error(on_cluster.predict(TABLE), alone.predict(TABLE)) < 0.2


SETTINGS = [
    {"growth": "leafwise", "max_leaves": 9, "max_depth": None},
    {"growth": "symmetric", "extra_trees": True},
    {"linear_leaves": True},
    {"linear_leaves": True, "monotone_constraints": {"size": 1}},
    {"interaction_constraints": [["size", "shop"], ["depth", "colour"]], "path_smooth": 5},
    {"subsample": 0.6, "colsample": 0.7, "min_samples_leaf": 20},
    {"subsample": 0.5, "sampling": "gradient"},
    {"booster": "dart", "drop_rate": 0.5},
    {"loss": "huber"},
    {"loss": "quantile", "quantile": [0.2, 0.7]},
    {"early_stopping_rounds": 2, "n_estimators": 40, "learning_rate": 0.7},
    {"early_stopping_rounds": 2, "validation_time": True, "metric": "mae"},
    {"early_stopping_rounds": 2, "validation_group": "shop"},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("rows", [{}, {"sample_weight": WEIGHT}], ids=["even", "weighted"])
def test_each_setting_gives_the_trees_of_one_process(client, settings, rows):
    assert_same(*fit_both_ways(sw.BoostRegressor, settings, **rows))


@pytest.mark.parametrize("settings", [{}, {"vector_leaves": True, "class_weight": "balanced"}])
def test_partitions_may_each_hold_one_class(client, settings):
    order = np.argsort(Y)
    stops = np.flatnonzero(LABELS[order][1:] != LABELS[order][:-1]) + 1
    on_cluster, alone = fit_both_ways(
        sw.BoostClassifier, settings, LABELS[order], stops, TABLE.iloc[order]
    )
    assert on_cluster.classes_.tolist() == alone.classes_.tolist()
    assert_same(on_cluster, alone)


def test_queries_that_span_partitions_are_kept_whole(client):
    relevance = np.digitize(Y, [0, 1, 2])
    settings = {"early_stopping_rounds": 3, "subsample": 0.7, "sampling": "group"}
    on_cluster, alone = fit_both_ways(sw.BoostRanker, settings, relevance, group=QUERY)
    assert_same(on_cluster, alone)
    np.testing.assert_allclose(on_cluster.evals_result_[0]["ndcg"], alone.evals_result_[0]["ndcg"])


def test_an_eval_set_is_scored_over_all_workers_though_some_hold_none_of_it(client):
    table, y = mixed(300, seed=1)
    settings = {"n_estimators": 4, "metric": ["auc", "logloss"]}
    train, valid = (
        partitioned(TABLE.assign(y=Y > 1), (500, 900)),
        partitioned(table.assign(y=y > 1), (100,)),
    )
    on_cluster = sw.BoostClassifier(**settings).fit(train, "y", eval_set=(valid, "y"))
    alone = sw.BoostClassifier(**settings).fit(TABLE, Y > 1, eval_set=(table, y > 1))
    for name, scores in alone.evals_result_[0].items():
        np.testing.assert_allclose(on_cluster.evals_result_[0][name], scores)


def test_the_default_ensemble_is_as_good_as_on_one_machine(client):
    (table, y), (new, new_y) = mixed(6000), mixed(6000, seed=1)
    order = np.argsort(y)  # this would leak through a target encoding of each worker's rows alone
    settings = {"n_estimators": "auto", "effort": "fast", "max_depth": 4}
    models = fit_both_ways(sw.BoostRegressor, settings, y[order], (2000, 4000), table.iloc[order])
    on_cluster, alone = (relative_error(model.predict(new), new_y) for model in models)
    assert on_cluster < 1.03 * alone


def test_a_blend_with_derived_features_is_that_of_one_machine(client):
    X, y = smooth(3000, noise=0.5)
    y, table = y + 3 * X[:, 0] * X[:, 3], pd.DataFrame(X).add_prefix("x")
    settings = {"n_estimators": "auto", "learning_rate": 0.7, "early_stopping_rounds": 2}
    on_cluster, alone = fit_both_ways(sw.BoostRegressor, settings, y, (1000, 2000), table)
    assert on_cluster.model_.schema.derived
    assert relative_error(on_cluster.predict(table), alone.predict(table)) < 1e-3


def test_partitions_may_store_a_column_in_different_types(client):
    first = pd.DataFrame({"a": range(40), "c": [*"xy" * 20], "y": np.arange(40.0) % 7})
    second = first.assign(a=first["a"] + 0.5, c=pd.Categorical([*"zy" * 20]))[["y", "c", "a"]]
    parts = [first, second, first.assign(a=None, c=np.nan)]
    whole = pd.concat([first, second, first.assign(a=np.nan, c=None)])
    on_cluster = sw.BoostRegressor(n_estimators=3).fit(from_parts(parts), "y")
    alone = sw.BoostRegressor(n_estimators=3).fit(whole[["a", "c"]], whole["y"])
    assert_same(on_cluster, alone, whole)


def test_predictions_and_explanations_are_lazy(client):
    model = sw.BoostClassifier(n_estimators=3).fit(TABLE, LABELS)
    frame = dd.from_pandas(TABLE, 3).map_partitions(lambda part: part.loc[600:])  # one is empty
    table = TABLE.loc[600:]
    labels, probabilities, explanation = (
        model.predict(frame),
        model.predict_proba(frame),
        model.explain(frame),
    )
    assert all(
        map(dask.is_dask_collection, [labels, probabilities, explanation.values, explanation.base])
    )
    assert frame.assign(p=labels).compute()["p"].tolist() == model.predict(table).tolist()
    np.testing.assert_array_equal(probabilities.compute(), model.predict_proba(table))
    np.testing.assert_array_equal(explanation.compute().values, model.explain(table).values)
    X, y = smooth()
    model = sw.BoostRegressor(n_estimators=3, intervals="split").fit(X, y)
    bounds = model.predict_interval(da.from_array(X, (300, 2)), 0.8)
    assert bounds[0].chunks == ((300, 300, 300, 100),)
    np.testing.assert_array_equal(dask.compute(*bounds), model.predict_interval(X, 0.8))


@pytest.mark.parametrize("y", [Y, np.c_[Y, -Y]], ids=["one", "two"])
def test_both_bounds_of_a_frame_come_from_one_prediction(monkeypatch, y):
    model = sw.BoostRegressor(n_estimators=3, intervals="split").fit(TABLE, y)
    expected = model.predict_interval(TABLE)
    bounds = model.predict_interval(partitioned(TABLE, (500, 500)))
    sizes, interval = [], conformal.interval
    monkeypatch.setattr(
        conformal, "interval", lambda *args: sizes.append(len(args[1])) or interval(*args)
    )
    lower, upper = dask.compute(*bounds, scheduler="synchronous")
    np.testing.assert_array_equal([lower, upper], expected)
    assert lower.index.equals(TABLE.index)
    assert sum(sizes) == y.size


FRAME = TABLE.assign(y=Y)


def test_the_same_partitions_give_the_same_bits_wherever_they_lie(client):
    first, *rest = sorted(client.scheduler_info()["workers"])
    margins = []
    for workers in [first, *rest], [*rest, first]:
        parts = [
            client.scatter(FRAME[500 * i : 500 * (i + 1)], workers=[worker], hash=False)
            for i, worker in enumerate(workers)
        ]
        model = sw.BoostRegressor(n_estimators=5).fit(from_parts(parts, FRAME), "y")
        margins.append(model.predict_margin(TABLE))
    np.testing.assert_array_equal(*margins)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FRAME.drop(columns="depth"), "partition 0 has the column 'depth', but partition 1 lacks"),
        (
            FRAME.assign(size="big"),
            "'size' holds numbers in partition 0, but categories in partition 1",
        ),
        (FRAME.assign(y=np.where(np.arange(1500) == 7, np.nan, Y)), "y must be finite.* row 1507 "),
    ],
    ids=["lacking", "retyped", "target"],
)
def test_a_bad_partition_is_named(client, second, message):
    with pytest.raises(ValueError, match=message):
        sw.BoostRegressor(n_estimators=2).fit(from_parts([FRAME, second, FRAME]), "y")


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (sw.BoostRegressor(splits="exact"), "y", "splits='exact' needs a table on one machine"),
        (sw.BoostRegressor(extrapolate="date"), "y", "extrapolate needs"),
        (sw.BoostRegressor(intervals=True), "y", "intervals needs"),
        (sw.AdditiveRegressor(), "y", "AdditiveRegressor needs"),
        (sw.BoostRegressor(), "why", "y names 'why'"),
        (sw.BoostRegressor(), Y, "y must be one too"),
    ],
    ids=range(6),
)
def test_what_a_cluster_cannot_do_is_refused(client, estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(partitioned(FRAME, (500,)), y)


def test_callbacks_run_on_the_client_and_can_stop_the_fit(client):
    seen = []
    model = sw.BoostRegressor(
        n_estimators=9, callbacks=lambda round_: seen.append(round_.index) or round_.index == 2
    )
    assert model.fit(partitioned(FRAME, (500, 900)), "y").n_estimators_ == 3
    assert seen == [0, 1, 2]


def test_a_time_limit_ends_all_workers_in_the_same_round(client):
    model = sw.BoostRegressor(n_estimators=10**6, time_limit=0.3)
    assert model.fit(partitioned(FRAME, (500, 900)), "y").n_estimators_ < 10**6


@pytest.mark.parametrize("name", ["rows", "rows.csv"])
def test_the_command_line_uses_a_scheduler(client, tmp_path, capsys, name):
    partitioned(FRAME, (500, 900)).to_parquet(tmp_path / "rows", write_index=False)
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    flags = ["fit", str(tmp_path / name), "--target", "y", "--n-estimators", "4", "--json"]
    n_events = len(client.get_events("slopewood"))
    assert not main(
        [*flags, "-o", str(tmp_path / "a.slope"), "--scheduler", client.scheduler.address]
    )
    assert json.loads(capsys.readouterr().out)["rows"] == len(FRAME)
    assert len(client.get_events("slopewood")) > n_events
    assert not main([*flags, "-o", str(tmp_path / "b.slope")])
    assert_same(sw.load(tmp_path / "a.slope"), sw.load(tmp_path / "b.slope"))


def signalling_callback(client, signal_number, rounds):
    """A callback that sends one worker a signal in round 6, once."""
    pid = max(client.run(os.getpid).values())

    def callback(round_):
        rounds.append(round_.index)
        if rounds == [*range(7)]:
            os.kill(pid, signal_number)

    return callback, pid


def test_a_silent_worker_ends_the_fit(client, monkeypatch):
    rounds = []
    send_signal, pid = signalling_callback(client, signal.SIGSTOP, rounds)

    def lose_patience(_):
        """Not before the signal, as a healthy worker that compiles may be silent as long."""
        if len(rounds) == 7:
            monkeypatch.setattr(monitor, "SILENT_SECONDS", 3.0)

    model = sw.BoostRegressor(n_estimators=12, callbacks=[send_signal, lose_patience])
    try:
        with pytest.raises(sw.ClusterError, match="has been silent"):
            model.fit(partitioned(FRAME, (500, 1000)), "y")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert rounds == [*range(7)]
    deadline = time.monotonic() + 60
    while any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_killed_worker_ends_a_fit_that_has_no_checkpoint(client):
    model = sw.BoostRegressor(
        n_estimators=12, callbacks=signalling_callback(client, signal.SIGKILL, [])[0]
    )
    with pytest.raises(sw.ClusterError, match="was lost"):
        model.fit(partitioned(FRAME, (500, 1000)), "y")
    assert not hasattr(model, "model_")


def test_a_fit_goes_on_from_its_checkpoint_when_a_worker_is_killed(client, tmp_path):
    rounds, settings = [], {"n_estimators": 12, "subsample": 0.8, "linear_leaves": True}
    settings["loss"] = lambda y, margin: (margin - y, 1)  # which the other workers must recognise
    kept = {"checkpoint": tmp_path, "checkpoint_every": 5}
    model = sw.BoostRegressor(
        **settings, **kept, callbacks=signalling_callback(client, signal.SIGKILL, rounds)[0]
    )
    model.fit(partitioned(FRAME, (500, 1000)), "y")
    assert rounds == [*range(7), *range(5, 12)]
    assert_same(model, sw.BoostRegressor(**settings).fit(TABLE, Y))
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:X holds categories unseen")
def test_copies_dates_outliers_and_new_categories_are_handled_as_in_one_process(client):
    rng = np.random.default_rng(0)
    shop = rng.integers(8, size=900)
    table = pd.DataFrame({"x": rng.normal(size=900), "shop": shop.astype(str)})
    y = table["x"].to_numpy() + 3 * (shop > 0) + rng.normal(0, 0.3, 900)
    y[5] = 1e6
    rows, days = np.r_[:900, :600], pd.date_range("2020-01-01", periods=900)
    for X, target in (
        (table.iloc[rows].reset_index(drop=True), y[rows]),
        (table.assign(day=days), y),
    ):
        settings = {"n_estimators": "auto", "effort": "fast", "linear_leaves": False}
        on_cluster, alone = fit_both_ways(sw.BoostRegressor, settings, target, (100, 500), X)
        assert on_cluster.recipe_["held_out"] == alone.recipe_["held_out"] != "random rows"
        assert_same(on_cluster, alone, X.assign(shop=X["shop"].mask(X.index < 50, "new")))


def test_codes_and_dates_in_strings_are_read_as_in_one_process(client):
    # Only the last partition shows that the day comes first.
    days = np.where(np.arange(len(Y)) < 1400, RNG.integers(1, 13, len(Y)), 25)
    table = TABLE.assign(date=[f"{day:02}/03/2024" for day in days], code=QUERY % 5)
    y = Y + days / 3 + np.sin(QUERY % 5 * 9)
    on_cluster, alone = fit_both_ways(
        sw.BoostRegressor, {"categorical_features": "code"}, y, table=table
    )
    assert on_cluster.summary().facts["Read as dates"] == "date"
    assert_same(on_cluster, alone, table)


def test_text_stays_categories_and_the_summary_says_so(client):
    table, y = reviews(400)
    frame = partitioned(table.assign(y=y), [200])
    facts = sw.BoostRegressor(effort="fast").fit(frame, "y").summary().facts
    assert facts["Text"].startswith("review: left as categories")
    with pytest.raises(sw.ParameterError, match="text_features needs a table on one machine"):
        sw.BoostRegressor(text_features="review").fit(frame, "y")
    model = sw.BoostRegressor(n_estimators=5, text_features="review").fit(table, y)
    lazy = model.explain(dd.from_pandas(table, 2)).compute()
    assert lazy.words(300) == model.explain(table).words(300)


def test_trends_and_holidays_are_forecast_as_in_one_process(client):
    table, y, _, _ = panel(4, 200)
    y = y + 9 * table["date"].dt.day_of_year.between(355, 361).to_numpy()
    settings = {"n_estimators": "auto", "effort": "fast", "max_depth": 4}
    on_cluster, alone = fit_both_ways(sw.BoostRegressor, settings, y, (100, 500), table)
    assert "holiday" in on_cluster.recipe_["time"]
    assert "for each 'shop'" in on_cluster.recipe_["trend"]
    later = table.assign(date=table["date"] + pd.Timedelta(days=700))
    np.testing.assert_allclose(on_cluster.predict(later), alone.predict(later), atol=1e-5)
