"""Progress on disk. Each plain fit has one file, named by a digest of all that decides it."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from slopewood.arrays import Floats
from slopewood.boosting.callbacks import Scores, Watch
from slopewood.boosting.schedules import History
from slopewood.errors import ModelFileError
from slopewood.formats import atomic, native
from slopewood.growth.seams import Rows
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model, require
from slopewood.model.schema import Schema


class Store(Protocol):
    """Where one call of `fit` keeps its checkpoints."""

    def read(self, name: str) -> tuple[str, bytes | None]:
        """A checkpoint's place, and its contents if there are any."""

    def write(self, name: str, contents: bytes) -> None:
        """Replace a checkpoint whole."""

    def clear(self) -> None:
        """Delete those that were asked for."""


class Folder:
    """A store on this machine's disk."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._prefix = prefix
        self._paths = dict[str, Path]()

    def read(self, name: str) -> tuple[str, bytes | None]:
        path = self._paths[name] = self._folder / f"{self._prefix}{name}.checkpoint"
        return str(path), path.read_bytes() if path.exists() else None

    def write(self, name: str, contents: bytes) -> None:
        atomic.write(self._paths[name], contents)

    def clear(self) -> None:
        for path in self._paths.values():
            path.unlink(missing_ok=True)


class Checkpoint:
    """Saves the grown rounds, the scores and, unless `margin` is None, every row's margins."""

    def __init__(
        self, store: Store, name: str, every: int, schema: Schema, margin: Floats | None
    ) -> None:
        self._store = store
        self._name = name
        self._every = every
        self._schema = schema
        self._margin = margin
        self._watches: Sequence[Watch] = ()
        self._scores: list[Scores] = []
        self.is_finished = False

    def load(self, history: History) -> None:
        """Restore what was saved, if anything was."""
        place, contents = self._store.read(self._name)
        if contents is None:
            return
        try:
            with np.load(io.BytesIO(contents)) as saved:
                model, state = native.parse(io.BytesIO(saved["model"].tobytes()))
                shape = model.schema.n_inputs, model.ensemble.n_outputs
                wanted = self._schema.n_inputs, history.earlier.n_outputs
                require(shape == wanted, "it is of another fit")
                if self._margin is not None:
                    self._margin[:] = saved["margin"]
            self._scores = state["scores"]
            self.is_finished = state["is_finished"]
        except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile) as error:
            raise ModelFileError(
                f"the checkpoint {place} is damaged; delete it to start again."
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
        contents = io.BytesIO()
        trees = np.frombuffer(native.to_bytes(model, state), np.uint8)
        np.savez(
            contents, model=trees, margin=() if self._margin is None else rows.margins(slice(None))
        )
        self._store.write(self._name, contents.getvalue())
