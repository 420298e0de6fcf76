"""What the XGBoost and LightGBM writers share. Those libraries are called peers here.

A peer's trees can split only on the table's columns, so splits on derived features are rewritten
or refused. To verify an export, the peer gets the table in the form that its users would give it.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.data.table import Table, open_source
from slopewood.data.transforms import derive
from slopewood.errors import DataError, ModelFileError
from slopewood.formats.inputs import CellType, cannot_hold, cell_type, used_columns
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, NODE, Ensemble, Tree, copy_records
from slopewood.model.model import Link, Model
from slopewood.model.schema import LOOKUPS, ZEROS, ColumnKind, Label, Operation, Schema

_MAX_LABEL_AS_CODE = 2**16
_PEER_LINKS = (Link.IDENTITY, Link.LOG, Link.LOGIT, Link.SOFTMAX)


class CategorySplit(NamedTuple):
    """A categorical split."""

    goes_right: Array  # by the peer's code
    is_unseen_right: bool


class PlainTree(NamedTuple):
    """A tree that splits only on the table's columns."""

    nodes: Records
    terms: Records
    category_splits: dict[int, CategorySplit]  # by node
    misses_zero: Array  # by node: whether zero counts as missing


def peer_labels(schema: Schema) -> dict[int, list[Label]]:
    """Each column's categories in the order of the peer's codes, which is also pandas' order.

    Small whole numbers serve as their codes, so that arrays can hold them as they are.
    """
    labels: dict[int, list[Label]] = {}
    for index, column in sorted(schema.encoded.items()):
        if column.kind is ColumnKind.CATEGORIES:
            cell_type(schema, index)  # refuses a mix of types, which has no order
            codes = [x for x in column.categories if type(x) is int and 0 <= x < _MAX_LABEL_AS_CODE]
            is_coded = 0 < len(codes) == len(column.categories)
            labels[index] = [*range(max(codes) + 1)] if is_coded else sorted(column.categories)
    return labels


def refuse_extras(model: Model, peer: str) -> None:
    """Refuse a model that needs something that neither peer has."""
    schema = model.schema
    for role, index in ("offset", schema.offset), ("exposure", schema.exposure):
        if index is not None:
            raise cannot_hold(peer, f"the {role} column {schema.name(index)!r}")
    for index in used_columns(model):
        kind = schema.column(index).kind
        name = schema.name(index)
        if kind is not ColumnKind.CATEGORIES and cell_type(schema, index) is not CellType.NUMBER:
            held = "whole numbers beyond float64" if kind is ColumnKind.NUMBERS else kind
            raise cannot_hold(peer, f"which holds {held}", name)
    if model.n_levels > 1:
        raise cannot_hold(peer, "several levels that are sorted so that they never cross")
    if model.link not in _PEER_LINKS:
        raise cannot_hold(peer, f"the link {model.link}")


def _ensemble_without_baseline(ensemble: Ensemble) -> Ensemble:
    """Add the baseline to the first round's leaves, so that it need not pass through the link."""
    if not ensemble.n_trees:
        blank = Tree(np.zeros(1, NODE), NO_CATEGORIES, NO_TERMS)
        ensemble = Ensemble.of(ensemble.baseline, [[blank] * ensemble.n_outputs])
    ensemble = ensemble.scaled(1.0)  # a copy
    for output, start in enumerate(ensemble.baseline):
        for name in "value", "intercept":
            ensemble.tree(output).nodes[name] += start
    return ensemble


def _values_by_code(schema: Schema, index: int, labels: list[Label]) -> Floats:
    """A feature's value for each of the peer's codes, then for an unseen and a missing one."""
    column = schema.column(schema.sources(index)[0])
    unseen = len(column.categories)
    codes = np.array([*(column.codes.get(label, unseen) for label in labels), unseen, np.nan])
    if index < schema.n_columns:
        return codes
    return derive(schema.derived[index - schema.n_columns], schema, [codes])


