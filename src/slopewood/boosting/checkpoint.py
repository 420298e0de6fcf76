"""Checkpoints: saving a fit's progress, and resuming from it.

A checkpoint's name is a digest of everything that decides the fit. It is the same in any process,
and differs for any other fit.

A checkpoint has two parts. The *log* only grows: each save appends the new rounds' trees and
scores, so saving does not slow down as the model grows. The *head* is replaced whole. It holds the
margins, and says how much of the log is valid.
"""

import hashlib
import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.rng import uniform
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.early_stopping import EarlyStopping, score_or_worst
from slopewood.boosting.loop import History
from slopewood.boosting.tree_params import rate_of
from slopewood.config.resolve import Config
from slopewood.errors import ModelFileError
from slopewood.formats import files
from slopewood.losses.base import Labels, Loss
from slopewood.losses.custom import CustomLoss, UserLoss
from slopewood.metrics.registry import Metric, bind_metrics, list_metrics
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.model.model import Model, check_model, require
from slopewood.model.schema import Schema

_WITHOUT_EFFECT = ("n_jobs", "verbose", "callbacks", "checkpoint", "checkpoint_every", "fixed")


def _describe(value: Any) -> str:
    """A setting as text without memory addresses. Functions are left to `FunctionProbe`."""
    if isinstance(value, CustomLoss | Metric):
        value = vars(value)
    if callable(value):
        return "function"
    if hasattr(value, "items"):
        value = [*value.items()]  # a long pandas series prints only its ends
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_describe, value)))
    return repr(value)


def _arrays(dataset: Dataset) -> Iterable[Any]:
    table, labels = dataset.table, dataset.labels
    yield from (labels.y, labels.weight, labels.group, dataset.shares)
    if table.sparse is None:
        yield from map(table.column, range(table.schema.n_inputs))
    else:
        yield from (table.sparse.data, table.sparse.indices, table.sparse.indptr)


def digest(sets: Sequence[Dataset], config: Config, *others: Any) -> str:
    """A fingerprint of some data, settings, and other arrays or numbers."""
    names = (field.name for field in fields(config) if field.name not in _WITHOUT_EFFECT)
    hasher = hashlib.sha256(_describe([getattr(config, name) for name in names]).encode())
    for array in (array for parts in (*map(_arrays, sets), others) for array in parts):
        hasher.update(b"-" if array is None else np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:20]


class FunctionProbe:
    """Identifies the user's loss, metrics and learning rate by the values that they return.

    Their code is not enough, because a function may read any array, file or other function.
    """

    def __init__(
        self,
        config: Config,
        loss: Loss,
        labels: Labels,
        scored: Sequence[tuple[Array | slice, Labels]],
    ) -> None:
        self._loss, self._labels = loss, labels
        self._rate = rate_of(config.learning_rate)
        self._rates = np.empty(0)
        metrics = [item for item in list_metrics(config.metric, loss) if isinstance(item, Metric)]
        self._scorers = [
            (rows, scorer)
            for rows, scored_labels in (scored if metrics else ())
            for scorer in bind_metrics(metrics, loss, scored_labels)
        ]

    def _derivative_sums(self, margin: Floats) -> list[float]:
        """Randomly weighted sums, in which changes in different rows do not cancel."""
        if not isinstance(self._loss, UserLoss):
            return []
        n_rows, comm = len(self._labels), self._labels.comm
        factors = uniform(0, comm.ids_of(np.arange(n_rows))) - 0.5
        derivatives = np.stack(self._loss.evaluate(self._labels, margin[:, :n_rows]))
        return comm.allreduce_sum((derivatives * factors).sum(axis=-1)).ravel().tolist()

    def signature(self, margin: Floats, rounds: range) -> str:
        """A digest of what the functions give at some margins, and for some rounds."""
        # Each call's rounds begin with those of the call before, so only new rates are computed.
        self._rates = np.append(self._rates, [*map(self._rate, rounds[len(self._rates) :])])
        scores = [(s.name, score_or_worst(s, margin[:, rows])) for rows, s in self._scorers]
        values = [*scores, *enumerate(self._derivative_sums(margin))]
        # The last digits depend on how the rows are divided among a cluster's workers.
        text = repr([(name, f"{value:.8e}") for name, value in values])
        return hashlib.sha256(text.encode() + self._rates[: len(rounds)].tobytes()).hexdigest()


class Stored(NamedTuple):
    """A checkpoint's location, for messages, and its contents. `head` is None if it is absent."""

    place: str
    head: bytes | None
    log: bytes


class Store(Protocol):
    """Where one call of `fit` keeps its checkpoints."""

    def read(self, name: str) -> Stored:
        """Read what is saved under a name."""

    def write(self, name: str, head: bytes, log_size: int, entry: bytes) -> None:
        """Put an entry after the first `log_size` bytes of the log, and then replace the head."""

    def clear(self) -> None:
        """Delete every checkpoint whose name was passed to `read`."""


