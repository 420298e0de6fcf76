"""Running a recipe's fits side by side. On a small table that beats sharing out each tree."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from slopewood.losses.user import UserLoss
from slopewood.params.shared import Params
from slopewood.threads import Team, count_threads
from slopewood.training.trainer import Session

Result = TypeVar("Result")
_MOST_WORKERS = 2  # between kernels a fit holds the GIL, so more would only queue for it


class Crew:
    """Gives each task a session, at once or on a worker. The results are the same either way."""

    def __init__(self, session: Session, pool: ThreadPoolExecutor | None, team_size: int) -> None:
        self._session, self._pool, self._team_size = session, pool, team_size

    def submit(self, task: Callable[[Session], Result]) -> Future[Result]:
        """Start a task."""
        if self._pool:
            return self._pool.submit(self._run, task)
        done = Future[Result]()
        done.set_result(task(self._session))
        return done

    def _run(self, task: Callable[[Session], Result]) -> Result:
        with Team(self._team_size) as team:
            return task(replace(self._session, team=team))


def _must_take_turns(session: Session, params: Params) -> bool:
    """The user's code need not be thread-safe, and a fit that samples columns repacks the bins."""
    metrics: Any = params.metric if isinstance(params.metric, list | tuple) else [params.metric]
    calls_out = any(map(callable, [*metrics, params.learning_rate])) or params.callbacks is not None
    is_custom = calls_out or isinstance(session.loss, UserLoss)
    is_on_gpu = params.device != "cpu"  # which is chosen thread by thread
    return is_custom or is_on_gpu or params.checkpoint is not None or params.colsample < 1


@contextmanager
def open_crew(session: Session, params: Params, is_wanted: bool) -> Iterator[Crew]:
    """A crew whose workers, if it has any, take the place of the session's own threads."""
    if not is_wanted or count_threads(params.n_jobs) == 1 or _must_take_turns(session, params):
        yield Crew(session, None, 1)
        return
    session.team.dismiss()
    pool = ThreadPoolExecutor(_MOST_WORKERS)
    try:
        yield Crew(session, pool, max(session.team.size // _MOST_WORKERS, 1))
    finally:
        session.clock.is_stopped = True  # after an error or Ctrl-C, this ends the running fits
        pool.shutdown(cancel_futures=True)
        session.clock.is_stopped = False
