"""Workers that are paused, silent, late or many."""

import os
import signal
import time
import warnings

import dask.array as da
import distributed
import numpy as np
import pandas as pd
import polars as pl
import pytest
from dask.sizeof import sizeof
from distributed.core import Status
from samples import smooth

import slopewood as sw
from slopewood.distributed import fit, monitor, partitions
from slopewood.distributed.link import POLL_SECONDS

X, Y = smooth(1200)


def arrays(n_partitions):
    rows = len(X) // n_partitions
    return da.from_array(X, (rows, 4)), da.from_array(Y, rows)


def assert_fits(client, rows, n_workers, **settings):
    """The model is that of one process, and so many workers took part."""
    n_earlier = len(client.get_events("slopewood"))
    model = sw.BoostRegressor(n_estimators=4, max_depth=3, **settings).fit(*rows)
    expected = sw.BoostRegressor(n_estimators=4, max_depth=3).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), expected.predict(X))
    assert len(client.get_events("slopewood")) == n_earlier + n_workers


def set_status(client, addresses, status):
    def change(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or it would resume at once
        dask_worker.status = Status[status]

    client.run(change, workers=addresses)
    listed = lambda: client.sync(client.scheduler.identity)["workers"]  # noqa: E731
    while any(listed()[address]["status"] != status for address in addresses):
        time.sleep(0.05)


@pytest.fixture
def pause(client, monkeypatch):
    """Pauses some workers, as Dask does at 80% of their memory. The fit will not wait for them."""
    monkeypatch.setattr(monitor, "PAUSED_SECONDS", -1.0)
    yield lambda *addresses: set_status(client, addresses, "paused")
    set_status(client, [*client.nthreads()], "running")


def test_a_fit_takes_a_paused_workers_partitions_to_the_others(client, pause):
    rows = client.persist(arrays(6))
    distributed.wait(rows)
    holders = client.has_what()
    pause(max(holders, key=lambda address: len(holders[address])))
    assert_fits(client, rows, 2)


def test_a_worker_that_pauses_before_its_task_starts_is_left_out(client, pause, monkeypatch):
    place, layouts = fit._place, []

    def place_and_pause(*arguments):
        layouts.append(place(*arguments))
        pause(min(layouts[0][0]))
        return layouts[-1]

    monkeypatch.setattr(fit, "_place", place_and_pause)
    assert_fits(client, arrays(6), 2)
    assert [len(layout[0]) for layout in layouts] == [3, 2]


def test_a_worker_that_pauses_during_the_fit_goes_on(client, pause):
    rounds = []

    def pause_all(round_):
        rounds.append(round_.index)
        pause(*client.nthreads())
        time.sleep(POLL_SECONDS)  # so that the workers' states are looked at again

    assert_fits(client, arrays(6), 3, callbacks=pause_all)
    assert rounds == [0, 1, 2, 3]


def test_if_all_workers_stay_paused_they_are_named(client, pause, monkeypatch):
    monkeypatch.setattr(monitor, "STALLED_SECONDS", 0.0)
    pause(*(addresses := client.nthreads()))
    with pytest.raises(sw.ClusterError, match="short of memory") as raised:
        sw.BoostRegressor(n_estimators=2).fit(*arrays(3))
    assert all(f"{address} is paused" in str(raised.value) for address in addresses)


def test_a_silent_worker_outside_the_fit_has_no_effect(client, monkeypatch):
    pids, stopped, refresh = client.run(os.getpid), [], monitor.ClusterMonitor._refresh

    def refresh_an_hour_later(cluster_monitor):
        """Only for the stopped worker, as a shorter limit could also catch a busy one."""
        refresh(cluster_monitor)
        for address in stopped:
            cluster_monitor._workers[address].heartbeat_at -= 3600

    def stop_the_idle_worker(_):
        for address, keys in client.processing().items():
            if not any("slopewood-fit" in str(key) for key in keys):
                os.kill(pids[address], signal.SIGSTOP)
                stopped.append(address)
        time.sleep(POLL_SECONDS)

    monkeypatch.setattr(monitor.ClusterMonitor, "_refresh", refresh_an_hour_later)
    try:
        assert_fits(client, arrays(2), 2, callbacks=stop_the_idle_worker)
    finally:
        for address in stopped:
            os.kill(pids[address], signal.SIGCONT)
    assert len(set(stopped)) == 1


@pytest.fixture
def empty_cluster():
    """A client whose workers, once there are any, are threads of this process."""
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    settings |= {"processes": False, "protocol": "tcp", "threads_per_worker": 1, "memory_limit": 0}
    with distributed.Client(n_workers=0, **settings) as client:
        yield client


def test_a_fit_says_that_it_waits_for_the_first_worker(empty_cluster):
    def start_a_worker(message, *_):
        if "no workers; the fit is waiting" in str(message):
            empty_cluster.cluster.scale(1)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = start_a_worker
        assert_fits(empty_cluster, arrays(2), 1)


def test_all_of_many_workers_are_seen_though_the_clients_list_is_short(empty_cluster, monkeypatch):
    empty_cluster.cluster.scale(6)
    empty_cluster.wait_for_workers(6)
    five = empty_cluster.scheduler_info(n_workers=5)
    monkeypatch.setattr(empty_cluster, "scheduler_info", lambda *_, **__: five)
    assert_fits(empty_cluster, arrays(6), 6, callbacks=lambda _: time.sleep(POLL_SECONDS / 2))


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_dask_knows_the_size_of_a_partition(form):
    cells = np.random.default_rng(0).random((100_000, 10))
    partition = partitions.open_partition("", {}, form(cells), cells[:, 0].copy(), None, None, None)
    assert sizeof(partition) == pytest.approx(
        cells.nbytes * 1.2, rel=0.01
    )  # with y and row indices
