"""Reading the arguments of `fit` or `evaluate` into datasets and a loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.parallel import count_threads
from slopewood.boosting.constraints import (
    category_counts,
    with_ranks,
    with_roles,
    without_group_column,
)
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.devices import for_training, on_host, open_table
from slopewood.boosting.holdout import make_splitter
from slopewood.config.declaration import FLAG, LIST
from slopewood.config.resolve import Config
from slopewood.data import arguments
from slopewood.data.arguments import FitArgs
from slopewood.data.copies import Copies, find_copies, may_have_copied_category
from slopewood.data.readers import refuse_rows
from slopewood.data.table import Table, TableSource, check_trainable
from slopewood.errors import DataError, ParameterError, message
from slopewood.fitted import FittedModel
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link
from slopewood.model.schema import Schema, find_columns
from slopewood.training.tasks import task_of

FindCopies = Callable[[], Copies | None]  # it hashes every row, so it is called only if needed


class TrainingSet(NamedTuple):
    """Rows to learn from, their loss, and the model that the fit starts from."""

    model: FittedModel
    loss: Loss
    dataset: Dataset


def read_training_set(config: Config, given: FitArgs, is_weighed: bool = True) -> TrainingSet:
    """Read the rows of a new fit. The model has their columns and classes, and no trees yet.

    Without `is_weighed`, rows keep the user's `sample_weight`, whatever `class_weight` says.
    """
    task = task_of(config)
    source, y, weight, group = _open(config, given)
    n_rows, comm = source.n_rows, source.comm
    weight = arguments.read_weight(weight, n_rows, comm=comm)
    classes, values = task.learn_target(y, n_rows, weight, comm)
    labels = Labels(values, weight, arguments.read_group(group, n_rows), comm)
    loss = task.make_loss(labels, classes)
    table, copies = _learn_table(config, for_training(source, config.device), labels)
    schema = with_ranks(table, config.monotone_constraints)
    schema = without_group_column(with_roles(schema, config.offset, config.exposure), config, loss)
    if schema.exposure is not None and loss.link is not Link.LOG:
        raise ParameterError.of(
            "{exposure} needs {loss:'poisson'}, 'gamma' or 'tweedie', or a log link."
        )
    if schema.offset is not None and loss.link is Link.SOFTMAX:
        raise ParameterError.of(
            "{offset} has no meaning with three classes or more; use {start_margin}."
        )
    model = FittedModel(
        schema,
        Ensemble.of(np.zeros(loss.n_outputs)),
        classes,
        needs_start_margin=given.start_margin is not None,
        link=loss.link,
        n_levels=loss.n_levels,
        distribution=config.distribution if config.task == "distribution" else None,
        owner=config.owner,
    )
    dataset = _dataset(model, loss, table.with_schema(schema), labels, given.start_margin)
    dataset = task.weigh(dataset, classes) if is_weighed else dataset
    return TrainingSet(model, loss, with_splitter(config, dataset, loss, copies))


def read_further_training_set(config: Config, model: FittedModel, given: FitArgs) -> TrainingSet:
    """Read the rows of a warm start or a refresh. Their schema's profile covers them too."""
    task = task_of(config)
    task.check_classes(model.classes)
    loss, dataset = read_dataset(config, model, given)
    table, labels = dataset.table, dataset.labels
    copies = _copy_finder(table, labels)
    pruned = [j for j, size in category_counts(table.schema).items() if not size]
    if pruned and config.warm_start:  # further trees may use the categories that were pruned
        counts = (found := copies()) and found.counts
        table = table.described(pruned, labels.weight, config.may_encode_targets, counts)
    dataset = task.weigh(replace(dataset, table=table.profiled(labels.weight)), model.classes)
    return TrainingSet(model, loss, with_splitter(config, dataset, loss, copies))


def read_dataset(
    config: Config, model: FittedModel, given: FitArgs, loss: Loss | None = None
) -> tuple[Loss, Dataset]:
    """Read rows for a model whose columns and classes are known, with only the user's weights.

    The targets are checked against `loss`. By default, that is made for these rows.
    """
    task = task_of(config).for_model(model)
    source, y, weight, group = _open(config, given)
    table, n_rows = model.read(source), source.n_rows
    values = task.read_target(y, n_rows, model.classes)
    weight = arguments.read_weight(weight, n_rows, comm=source.comm)
    labels = Labels(values, weight, arguments.read_group(group, n_rows), source.comm)
    their_loss = task.make_loss(labels, model.classes)
    if their_loss.n_outputs != model.ensemble.n_outputs:
        raise DataError.of(
            "{y} and the loss give {} outputs, but the model has {}.",
            their_loss.n_outputs,
            model.ensemble.n_outputs,
        )
    if their_loss.link is not model.link:
        raise ParameterError.of(
            "{loss} has the link {}, but the fitted model has {}.", their_loss.link, model.link
        )
    loss = loss or their_loss
    return loss, _dataset(model, loss, table, labels, given.start_margin)