class Folder:
    """A store on this machine's disk."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._prefix = prefix
        self._paths = dict[str, tuple[Path, Path]]()

    def read(self, name: str) -> Stored:
        head = self._folder / f"{self._prefix}{name}.checkpoint"
        self._paths[name] = head, (log := head.with_suffix(".rounds"))
        if not head.exists():
            return Stored(str(head), None, b"")
        return Stored(str(head), head.read_bytes(), log.read_bytes() if log.exists() else b"")

    def write(self, name: str, head: bytes, log_size: int, entry: bytes) -> None:
        head_path, log_path = self._paths[name]
        if not log_size:  # a head that was not resumed must not outlive its log
            head_path.unlink(missing_ok=True)
        with log_path.open("ab") as log:
            log.truncate(log_size)
            log.write(entry)
            log.flush()
            os.fsync(log.fileno())
        files.write(head_path, head)

    def clear(self) -> None:
        for paths in self._paths.values():
            for path in paths:
                path.unlink(missing_ok=True)


def _entry(ensemble: Ensemble, scores: Floats) -> bytes:
    """A log entry: some rounds and their scores (metrics, rounds), as .npy files end to end."""
    entry = io.BytesIO()
    for array in *(getattr(ensemble, part.name) for part in fields(Ensemble)), scores:
        np.save(entry, array)
    return entry.getvalue()


def _parse_log(log: bytes, schema: Schema, blank: Ensemble) -> tuple[list[list[Tree]], Floats]:
    """The rounds and scores of all entries. `blank` gives the expected types and outputs."""
    file, rounds, scores = io.BytesIO(log), [], []
    while file.tell() < len(log):
        dtypes = (getattr(blank, part.name).dtype for part in fields(Ensemble))
        ensemble = Ensemble(*(np.load(file).view(dtype) for dtype in dtypes))
        require(ensemble.n_outputs == blank.n_outputs, "it is of another fit")
        check_model(Model(schema, ensemble))
        rounds += ensemble.rounds()
        scores.append(np.load(file))
    return rounds, np.hstack(scores)


class Checkpoint:
    """Saves a fit's new rounds, its scores and, with `keeps_margins`, every row's margins.

    `history` and `margin` are the fit's live state, which `resume` overwrites and `save` reads.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        every: int,
        probe: FunctionProbe,
        keeps_margins: bool,
        history: History,
        margin: Floats,
    ) -> None:
        self._store = store
        self._name = name
        self._every = every
        self._probe = probe
        self._keeps_margins = keeps_margins
        self._history = history
        self._margin = margin
        self._monitors: Sequence[EarlyStopping] = ()
        self._loaded_scores = np.empty((0, 0))
        self._n_saved = self._log_size = self._checksum = 0
        self.is_finished = False

    def _signature(self, history: History, margin: Floats) -> str:
        return self._probe.signature(margin, range(history.earlier.n_rounds, len(history)))

    def resume(self, schema: Schema, predict: Callable[[History], Floats]) -> None:
        """Load any saved rounds and margins. `predict` computes margins that were not saved."""
        history, margin = self._history, self._margin
        place, contents, log = self._store.read(self._name)
        if contents is None:
            return
        saved = History(history.earlier)
        try:
            with np.load(io.BytesIO(contents)) as head:
                log_size, checksum, is_finished = head["state"].tolist()
                require(zlib.crc32(log[:log_size]) == checksum, "the checksum does not match")
                saved.grown, scores = _parse_log(log[:log_size], schema, history.earlier)
                signature = head["signature"].item()
                kept = head["margin"].reshape(margin.shape) if self._keeps_margins else None
        except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile) as error:
            raise ModelFileError(
                f"the checkpoint {place} is damaged; delete it to start again."
            ) from error
        saved_margin = predict(saved) if kept is None else kept
        if self._signature(saved, saved_margin) != signature:
            warnings.warn(
                f"the function given as loss, metric or learning_rate no longer returns what it "
                f"did when the checkpoint {place} was saved, so the fit starts again.",
                stacklevel=2,
            )
            return
        history.grown, margin[:] = saved.grown, saved_margin
        self._n_saved, self._log_size, self._checksum = len(saved.grown), log_size, checksum
        self._loaded_scores, self.is_finished = scores, bool(is_finished)

    def track(self, monitors: Sequence[EarlyStopping]) -> None:
        """Give the monitors their saved scores, and save their scores from now on."""
        self._monitors = monitors
        loaded = iter(self._loaded_scores.tolist())
        for monitor in monitors if self._n_saved else ():
            monitor.resume({name: next(loaded) for name in monitor.scores})

    def save(self, is_finished: bool) -> None:
        history, margin = self._history, self._margin
        if len(history.grown) % self._every and not is_finished:
            return
        ensemble = Ensemble.of(history.earlier.baseline, history.grown[self._n_saved :])
        first = self._n_saved and self._n_saved + 1  # the first score is from before any round
        scores = [values[first:] for each in self._monitors for values in each.scores.values()]
        entry = _entry(ensemble, np.array(scores))
        log_size, checksum = self._log_size + len(entry), zlib.crc32(entry, self._checksum)
        head = io.BytesIO()
        np.savez(
            head,
            state=[log_size, checksum, is_finished],
            signature=self._signature(history, margin),
            margin=margin if self._keeps_margins else (),
        )
        self._store.write(self._name, head.getvalue(), self._log_size, entry)
        self._n_saved, self._log_size, self._checksum = len(history.grown), log_size, checksum
