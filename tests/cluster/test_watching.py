"""What the client makes of a broken link, by a clock that the test moves."""

from dataclasses import dataclass

import pytest

from slopewood.cluster import watching
from slopewood.cluster.links import BrokenLinkError
from slopewood.errors import ClusterError, DataError


@dataclass
class Cluster:
    """Stands for the clock and the client. Its one worker is there until `lost_at`."""

    now: float = 0.0
    lost_at: float = float("inf")

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def scheduler_info(self, n_workers):
        return {"workers": {"one": {"last_seen": self.now}} if self.now < self.lost_at else {}}


@dataclass
class Task:
    cluster: Cluster
    ends_at: float
    error: Exception | None = None

    @property
    def status(self):
        return "error" if self.done() else "pending"

    def done(self):
        return self.cluster.now >= self.ends_at

    def exception(self):
        return self.error


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(watching, "time", own := Cluster())
    return own


def wait_after_a_broken_link(cluster, other):
    broken = Task(cluster, 0, BrokenLinkError("a link broke."))
    watching.Watcher(cluster).wait([broken, other], ["one"])


def test_a_busy_worker_has_time_to_report_the_cause(cluster):
    with pytest.raises(DataError, match="the cause"):
        wait_after_a_broken_link(cluster, Task(cluster, 20, DataError("the cause")))


def test_a_busy_scheduler_has_time_to_notice_a_lost_worker(cluster):
    cluster.lost_at = 20
    with pytest.raises(watching.LostWorkerError):
        wait_after_a_broken_link(cluster, Task(cluster, float("inf")))


@pytest.mark.parametrize(("ends_at", "most_seconds"), [(0, 6), (float("inf"), 41)])
def test_without_a_cause_the_link_is_reported(cluster, ends_at, most_seconds):
    with pytest.raises(ClusterError, match="a link broke"):
        wait_after_a_broken_link(cluster, Task(cluster, ends_at, BrokenLinkError("so did mine.")))
    assert cluster.now < most_seconds


def test_a_result_whose_worker_is_lost_is_not_waited_for(cluster):
    class Unreachable:
        def result(self, seconds):
            cluster.sleep(seconds)
            raise TimeoutError

    cluster.lost_at = 1.0
    with pytest.raises(watching.LostWorkerError, match="one was lost"):
        watching.Watcher(cluster).result(Unreachable(), "one")
    assert cluster.now < 60
