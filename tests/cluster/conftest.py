import distributed
import pytest


@pytest.fixture(scope="module")
def client():
    """Three workers, each a process of its own."""
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with distributed.Client(n_workers=3, threads_per_worker=1, **settings) as own:
        yield own
