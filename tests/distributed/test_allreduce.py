"""Workers that fall out of step get an error, and never a wrong result."""

import operator
import socket
import ssl
import uuid
from contextlib import closing

import dask.array as da
import distributed
import numpy as np
import pytest
from samples import smooth

import slopewood as sw
from slopewood._runtime.communicator import Communicator
from slopewood.distributed.allreduce import AllReduceGroup
from slopewood.losses.regression import Squared


def run_on_workers(client, function):
    """What `function(comm, rank)` returns or raises on each worker."""
    addresses, fit_id = sorted(client.nthreads()), uuid.uuid4().hex

    def task(rank):
        with closing(AllReduceGroup(fit_id, rank, addresses)) as group:
            try:
                return function(Communicator(group.all_reduce), rank)
            except sw.ClusterError as error:
                return error

    futures = [
        client.submit(task, rank, workers=[address], pure=False)
        for rank, address in enumerate(addresses)
    ]
    return [future.result(timeout=120) for future in futures]


@pytest.mark.parametrize("size", [3, 1_000_000], ids=["short", "longer than a socket's buffer"])
def test_workers_in_step_all_get_the_sum(client, size):
    results = run_on_workers(client, lambda comm, rank: comm.allreduce_sum(np.arange(size) + rank))
    np.testing.assert_array_equal(results, [3 * np.arange(size) + 3] * 3)


def test_a_sum_in_place_takes_the_wider_type(client):
    def sums(comm, rank):
        value = np.full(50_000, 2**40, np.int64) if rank == 1 else np.ones(50_000, np.int32)
        return comm.allreduce(value, operator.iadd).copy()

    np.testing.assert_array_equal(run_on_workers(client, sums), np.full((3, 50_000), 2**40 + 2))


@pytest.mark.parametrize("protocol", ["inproc", "tls"])
def test_other_protocols_work_and_a_stray_connection_is_dropped(protocol, monkeypatch):
    connect = socket.create_connection

    def connect_after_a_stray(address, *rest):
        with connect(address) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        return connect(address, *rest)

    def sums(comm, rank):
        total = comm.allreduce_sum(np.ones(1_000_000))
        return total.sum(), [type(x._socket) for x in comm.all_reduce.__self__._links.values()]

    monkeypatch.setattr(socket, "create_connection", connect_after_a_stray)
    settings = {"host": "127.0.0.1", "security": True} if protocol == "tls" else {}
    settings |= {"processes": False, "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.Client(n_workers=2, set_as_default=False, **settings) as client:
        results = run_on_workers(client, sums)
    assert results == [(2e6, [ssl.SSLSocket if protocol == "tls" else socket.socket])] * 2


@pytest.mark.parametrize("size", [3, 1_000_000], ids=["short", "longer than a socket's buffer"])
@pytest.mark.parametrize("odd_rank", range(3))
def test_no_worker_gets_a_sum_if_one_makes_another_call(client, odd_rank, size):
    def sum_in_two_places(comm, rank):
        if rank == odd_rank:
            return comm.allreduce_sum(np.ones(size))
        return comm.allreduce_sum(np.zeros(size))

    errors = run_on_workers(client, sum_in_two_places)
    assert all(isinstance(error, sw.ClusterError) for error in errors)
    assert any(
        "out of step" in str(error) and str(error).count("sum_in_two_places:") == 2
        for error in errors
    )


@pytest.mark.parametrize("odd_rank", range(3))
def test_a_worker_that_makes_one_call_too_many_does_not_wait_for_ever(client, odd_rank):
    def sums(comm, rank):
        return [comm.allreduce_sum(1) for _ in range(2 + (rank == odd_rank))]

    results = run_on_workers(client, sums)
    assert isinstance(results.pop(odd_rank), sw.ClusterError)
    assert results == [[3, 3]] * 2


def test_a_fit_reports_that_its_workers_are_out_of_step(client):
    def add_a_stray_call():
        """One worker runs other code than the rest, as with another version installed."""
        Squared.check = lambda loss, labels: labels.comm.allreduce_sum(1)

    def remove_it():
        del Squared.check

    X, y = smooth(900)
    odd_worker = [min(client.nthreads())]
    client.run(add_a_stray_call, workers=odd_worker)
    try:
        with pytest.raises(sw.ClusterError, match=r"out of step.*add_a_stray_call"):
            sw.BoostRegressor(n_estimators=3).fit(da.from_array(X, (300, 4)), da.from_array(y))
    finally:
        client.run(remove_it, workers=odd_worker)
