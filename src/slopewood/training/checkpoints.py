"""Progress on disk. Each plain fit has one file, named by a digest of all that decides it."""

import hashlib
import io
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from slopewood.arrays import Floats
from slopewood.boosting.callbacks import Scores, Watch
from slopewood.boosting.schedules import History
from slopewood.errors import ModelFileError
from slopewood.formats import native
from slopewood.growth.seams import Rows
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model, require
from slopewood.model.schema import Schema
from slopewood.params.shared import Params
from slopewood.training.examples import Examples

_WITHOUT_EFFECT = ("n_jobs", "verbose", "callbacks", "checkpoint", "checkpoint_every")


def _describe(value: Any) -> str:
    """A setting in words that hold no memory address."""
    if isinstance(value, list | tuple | np.ndarray):
        return str([*map(_describe, value)])
    if isinstance(value, set | frozenset):
        return str(sorted(map(_describe, value)))
    value = getattr(value, "function", value)
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)


def _arrays(examples: Examples) -> Iterable[Any]:
    table, truth = examples.table, examples.truth
    yield from (truth.y, truth.weight, truth.group, examples.shares)
    if table.sparse is None:
        yield from map(table.column, range(table.schema.n_inputs))
    else:
        yield from (table.sparse.data, table.sparse.indices, table.sparse.indptr)


def digest(sets: Sequence[Examples], params: Params, *others: Any) -> str:
    """A fingerprint of some data, settings, and other arrays or numbers."""
    names = (own.name for own in fields(params) if own.name not in _WITHOUT_EFFECT)
    found = hashlib.sha256(_describe([getattr(params, name) for name in names]).encode())
    for array in (array for parts in (*map(_arrays, sets), others) for array in parts):
        found.update(b"-" if array is None else np.ascontiguousarray(array).data)
    return found.hexdigest()[:20]


class Checkpoint:
    """Saves the grown rounds, every row's margins and the scores."""

    def __init__(self, folder: Path, name: str, every: int, schema: Schema) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._every, self._schema = folder / f"{name}.checkpoint", every, schema
        self._watches: Sequence[Watch] = ()
        self._scores: list[Scores] = []
        self.is_finished = False

    def load(self, history: History, margin: Floats) -> None:
        """Restore what was saved, if anything was."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            try:
                with np.load(file) as saved:
                    model, state = native.parse(io.BytesIO(saved["model"].tobytes()))
                    fits = model.schema.n_inputs == self._schema.n_inputs
                    require(
                        fits and model.ensemble.n_outputs == len(margin), "it is of another fit"
                    )
                    margin[:] = saved["margin"]
                self._scores, self.is_finished = state["scores"], state["is_finished"]
            except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile) as error:
                raise ModelFileError(
                    f"the checkpoint {self.path} is damaged; delete it to start again."
                ) from error
            history.grown = model.ensemble.rounds()

    def watch(self, watches: Sequence[Watch]) -> None:
        """Give the watches their saved scores, and keep those from now on."""
        self._watches = watches
        for watch, scores in zip(watches, self._scores, strict=False):
            watch.resume(scores)

    def keep(self, rows: Rows, history: History, is_finished: bool) -> None:
        if len(history.grown) % self._every and not is_finished:
            return
        model = Model(self._schema, Ensemble.of(history.earlier.baseline, history.grown))
        state = {"scores": [watch.scores for watch in self._watches], "is_finished": is_finished}
        contents, trees = io.BytesIO(), np.frombuffer(native.to_bytes(model, state), np.uint8)
        np.savez(contents, model=trees, margin=rows.margins(slice(None)))
        native.write(self.path, contents.getvalue())
