from contextlib import contextmanager

import distributed
import pytest


@contextmanager
def open_cluster(n_workers):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=n_workers, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    """Three workers, each a process of its own."""
    with open_cluster(3) as own:
        yield own
