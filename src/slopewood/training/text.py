"""Choosing the columns to read as text, and giving a fit their text features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood._runtime.rng import RandomStream, generator
from slopewood.automl.features import extended, is_free
from slopewood.boosting.constraints import FeatureConstraints, category_counts
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext
from slopewood.config.resolve import Config
from slopewood.data.readers import ColumnValues
from slopewood.data.text_scores import N_FOLDS, TextMatrix
from slopewood.data.transforms import derive_from_text
from slopewood.errors import ParameterError
from slopewood.model.schema import N_DECILES, ColumnKind, DerivedFeature, Operation, find_columns
from slopewood.model.text import normalised

_MIN_STRINGS = 41  # with fewer, each has enough rows to be learned as a category
# The regression sees a sample of at most this many characters, which takes about 200 MB. The other
# rows are scored like new ones.
_MAX_CHARACTERS = 16_000_000
_SCREENED_TEXTS, _SCREENED_CHARACTERS = 4000, 400_000
_MIN_Z_SCORE = 3.5  # out-of-fold scores share their noise, so this is about 2.5 standard errors
_MAX_SCORES = 32  # with more classes than this, only the commonest get a score
_MAX_SUBSTRINGS, _MAX_TOTAL_SUBSTRINGS = 8192, 16_384  # for each score, and for a column's scores
_DECILE_LEVELS = np.arange(1, N_DECILES + 1) / (N_DECILES + 1)
_NO_ROWS = np.empty(0, np.int64)


class _TextColumn:
    """A column of strings in the training rows, and the targets that it is regressed on."""

    def __init__(self, context: FitContext, train: Dataset, index: int) -> None:
        self._context, self._train, self._index = context, train, index
        self._values = train.table.text(index)
        rows = train.collective_splitter().rows
        self._is_present = self._values.data[rows] >= 0
        # Strings are shuffled from their order of appearance, which is the same in every library.
        codes, firsts = np.unique(self._values.data[rows[self._is_present]], return_index=True)
        order = generator(context.seed, RandomStream.TEXT).permutation(len(codes))
        self._codes = codes[np.argsort(firsts)][order]
        targets, mass = context.loss.encoding_targets(train.labels, train.offset)
        weight = np.ones(len(train.labels)) if train.labels.weight is None else train.labels.weight
        self._weight = weight if mass is None else weight * mass
        variances = [np.var(target[rows] / (np.abs(target).max() or 1)) for target in targets]
        self._statistics = np.sort(np.argsort(-np.array(variances), kind="stable")[:_MAX_SCORES])
        self._targets = targets[self._statistics]

    def _sample(self, max_texts: int, max_characters: int) -> tuple[list[str], Ints, Ints]:
        """Distinct normalised texts, which training rows have one, and which one each has."""
        positions: dict[str, int] = {}
        position_of = np.full(len(self._values.labels) + 1, -1)
        for code in self._codes[:max_texts].tolist():
            text = normalised(str(self._values.labels[code]))
            if text != " ":
                position_of[code] = positions.setdefault(text, len(positions))
            if (max_characters := max_characters - len(text)) < 0:
                break
        rows = self._train.collective_splitter().rows
        texts = position_of[self._values.data[rows]]
        sampled = np.flatnonzero((texts >= 0) & (self._weight[rows] > 0))
        return [*positions], sampled, texts[sampled]

    def is_informative(self) -> bool:
        """Whether a string's words or length predict its rows' target, given only other strings.

        That is not so for identifiers, however much their categories matter.
        """
        if len(self._codes) < _MIN_STRINGS:
            return False
        texts, sampled, positions = self._sample(_SCREENED_TEXTS, _SCREENED_CHARACTERS)
        if len(texts) < N_FOLDS:
            return False
        rows, every = self._train.collective_splitter().rows[sampled], np.arange(len(texts))
        weight = self._weight[rows]
        masses = np.bincount(positions, weight, len(texts)) + np.finfo(float).tiny
        targets = self._targets[:, rows]
        targets = targets / (np.abs(targets).max() or 1)
        means = np.array([np.bincount(positions, weight * t, len(texts)) / masses for t in targets])
        scores = TextMatrix(texts).scores(every, means, np.ones(len(texts)), every % N_FOLDS, 2**31)
        lengths = np.log([*map(len, texts)])
        return any(
            max(_z_score(score.out_of_fold, mean), abs(_z_score(lengths, mean))) > _MIN_Z_SCORE
            for score, mean in zip(scores, means, strict=True)
        )

    def _learn(self) -> Iterator[tuple[DerivedFeature, Ints, Floats]]:
        """Each feature, and any rows that have out-of-fold values of it, with those values."""
        feature = partial(DerivedFeature, sources=(self._index,))
        yield feature(Operation.TEXT_LENGTH), _NO_ROWS, np.empty(0)
        texts, sampled, positions = self._sample(len(self._codes), _MAX_CHARACTERS)
        if not len(sampled):
            return
        splitter, seed, matrix = (
            self._train.collective_splitter(),
            self._context.seed,
            TextMatrix(texts),
        )
        rows, folds = splitter.rows[sampled], splitter.partition(N_FOLDS, seed)[sampled]
        weight = self._weight[rows]
        max_substrings = min(_MAX_SUBSTRINGS, _MAX_TOTAL_SUBSTRINGS // len(self._targets))
        scores = matrix.scores(positions, self._targets[:, rows], weight, folds, max_substrings)
        for statistic, (substrings, weights, out_of_fold) in zip(
            self._statistics.tolist(), scores, strict=True
        ):
            if substrings:
                score = feature(
                    Operation.TEXT_SCORE, values=weights, statistic=statistic, substrings=substrings
                )
                yield score, rows, out_of_fold
        masses = np.bincount(positions, weight, len(texts))
        topics = matrix.topics(masses, generator(seed, RandomStream.TEXT, 1))
        for number, (substrings, weights) in enumerate(topics, 1):
            topic = feature(
                Operation.TEXT_TOPIC, values=weights, statistic=number, substrings=substrings
            )
            yield topic, _NO_ROWS, np.empty(0)

    def features(self) -> Iterator[tuple[DerivedFeature, Floats]]:
        """The column's text features, each with its values for the training rows."""
        learned = [*self._learn()]
        schema = replace(self._train.table.schema, derived=tuple(parts[0] for parts in learned))
        by_feature = derive_from_text(schema, self._index, self._values).values()
        for (feature, rows, out_of_fold), values in zip(learned, by_feature, strict=True):
            values[rows] = out_of_fold
            known = values[self._train.collective_splitter().rows[self._is_present]]
            known = known[~np.isnan(known)]
            deciles = np.quantile(known if len(known) else 0.0, _DECILE_LEVELS)
            yield replace(feature, deciles=deciles), values


