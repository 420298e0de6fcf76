"""A table's joint distribution, as one model for each column given other columns.

The synthesizer draws each column given the earlier ones, by the chain rule. The imputer predicts
each column from all the others. Both work on encoded cells, which are (rows, columns).

A column's common values, such as its categories or an amount of 0, are the classes of a
classifier. Its other values are one more class, and a flow draws their normal scores.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.config.resolve import Config
from slopewood.data import gaussian
from slopewood.data.arguments import FitArgs
from slopewood.data.copies import Copies, find_copies
from slopewood.data.decoding import find_step, snapped
from slopewood.data.encoding import MIN_CATEGORY_ROWS
from slopewood.data.readers import refuse_rows
from slopewood.data.table import Table, TableSource, check_trainable
from slopewood.errors import column_text, message
from slopewood.fitted import FittedModel
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Conditional, Model, TableModel
from slopewood.model.schema import ColumnKind, Schema
from slopewood.training.fit import fit_model
from slopewood.training.reading import declared_columns
from slopewood.uncertainty.flow import normal_scores

_MAX_CLASSES = 48  # a classifier grows a tree for each
# Numbers are classes if there are only a few, or if one is common. Others keep their order.
_FEW_NUMBERS, _COMMON_SHARE = 20, 0.1
_MIN_FLOW_ROWS = 40  # fewer values are drawn without regard to the other columns
_MAX_HIDDEN_SHARE = 0.6
_N_TRIAL_ROWS, _MIN_CALIBRATION_ROWS = 8192, 1000
_MAX_QUANTILES, _SMOOTHED_ROWS = 4096, 4


def read_cells(table: Table) -> Floats:
    """A table's encoded cells, which must be finite or missing."""
    cells = table.cells(np.arange(table.schema.n_columns))
    for index, column in enumerate(cells.T):
        what = column_text(table.schema.name(index))
        refuse_rows(np.abs(column) > 1e200, column, what, "finite, and at most 1e200 in size")
    return cells


def _duplicates(table: Table) -> Copies:
    """The rows that are equal other than by coincidence."""
    copies = find_copies(table, np.zeros((1, table.n_rows)), None)
    return copies or Copies(np.arange(table.n_rows), np.ones(table.n_rows, np.int64))


def learn_table(config: Config, source: TableSource) -> Table:
    """Describe a table's columns. Strings stay strings, and duplicate rows count once."""
    check_trainable(source)
    categorical, every = declared_columns(config, source)[0], range(source.n_columns)
    learn = partial(Table.learn, source, None, True, categorical=categorical, never_dates=every)
    return learn(n_copies=_duplicates(learn()).counts)


def _is_categorical(schema: Schema) -> Array:
    kinds = (schema.column(j).kind for j in range(schema.n_columns))
    return np.array([kind is ColumnKind.CATEGORIES for kind in kinds])


def _is_listed(schema: Schema, cells: Floats) -> Array:
    """Which cells have a value, other than a category that only one row has."""
    n_listed = [len(schema.column(j).categories) for j in range(schema.n_columns)]
    return ~np.isnan(cells) & (~_is_categorical(schema) | (cells < n_listed))


def _learnable_columns(schema: Schema, cells: Floats) -> list[int]:
    """The columns that have values to learn. A warning names the others."""
    is_learnable = 2 * _is_listed(schema, cells).sum(axis=0) > (~np.isnan(cells)).sum(axis=0)
    for index in np.flatnonzero(~is_learnable).tolist():
        text = "{} is empty, or mostly holds strings that occur once, so it is left missing."
        warnings.warn(message(text, column_text(schema.name(index))), stacklevel=4)
    return np.flatnonzero(is_learnable).tolist()


