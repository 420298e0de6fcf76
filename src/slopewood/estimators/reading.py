"""From `fit`'s arguments to examples, a loss and an empty model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.parallel import count_threads
from slopewood.boosting.constraints import (
    category_counts,
    with_ranks,
    with_roles,
    without_group_column,
)
from slopewood.boosting.dataset import Dataset, exposure_weights
from slopewood.boosting.devices import for_training, on_host, open_table
from slopewood.boosting.holdout import make_splitter
from slopewood.config.parameters import Params
from slopewood.data import targets
from slopewood.data.arguments import FitArgs
from slopewood.data.copies import Copies, find_copies, may_have_copied_category
from slopewood.data.readers import refuse_rows
from slopewood.data.table import Table, TableSource, check_trainable
from slopewood.errors import DataError, ParameterError
from slopewood.explain.drift import warn_of_lost_names
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link, Model


class Reader(Params):
    """Subclasses say how targets are read and which loss is meant."""

    def _learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        """The classes, if any, and the target as (targets, rows)."""
        return None, self._read_target(y, n_rows, None)

    def _read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return targets.read_targets(y, n_rows)

    def _make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        raise NotImplementedError

    def _weigh(self, examples: Dataset, classes: Array | None) -> Dataset:
        """Apply any weights that the parameters give to rows."""
        labels = examples.labels
        if examples.table.schema.exposure is None:
            return examples
        if (factors := exposure_weights(examples, self._make_loss(labels, classes))) is None:
            return examples
        weight = factors if labels.weight is None else factors * labels.weight
        return replace(
            examples, labels=replace(labels, weight=targets.normalised(weight, labels.comm))
        )

    def _learn(
        self, X: Any, y: Any, weight: Any, start_margin: Any, group: Any
    ) -> tuple[Model, Loss, Dataset]:
        """Read a first training set."""
        source = open_table(X, self)
        y, weight, group = map(on_host, (y, weight, group))
        check_trainable(source)
        n_rows, comm = source.n_rows, source.comm
        weight = targets.read_weight(weight, n_rows, comm=comm)
        classes, numbers = self._learn_target(y, n_rows, weight, comm)
        labels = Labels(numbers, weight, targets.read_group(group, n_rows), comm)
        loss = self._make_loss(labels, classes)
        source = for_training(source, self)
        table, copies = self._learn_table(source, labels)
        schema = with_roles(
            with_ranks(table, self.monotone_constraints),
            self.offset,
            getattr(self, "exposure", None),
        )
        schema = without_group_column(schema, self, loss)
        if schema.exposure is not None and loss.link is not Link.LOG:
            raise ParameterError(
                "exposure needs loss='poisson', 'gamma' or 'tweedie', or a log link."
            )
        if schema.offset is not None and loss.link is Link.SOFTMAX:
            raise ParameterError(
                "offset has no meaning with three classes or more; use start_margin."
            )
        blank = Ensemble.of(np.zeros(loss.n_outputs))
        model = Model(schema, blank, classes, start_margin is not None, loss.link, loss.n_levels)
        examples = _examples(model, loss, table.with_schema(schema), labels, start_margin)
        return model, loss, self._with_splitter(self._weigh(examples, classes), loss, copies)

    def _learn_table(
        self, source: TableSource, labels: Labels
    ) -> tuple[Table, Callable[[], Copies | None]]:
        """The table, and a function that finds its copied rows once they are needed."""
        settings = labels.weight, self._may_use_statistics(), count_threads(self.n_jobs)
        table = Table.learn(source, *settings)
        copies = cache(partial(find_copies, table, labels.y, labels.weight))
        if may_have_copied_category(table, labels.y, labels.weight) and (found := copies()):
            return Table.learn(source, *settings, found.counts), copies
        return table, copies

    def _with_splitter(
        self, train: Dataset, loss: Loss, copies: Callable[[], Copies | None]
    ) -> Dataset:
        find = cache(lambda: make_splitter(train.table, train.labels, loss, self, copies()))
        return replace(train, find_splitter=find)

    def _may_use_statistics(self) -> bool:
        """Whether a category may be replaced by its mean target, which rare ones have too."""
        if isinstance(self.target_statistics, str) and self.target_statistics == "auto":
            return self.n_estimators == "auto" or self.booster == "linear"
        return self.target_statistics is not False

    def _learn_more(self, model: Model, given: FitArgs) -> tuple[Loss, Dataset]:
        """Read further rows to learn from; their schema's profile covers them too."""
        loss, examples = self._read_examples(model, None, *given)
        table, labels = examples.table, examples.labels
        copies = cache(partial(find_copies, table, labels.y, labels.weight))
        forgotten = [j for j, size in category_counts(table.schema).items() if not size]
        if forgotten and self.warm_start:  # further trees may have a use for them
            counts = (found := copies()) and found.counts
            table = table.described(forgotten, labels.weight, self._may_use_statistics(), counts)
        examples = replace(examples, table=table.profiled(labels.weight))
        return loss, self._with_splitter(self._weigh(examples, model.classes), loss, copies)

    def _read_examples(
        self,
        model: Model,
        loss: Loss | None,
        X: Any,
        y: Any,
        weight: Any,
        start_margin: Any,
        group: Any,
    ) -> tuple[Loss, Dataset]:
        """Read rows for a model whose columns and classes are settled. `_weigh` is not applied."""
        source = open_table(X, self)
        y, weight, group = map(on_host, (y, weight, group))
        check_trainable(source)
        table = Table.match(source, model.schema, type(self).__name__)
        if source.names is None:
            warn_of_lost_names(model.schema)
        n_rows = source.n_rows
        numbers = self._read_target(y, n_rows, model.classes)
        weight = targets.read_weight(weight, n_rows, comm=source.comm)
        labels = Labels(numbers, weight, targets.read_group(group, n_rows), source.comm)
        own = self._make_loss(labels, model.classes)
        if own.n_outputs != model.ensemble.n_outputs:
            raise DataError(
                f"y and the loss give {own.n_outputs} outputs, but the model has "
                f"{model.ensemble.n_outputs}."
            )
        if own.link is not model.link:
            raise ParameterError(
                f"loss has the link {own.link!s}, but the fitted model has {model.link!s}."
            )
        loss = loss or own
        return loss, _examples(model, loss, table, labels, start_margin)

    def _eval_sets(self, model: Model, loss: Loss, sets: Sequence[FitArgs]) -> Iterator[Dataset]:
        """These are weighed like the training rows, so that stopping follows what is minimised."""
        for index, given in enumerate(sets):
            try:
                yield self._weigh(self._read_examples(model, loss, *given)[1], model.classes)
            except DataError as error:
                raise DataError(f"in eval_set {index}, {error}") from None