def _z_score(first: Floats, second: Floats) -> float:
    """A correlation in standard errors, which are estimated so that outliers cannot inflate it."""
    products = (first - first.mean()) * (second - second.mean())
    is_constant = not (np.ptp(first) and np.ptp(second))
    return 0.0 if is_constant else float(products.sum() / (np.sqrt((products**2).sum()) or 1))


def _may_be_text(values: ColumnValues) -> bool:
    is_digits = all(str(label).strip("0123456789 +-.,") == "" for label in values.labels)
    return not (values.is_declared or is_digits) and len(values.labels) >= _MIN_STRINGS


def _named_columns(train: Dataset, config: Config) -> list[int]:
    schema = train.table.schema
    columns = find_columns(schema, config.named_text_features, "text_features")
    for index in columns:
        column = schema.column(index)
        if column.kind is not ColumnKind.CATEGORIES or not column.is_text:
            problem = "holds no strings"
        elif index in schema.unused_columns:
            problem = "validation_group or monotone_constraints names too"
        else:
            continue
        raise ParameterError.of(
            "{text_features} names {column}, which {}.", problem, column=schema.name(index)
        )
    return columns


def with_text_features(
    context: FitContext, sets: Sequence[Dataset], config: Config
) -> tuple[Sequence[Dataset], dict[str, str]]:
    """The sets of a new fit with the features of their text columns, and a note for the recipe."""
    train, schema = sets[0], sets[0].table.schema
    if config.named_text_features is not None:
        columns = [_TextColumn(context, train, index) for index in _named_columns(train, config)]
    elif config.is_automatic and config.booster != "additive":
        constraints = FeatureConstraints.of(config, schema, context.loss)
        indices = [
            index
            for index in category_counts(schema)
            if index not in schema.unused_columns
            and is_free(schema, constraints, index)
            and train.labels.comm.allreduce_any(_may_be_text(train.table.values(index)))
        ]
        if indices and not train.labels.comm.is_local:
            names = ", ".join(map(schema.name, indices))
            return sets, {"text": f"{names}: left as categories, as text needs one machine"}
        possible = (_TextColumn(context, train, index) for index in indices)
        columns = [*filter(_TextColumn.is_informative, possible)]
    else:
        columns = []
    learned = [pair for column in columns for pair in column.features()]
    if not learned:
        return sets, {}
    values = {index: by_row for index, (_, by_row) in enumerate(learned, schema.n_inputs)}
    schema = extended(schema, [feature for feature, _ in learned])
    others = (replace(other, table=other.table.with_schema(schema)) for other in sets[1:])
    return [replace(train, table=train.table.with_schema(schema, values)), *others], {}


def with_out_of_fold_scores(context: FitContext, train: Dataset) -> Dataset:
    """Prepare the rows of a warm start or a refresh, whose text scores stay as they are.

    If these are the rows that the scores were learned from, they get their out-of-fold scores.
    """
    schema, values = train.table.schema, {}
    for column in schema.text_columns if train.labels.comm.is_local else ():
        for learned, by_row in _TextColumn(context, train, column).features():
            for index, kept in schema.features_of_text(column).items():
                if kept.statistic == learned.statistic and np.array_equal(
                    kept.values, learned.values
                ):
                    values[index] = by_row
    return replace(train, table=train.table.with_schema(schema, values)) if values else train