def read_eval_sets(
    config: Config, model: FittedModel, loss: Loss, sets: Sequence[FitArgs]
) -> Iterator[Dataset]:
    """These are weighed like the training rows, so early stopping follows what is minimised."""
    for index, given in enumerate(sets):
        try:
            yield task_of(config).weigh(read_dataset(config, model, given, loss)[1], model.classes)
        except DataError as error:
            raise DataError.of("in eval_set {eval_set}, {}", error, eval_set=index) from None


def with_splitter(
    config: Config, dataset: Dataset, loss: Loss, copies: FindCopies | None = None
) -> Dataset:
    """A dataset that can hold out rows."""
    table, labels = dataset.table, dataset.labels
    copies = copies or _copy_finder(table, labels)
    find_splitter = cache(lambda: make_splitter(table, labels, loss, config, copies()))
    return replace(dataset, find_splitter=find_splitter)


def _open(config: Config, given: FitArgs) -> tuple[TableSource, Any, Any, Any]:
    """The table, and the target, weights and groups on the host."""
    source = open_table(given.X, config.device)
    y, weight, group = map(on_host, (given.y, given.sample_weight, given.group))
    check_trainable(source)
    return source, y, weight, group


def _copy_finder(table: Table, labels: Labels) -> FindCopies:
    return cache(partial(find_copies, table, labels.y, labels.weight))


def declared_columns(config: Config, source: TableSource) -> tuple[list[int], list[int]]:
    """The columns that are declared categorical, and those that other settings take for strings."""
    names = Schema(source.n_columns, source.names)
    declared = config.categorical_features
    if declared in LIST and len(declared) == source.n_columns and all(x in FLAG for x in declared):
        declared = np.flatnonzero(declared)  # a mask, as scikit-learn takes
    categorical = find_columns(names, declared, "categorical_features")
    if categorical and source.read is None:
        raise ParameterError.of("{categorical_features} needs a dense table in the host's memory.")
    text = find_columns(names, config.named_text_features, "text_features")
    for column in set(categorical) & set(text):
        raise ParameterError.of(
            "{categorical_features} and {text_features} both name {column}.",
            column=names.name(column),
        )
    encoded = None if config.target_statistics in FLAG else config.target_statistics
    return categorical, text + find_columns(names, encoded, "target_statistics")


def _learn_table(config: Config, source: TableSource, labels: Labels) -> tuple[Table, FindCopies]:
    """Describe a training table's columns. Duplicate rows count once toward a category."""
    # Target encoding has a use for rare categories too.
    keeps_rare, n_threads = config.may_encode_targets, count_threads(config.n_jobs)
    categorical, never_dates = declared_columns(config, source)
    learn = partial(
        Table.learn,
        source,
        labels.weight,
        keeps_rare,
        n_threads,
        categorical=categorical,
        never_dates=never_dates,
    )
    table = learn()
    copies = _copy_finder(table, labels)
    if may_have_copied_category(table, labels.y, labels.weight) and (found := copies()):
        table = learn(found.counts)
    if "min_category_rows" in config.fixed:
        table = _without_rare_categories(table, labels, config.min_category_rows)
    return table, copies


def _without_rare_categories(table: Table, labels: Labels, min_rows: int) -> Table:
    encoded = dict(table.schema.encoded)
    is_counted = True if labels.weight is None else labels.weight > 0
    for index, column in table.schema.encoded.items():
        if size := len(column.categories):
            codes = table.column(index)
            listed = codes[(codes < size) & is_counted].astype(np.intp)
            counts = table.comm.allreduce_sum(np.bincount(listed, minlength=size))
            kept = tuple(compress(column.categories, counts >= min_rows))
            encoded[index] = replace(column, categories=kept)
    if encoded == table.schema.encoded:
        return table
    return table.with_schema(replace(table.schema, encoded=encoded)).profiled(labels.weight)


def _dataset(
    model: FittedModel, loss: Loss, table: Table, labels: Labels, start_margin: Any
) -> Dataset:
    """Check the targets. A row without exposure says nothing, and so gets no weight."""
    loss.check(labels)
    offset = table.offsets()
    if (column := table.schema.exposure) is not None:
        labels = replace(labels, exposure=np.exp(table.offsets_by_column()[column]))
    if offset is not None and labels.comm.allreduce_any((is_unexposed := offset == -np.inf).any()):
        is_bad = is_unexposed & labels.y.any(axis=0)
        refuse_rows(is_bad, labels.y.max(axis=0), message("where {exposure} is 0, {y}"), "0")
        exposed = labels.without(is_unexposed).weight
        weight = arguments.read_weight(exposed, len(labels), "exposure", labels.comm)
        labels = replace(labels, weight=weight)
        offset = np.where(is_unexposed, 0.0, offset)
    return Dataset(table, labels, model.read_start_margin(table, start_margin), offset)