def _examples(model: Model, loss: Loss, table: Table, labels: Labels, start_margin: Any) -> Dataset:
    """Check the targets. A row without exposure says nothing, and so gets no weight."""
    loss.check(labels)
    offset = table.offsets()
    if offset is not None and labels.comm.allreduce_any((is_unexposed := offset == -np.inf).any()):
        is_bad = is_unexposed & labels.y.any(axis=0)
        refuse_rows(is_bad, labels.y.max(axis=0), "where exposure is 0, y", "0")
        exposed = labels.without(is_unexposed).weight
        weight = targets.read_weight(exposed, len(labels), "exposure", labels.comm)
        labels = replace(labels, weight=weight)
        offset = np.where(is_unexposed, 0.0, offset)
    return Dataset(table, labels, read_start_margin(model, table, start_margin), offset)


def read_start_margin(model: Model, table: Table, given: Any) -> Floats | None:
    """A start margin, which must be given if and only if the model was fitted with one."""
    if (given is not None) != model.needs_start_margin:
        was = "with one" if model.needs_start_margin else "without one"
        now = "is needed" if model.needs_start_margin else "cannot be used"
        raise DataError(f"start_margin {now}, as the model is fitted {was}.")
    if given is None:
        return None
    return targets.read_start_margin(on_host(given), table.n_rows, model.ensemble.n_outputs)