def plain_trees(model: Model, peer: str, has_zero_rule: bool) -> Iterator[PlainTree]:
    """The trees, baseline included. A split on a one-column lookup becomes a categorical one."""
    schema = model.schema
    labels = peer_labels(model.schema)
    ensemble = _ensemble_without_baseline(model.ensemble)
    seen: dict[int, Floats] = {}
    for tree in map(ensemble.tree, range(ensemble.n_trees)):
        nodes = copy_records(tree.nodes)
        category_splits = {}
        misses_zero = np.zeros(len(nodes), bool)
        splits: Ints = np.flatnonzero(nodes["left"])
        for node, index in zip(splits.tolist(), nodes["column"][splits].tolist(), strict=True):
            if index < schema.n_columns and index not in labels:
                continue
            split = nodes[node]
            source, *others = schema.sources(index)
            if index >= schema.n_columns:
                derived = schema.derived[index - schema.n_columns]
                masks_zero = derived.operation is Operation.MASKED and derived.masked == ZEROS
                misses_zero[node] = has_zero_rule and masks_zero
                if others or not (misses_zero[node] or derived.operation in LOOKUPS):
                    raise cannot_hold(peer, f"the derived feature {schema.name(index)}")
                split["column"] = source
            if source in labels:
                if index not in seen:
                    seen[index] = _values_by_code(schema, index, labels[source])
                listed = tree.categories[split["first"] : split["first"] + split["size"]]
                values = seen[index]
                if len(listed):  # the codes are sorted
                    goes_right = listed.take(listed.searchsorted(values), mode="clip") == values
                else:
                    goes_right = values >= split["threshold"]
                goes_right[np.isnan(values)] = not split["missing_left"]
                category_splits[node] = CategorySplit(goes_right[:-2], goes_right[-2])
                split["missing_left"] = not goes_right[-1]
        yield PlainTree(nodes, tree.terms, category_splits, misses_zero)


def peer_input(X: Any, table: Table, categorical: Collection[int], peer: str) -> Any:
    """`X` itself, with text as pandas' categories, since neither peer takes text.

    `categorical` has the columns that the exported file lists as categories.
    """
    schema = table.schema
    names = open_source(X).names
    if names and schema.names:
        given, wanted = ([name.replace(" ", "_") for name in x] for x in (names, schema.names))
        if given != wanted:
            raise DataError.of(
                "{} takes just the training columns, in their order, and so must {verify}; "
                "select X[model.feature_names_in_].",
                peer,
            )
    if nw.dependencies.is_pandas_dataframe(X):
        declared = (
            j for j, column in schema.encoded.items() if column.kind is ColumnKind.CATEGORIES
        )
        labelled = [j for j in declared if table.values(j).kind is ColumnKind.CATEGORIES]
        return X.astype({X.columns[j]: "category" for j in labelled})
    if sparse.issparse(X):
        return X
    if names is None and np.asarray(X).dtype.kind in "biuf":
        return np.asarray(X)
    if not categorical:
        return table.cells(np.arange(schema.n_columns))
    import pandas

    return pandas.DataFrame(
        {
            schema.name(j): pandas.Categorical(_labels(table, j))
            if j in categorical
            else table.column(j)
            for j in range(schema.n_columns)
        }
    )


def _labels(table: Table, index: int) -> Array:
    values = table.values(index)
    labels = np.array(values.labels, object)[values.data] if values.labels else values.data
    labels = labels.astype(object)
    labels[~values.present()] = None
    return labels


def refusal(peer: str, error: Exception, advice: str) -> ModelFileError:
    """The error for a table on which the peer does not run."""
    reason = str(error).partition("Stack trace")[0]
    return ModelFileError(
        f"the export was not written, as {peer} refuses the rows of verify.{advice} "
        f"{peer} says: {' '.join(reason.split())}"
    )
