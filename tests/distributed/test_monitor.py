"""What the client makes of broken links and stalled workers, by a clock that the test moves."""

from dataclasses import dataclass, field

import pytest

from slopewood.distributed import monitor
from slopewood.distributed.allreduce import BrokenLinkError
from slopewood.errors import ClusterError, DataError


@dataclass
class Cluster:
    """Stands for the clock and the client. Its workers are there until `lost_at`."""

    now: float = 0.0
    lost_at: float = float("inf")
    came_at: float = 0.0
    busy_until: float = 0.0
    others: dict = field(default_factory=dict)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    @property
    def scheduler(self):
        return self

    def sync(self, function, **arguments):
        return function(**arguments)

    def identity(self, n_workers):
        workers = {"one": {"last_seen": self.now, "status": "running"}} | self.others
        return {"workers": workers if self.came_at <= self.now < self.lost_at else {}}

    def processing(self):
        return {"one": ["task"] * (self.now < self.busy_until), "two": ["task"]}


@dataclass
class Task:
    cluster: Cluster
    ends_at: float
    error: Exception | None = None

    @property
    def status(self):
        return "pending" if not self.done() else "error" if self.error else "finished"

    def done(self):
        return self.cluster.now >= self.ends_at

    def exception(self):
        return self.error


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(monitor, "time", fake := Cluster())
    return fake


def wait_after_a_broken_link(cluster, other):
    broken = Task(cluster, 0, BrokenLinkError("a link broke."))
    monitor.ClusterMonitor(cluster).wait([broken, other], ["one"])


def test_a_busy_worker_has_time_to_report_the_cause(cluster):
    with pytest.raises(DataError, match="the cause"):
        wait_after_a_broken_link(cluster, Task(cluster, 20, DataError("the cause")))


def test_a_busy_scheduler_has_time_to_notice_a_lost_worker(cluster):
    cluster.lost_at = 20
    with pytest.raises(monitor.LostWorkerError):
        wait_after_a_broken_link(cluster, Task(cluster, float("inf")))


@pytest.mark.parametrize(("ends_at", "max_seconds"), [(0, 6), (float("inf"), 41)])
def test_without_a_cause_the_link_is_reported(cluster, ends_at, max_seconds):
    with pytest.raises(ClusterError, match="a link broke"):
        wait_after_a_broken_link(cluster, Task(cluster, ends_at, BrokenLinkError("so did mine.")))
    assert cluster.now < max_seconds


def test_a_result_whose_worker_is_lost_is_not_waited_for(cluster):
    class Unreachable:
        def result(self, seconds):
            cluster.sleep(seconds)
            raise TimeoutError

    cluster.lost_at = 1.0
    with pytest.raises(monitor.LostWorkerError, match="one was lost"):
        monitor.ClusterMonitor(cluster).result(Unreachable(), "one")
    assert cluster.now < 60


def wait_for_a_task(cluster, ends_at):
    monitor.ClusterMonitor(cluster).wait(
        [Task(cluster, ends_at)], serve=lambda: cluster.sleep(0.25)
    )


def test_workers_may_take_any_time_to_come(cluster):
    cluster.came_at = 3600
    with pytest.warns(UserWarning, match="no workers; the fit is waiting") as warned:
        assert monitor.ClusterMonitor(cluster).await_workers() == ["one"]
    assert len(warned) == 1


def test_a_silent_worker_matters_only_once_the_others_have_nothing_to_do(cluster):
    cluster.others, cluster.busy_until = {"two": {"last_seen": 0.0, "status": "running"}}, 200
    wait_for_a_task(cluster, 100)
    with pytest.raises(ClusterError, match="two has been silent"):
        wait_for_a_task(cluster, float("inf"))
    assert 200 < cluster.now < 202