def _quantiles(values: Floats, recurring: Floats) -> Floats:
    """Quantiles that keep recurring values, such as round prices, and smooth over the others."""
    levels = np.linspace(0, 1, min(_SMOOTHED_ROWS * len(values), _MAX_QUANTILES))
    knots = np.linspace(0, 1, min(len(values) // _SMOOTHED_ROWS + 2, _MAX_QUANTILES))
    exact = np.quantile(values, levels, method="inverted_cdf")
    smooth = np.interp(levels, knots, np.quantile(values, knots))
    return np.sort(np.where(np.isin(exact, recurring), exact, smooth))


def _fit_conditional(
    config: Config,
    table: Table,
    duplicates: Copies,
    index: int,
    features: Floats,
    rows: Array,
    draws: bool,
) -> Conditional:
    """Learn a column's distribution or, unless it `draws`, only its mean or likeliest category.

    The features are (copies, rows, features). A row's copies are held out together.
    """
    column = table.schema.column(index)
    y, n_copies = table.column(index)[rows].astype(float), len(features)
    values, codes, n_rows = np.unique(y, return_inverse=True, return_counts=True)
    is_categorical = column.kind is ColumnKind.CATEGORIES
    n_distinct_rows = np.bincount(codes, 1 / duplicates.counts[rows]).round()
    is_recurring = is_categorical | (n_distinct_rows >= MIN_CATEGORY_ROWS)
    is_few = is_categorical or len(values) <= _FEW_NUMBERS
    is_common = np.isnan(values) | is_recurring & (is_few | (n_rows >= _COMMON_SHARE * len(y)))
    ranked = np.lexsort((-n_rows, ~np.isnan(values)))
    common = ranked[is_common[ranked]][: _MAX_CLASSES if draws or is_categorical else 0]
    class_of = np.full(len(values), len(common))
    class_of[common] = np.arange(len(common))
    classes = class_of[codes]
    is_other = classes == len(common)

    def fit(chosen: Any, target: Array, **settings: Any) -> Model:
        group = np.tile(duplicates.labels[rows][chosen], n_copies) if n_copies > 1 else None
        given = FitArgs(np.concatenate(features[:, chosen]), np.tile(target, n_copies), group=group)
        return fit_model(config.with_settings(**settings), [given]).model

    classifier = regressor = None
    if np.ptp(classes):
        classifier = fit(slice(None), classes, task="classification", effort="fast")
    others = y[is_other]
    if not draws and not is_categorical:
        regressor = fit(is_other, others, effort="fast", offset=features.shape[2] - 1)
    elif draws and n_distinct_rows[class_of == len(common)].sum() >= _MIN_FLOW_ROWS:
        scores = normal_scores(others, None, np.random.default_rng(config.draw_seed()))
        regressor = fit(is_other, scores, task="distribution", distribution="flow")
    quantiles = _quantiles(others, values[is_recurring]) if len(others) else others
    step = find_step(table.column(index), column)
    return Conditional(index, values[common], classifier, regressor, quantiles, step)


def _margins(
    model: Model, features: Floats, n_jobs: int | None
) -> tuple[FittedModel, Table, Floats]:
    """A column's model and its margins. The features are not the user's, so none warns of drift."""
    fitted = FittedModel.of(model, "the model", (), {})
    table = fitted.read(features)
    margin = model.ensemble.starting_margins(len(features), None, table.offsets())
    fitted.predictor.add_to(margin, table, n_jobs)
    return fitted, table, margin


def _predict(
    conditional: Conditional, features: Floats, rng: np.random.Generator | None, n_jobs: int | None
) -> Floats:
    """Draw a column's values or, without a generator, give its means or likeliest categories."""
    common, quantiles, regressor = conditional.common, conditional.quantiles, conditional.regressor
    if rng is None and regressor:
        return _margins(regressor, features, n_jobs)[2][0].clip(quantiles[0], quantiles[-1])
    classes: Ints = np.zeros(len(features), np.int64)
    if conditional.classifier:
        fitted, _, margin = _margins(conditional.classifier, features, n_jobs)
        shares = fitted.probabilities(margin)
        if rng is None:
            classes = shares[:, : len(common)].argmax(axis=1)
        else:
            classes = (shares.cumsum(axis=1)[:, :-1] < rng.random((len(shares), 1))).sum(axis=1)
    values = np.append(common, np.nan)[classes]
    if rng and (is_other := classes == len(common)).any():
        scores = rng.normal(size=(1, np.count_nonzero(is_other)))
        if regressor:
            fitted, table, margin = _margins(regressor, features[is_other], n_jobs)
            scores = fitted.transport(scores, margin, table, n_jobs)
        values[is_other] = np.interp(ndtr(scores[0]), np.linspace(0, 1, len(quantiles)), quantiles)
    return values


def _table_model(table: Table, fitted: TableModel, owner: str) -> FittedModel:
    schema = replace(table.schema, profile=None)
    return FittedModel(schema, Ensemble.of(np.zeros(1)), table_model=fitted, owner=owner)


def _earlier(cells: Floats, columns: list[int]) -> Floats:
    """Some columns, and then a constant, so that the first column has a feature too."""
    return np.column_stack([cells[:, columns], np.zeros(len(cells))])


def _recalibrated(
    conditional: Conditional, features: Floats, rng: np.random.Generator, n_jobs: int | None
) -> Conditional:
    """Adjust the quantiles so that draws for these rows have the column's marginal distribution.

    Early stopping shrinks predictions toward the mean, which would make the tails too thin.
    """
    gaps, quantiles = np.full_like(conditional.common, np.nan), conditional.quantiles
    as_levels = replace(conditional, common=gaps, quantiles=np.array([0.0, 1.0]))
    drawn = _predict(as_levels, features, rng, n_jobs)
    if len(drawn := np.sort(drawn[~np.isnan(drawn)])) < _MIN_CALIBRATION_ROWS:
        return conditional
    ranks = np.searchsorted(drawn, np.linspace(0, 1, len(quantiles)))
    return replace(conditional, quantiles=quantiles[ranks * (len(quantiles) - 1) // len(drawn)])


def fit_synthesizer(config: Config, table: Table, layout: Mapping[str, Any]) -> FittedModel:
    """Learn each column given the earlier ones. A missing value is one more class."""
    schema, cells = table.schema, read_cells(table)
    is_known, is_categorical = _is_listed(schema, cells) | np.isnan(cells), _is_categorical(schema)
    # Numbers come first, as a classifier learns sharp borders better than a flow. Then come the
    # finest categories, which often decide coarser ones, as a town does its country.
    order = _learnable_columns(schema, cells)
    order.sort(key=lambda j: (is_categorical[j], -len(schema.column(j).categories)))
    conditionals, rng = [], np.random.default_rng(config.draw_seed())
    trial, duplicates = np.empty((_N_TRIAL_ROWS, schema.n_columns)), _duplicates(table)
    for position, index in enumerate(order):
        earlier, rows = order[:position], is_known[:, index]
        declared = np.flatnonzero(is_categorical[earlier]).tolist()
        its_config = config.with_settings(categorical_features=declared)
        features = _earlier(cells[rows], earlier)[None]
        found = _fit_conditional(its_config, table, duplicates, index, features, rows, True)
        if found.regressor:
            found = _recalibrated(found, _earlier(trial, earlier), rng, config.n_jobs)
        values = _predict(found, _earlier(trial, earlier), rng, config.n_jobs)
        trial[:, index] = snapped(values, found.step, schema.column(index))
        conditionals.append(found)
    fitted = TableModel(tuple(conditionals), True, np.empty(0), layout)
    return _table_model(table, fitted, config.owner)


def synthesize(model: Model, n_rows: int, rng: np.random.Generator, n_jobs: int | None) -> Floats:
    """The cells of some synthetic rows."""
    assert model.table_model
    cells, earlier = np.full((n_rows, model.schema.n_columns), np.nan), list[int]()
    for conditional in model.table_model.conditionals:
        index = conditional.column
        values = _predict(conditional, _earlier(cells, earlier), rng, n_jobs)
        cells[:, index] = snapped(values, conditional.step, model.schema.column(index))
        earlier.append(index)
    return cells


def _others(schema: Schema, normal: Floats, cells: Floats, index: int) -> Floats:
    """The features for imputing a column: the cells, with that column hidden.

    Gaps in numbers, and the hidden ones, get their mean under a multivariate normal distribution.
    That makes the most of linear relations, whichever cells a row lacks. Then come the row's
    number of gaps, the hidden cell's variance, and its mean again, which trees take as an offset.
    """
    features, is_numeric = cells.copy(), ~_is_categorical(schema)
    features[:, index] = np.nan
    n_gaps, variances = np.isnan(features).sum(axis=1), np.zeros_like(cells)
    completed = gaussian.complete(normal, features[:, is_numeric])
    features[:, is_numeric], variances[:, is_numeric] = completed
    estimate = np.nan_to_num(features[:, index])
    return np.column_stack([features, n_gaps, variances[:, index], estimate])


def fit_imputer(config: Config, table: Table, draws: bool) -> FittedModel:
    """Learn each column given all the others, from the rows that have it."""
    schema, cells = table.schema, read_cells(table)
    is_listed, is_categorical = _is_listed(schema, cells), _is_categorical(schema)
    normal = gaussian.fit(cells[:, ~is_categorical])
    config = config.with_settings(categorical_features=np.flatnonzero(is_categorical).tolist())
    # A second copy has more gaps, so that the models can cope with any that later rows have.
    rng = np.random.default_rng(config.draw_seed())
    is_hidden = rng.random(cells.shape) < rng.uniform(0, _MAX_HIDDEN_SHARE, (len(cells), 1))
    copies = cells, np.where(is_hidden, np.nan, cells)
    conditionals, duplicates = [], _duplicates(table)
    for index in _learnable_columns(schema, cells):
        rows = is_listed[:, index]
        features = np.stack([_others(schema, normal, copy[rows], index) for copy in copies])
        conditionals.append(
            _fit_conditional(config, table, duplicates, index, features, rows, draws)
        )
    return _table_model(table, TableModel(tuple(conditionals), draws, normal, {}), config.owner)


def impute(
    model: Model, table: Table, rng: np.random.Generator | None, n_jobs: int | None
) -> Floats:
    """A table's cells, with their gaps filled. Each draw is conditioned on the earlier ones."""
    assert model.table_model
    schema, observed = model.schema, read_cells(table)
    cells = observed.copy()
    for conditional in model.table_model.conditionals:
        index, step = conditional.column, conditional.step
        if (gaps := np.isnan(observed[:, index])).any():
            given = (cells if rng else observed)[gaps]
            features = _others(schema, model.table_model.normal, given, index)
            # A mean is rounded only if the column's type cannot hold it.
            is_exact = rng is None and table.values(index).data.dtype.kind == "f"
            values = _predict(conditional, features, rng, n_jobs)
            cells[gaps, index] = snapped(values, 0.0 if is_exact else step, schema.column(index))
    return cells
