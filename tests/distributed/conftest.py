import dask
import distributed
import pytest

N_WORKERS = 3
# A busy machine may take longer than Dask's 30 seconds to start or to hear from a process.
PATIENT = {"distributed.comm.timeouts.connect": "180s", "distributed.comm.timeouts.tcp": "180s"}
# A cluster gives up a killed worker that takes longer than this to restart. The default is 15 s.
PATIENT["distributed.deploy.lost-worker-timeout"] = "180s"


@pytest.fixture(scope="module")
def started_client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        dask.config.set(PATIENT),
        distributed.Client(n_workers=N_WORKERS, threads_per_worker=1, **settings) as client,
    ):
        yield client


@pytest.fixture
def client(started_client):
    """Three workers, each a process of its own."""
    yield started_client
    # A killed worker is restarted. Neither the next test nor the shutdown may meet it half way.
    started_client.wait_for_workers(N_WORKERS, timeout=300)
