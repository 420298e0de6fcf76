"""What stays on the client: callbacks, the progress bar and the folder of checkpoints."""

import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from slopewood.boosting.callbacks import Round
from slopewood.cluster.links import Links, has_item, open_queue
from slopewood.shards import Shard
from slopewood.training.checkpoints import Stored

_ENDS = ("requests", "replies")
_SERVING_SECONDS = 0.05
_REPORT_SECONDS = 0.2


class Desk:
    """The client's end. It calls `services` by name for the first worker."""

    def __init__(
        self, stack: ExitStack, client: Any, fit: str, services: dict[str, Callable[..., Any]]
    ) -> None:
        self._requests, self._replies = (open_queue(stack, client, fit, end) for end in _ENDS)
        self._services = services

    def serve(self) -> None:
        """Answer a request, if one comes soon."""
        if has_item(self._requests, _SERVING_SECONDS):
            name, arguments = pickle.loads(self._requests.get())
            self._replies.put(pickle.dumps(self._services[name](*arguments)))


class Relay:
    """A worker's end. It is a `Store`, whose names count the plain fits that have begun."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._shard = Shard(links.all_reduce)
        self._n_fits = 0
        self._n_rounds = 0
        self._due = 0.0
        if links.rank == 0:
            self._requests, self._replies = map(links.queue, _ENDS)

    def _ask(self, name: str, *arguments: Any) -> list[Any]:
        """The answer on the first worker, and nothing on the others."""
        if self._links.rank:
            return []
        self._requests.put(pickle.dumps((name, arguments)))
        return [pickle.loads(self._links.take(self._replies))]

    def call_back(self, round_: Round) -> bool:
        """The verdict of the user's callbacks."""
        return self._shard.sum(self._ask("call_back", round_))[0]

    def count(self, _: Round) -> None:
        """Tell the progress bar, now and then."""
        self._n_rounds += 1
        if time.monotonic() > self._due:
            self._ask("advance", self._n_rounds)
            self._n_rounds = 0
            self._due = time.monotonic() + _REPORT_SECONDS

    def read(self, name: str) -> Stored:
        self._n_fits += 1
        return self._shard.sum(self._ask("read", f"{self._n_fits}-{name}"))[0]

    def write(self, name: str, head: bytes, log_size: int, entry: bytes) -> None:
        self._ask("write", f"{self._n_fits}-{name}", head, log_size, entry)

    def clear(self) -> None:
        """The client does this, once it has the model."""
