"""Handing a user's table to XGBoost or LightGBM in the form in which the user would."""

from collections.abc import Collection
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse

from slopewood.arrays import Array
from slopewood.data.table import Table, open_source
from slopewood.errors import DataError, ModelFileError
from slopewood.model.schema import Kind


def peer_input(X: Any, table: Table, categorical: Collection[int], peer: str) -> Any:
    """`X` itself, with text as pandas' categories, since neither peer takes text.

    `categorical` has the columns that the exported file lists as categories.
    """
    schema = table.schema
    names = open_source(X).names
    if names and schema.names:
        given, wanted = ([name.replace(" ", "_") for name in x] for x in (names, schema.names))
        if given != wanted:
            raise DataError(
                f"{peer} takes just the training columns, in their order, and so must verify; "
                "select X[model.feature_names_in_]."
            )
    if nw.dependencies.is_pandas_dataframe(X):
        declared = (j for j, column in schema.encoded.items() if column.kind is Kind.CATEGORIES)
        labelled = [j for j in declared if table.values(j).kind is Kind.CATEGORIES]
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
