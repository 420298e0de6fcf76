"""A model in production: one record at a time, or in another format."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn.utils.metaestimators import available_if

from slopewood._runtime.arrays import FLOATS, Array, Floats
from slopewood.boosting.devices import on_host
from slopewood.data.table import Table, open_source
from slopewood.errors import ColumnTypeError, ParameterError
from slopewood.estimators.predicting import Predicting
from slopewood.explain.drift import warn_of_lost_names, watched_columns
from slopewood.formats import export, files
from slopewood.model.model import Model
from slopewood.model.schema import Schema
from slopewood.predict.single_row import RecordReader, RowPredictor, Unusual


class _Record(NamedTuple):
    """Marks a mapping as one row, where a table is expected."""

    fields: Mapping[str, Any]

    def as_table(self, schema: Schema) -> Array:
        names = [*map(str, self.fields)]
        table = np.empty(1, [(name, object) for name in names])
        for name, cell in zip(table.dtype.names or (), self.fields.values(), strict=True):
            table[name][0] = cell
        if schema.names:
            return table
        # A table would be matched by position, but the order of a record's keys means nothing.
        wanted = tuple(map(schema.name, range(schema.n_columns)))
        Table.match(open_source(table), replace(schema, names=wanted), "")
        return table[[*wanted]]


class _OneRow:
    """What a model keeps for predicting single rows."""

    def __init__(self, model: Model) -> None:
        schema = model.schema
        self._reader = RecordReader(schema, watched_columns(model))
        self._predictor = RowPredictor(model)
        is_plain = not schema.encoded and schema.offset is None and schema.exposure is None
        self.of_array = self._predictor.margins if is_plain else self._of_raw_array

    def of_record(self, record: _Record) -> Floats:
        """Margins (outputs, 1)."""
        return self._of_cells(self._reader.cells_of(record.fields))

    def _of_raw_array(self, X: Array) -> Floats:
        return self._of_cells(X[0].tolist())

    def _of_cells(self, cells: list[Any]) -> Floats:
        cells = self._reader.encode(cells)
        return self._predictor.margins(np.array([cells], np.float64), self._reader.offset(cells))


_KEPT: dict[int, _OneRow] = {}  # by a model's id, which is found faster than a weak key


def _keep(model: Model) -> _OneRow:
    weakref.finalize(model, _KEPT.pop, id(model), None)
    return _KEPT.setdefault(id(model), _OneRow(model))


def _as_record(record: Any) -> _Record:
    if not isinstance(record, dict | Mapping):
        raise ColumnTypeError(
            f"record must be a dict of values by column name; got {type(record).__name__}."
        )
    return _Record(record)


class Exporting(Predicting):
    """Methods of every estimator."""

    def _margins(self, X: Any, start_margin: Any) -> Floats:
        model = self._fitted()
        is_record = type(X) is _Record
        is_single = is_record or (
            type(X) is np.ndarray and X.shape == (1, model.schema.n_columns) and X.dtype in FLOATS
        )
        is_single = is_single and self.device == "cpu"
        if is_single and start_margin is None and not model.needs_start_margin:
            kept = _KEPT.get(id(model)) or _keep(model)
            if not is_record and model.schema.names:
                warn_of_lost_names(model.schema)
            try:
                return kept.of_record(X) if is_record else kept.of_array(X)
            except Unusual:
                pass
        return super()._margins(X.as_table(model.schema) if is_record else X, start_margin)

    def predict_one(self, record: Mapping[str, Any], start_margin: Any = None) -> Any:
        """`predict` for one raw record: a number or label, or an array if there are several.

        The record has a value for each training column, by name or as "x0", "x1" and so on. None
        is missing, and other keys are ignored.

        Examples
        --------
        >>> import pandas as pd, slopewood as sw
        >>> X = pd.DataFrame({"city": ["Oslo", "Rome"] * 20, "month": range(40)})
        >>> model = sw.BoostClassifier(n_estimators=9).fit(X, ["cold", "warm"] * 20)
        >>> model.predict_one({"city": "Rome", "month": None})
        'warm'
        """
        predictions = cast("Any", self).predict(_as_record(record), start_margin)
        is_plain = predictions.ndim == 1 and predictions.dtype.kind not in "Mm"
        return predictions.item() if is_plain else predictions[0]

    @available_if(lambda estimator: hasattr(estimator, "predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba_one(self, record: Mapping[str, Any], start_margin: Any = None) -> Floats:
        """A classifier's `predict_proba` for one raw record."""
        return cast("Any", self).predict_proba(_as_record(record), start_margin)[0]

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        verify: Any = None,
        connection: str | None = None,
    ) -> float | None:
        """Write the model for use without slopewood. An old file is replaced whole, or not at all.

        Parameters
        ----------
        path : str or path
        format : str, optional
            "onnx", "c", "sql", "sqlite", "duckdb", "postgresql", "xgboost" or "lightgbm". By
            default it follows from the suffix: .onnx, .c, .sql, .json or .ubj, and .txt. A model
            with categories needs XGBoost 3.1 or later.
        verify : table, optional
            Rows on which the export is first run, in its own runtime, and compared with the model.
            XGBoost and LightGBM are given the table as it is, with text as pandas' categories.
        connection : str, optional
            The PostgreSQL server on which "postgresql" is verified, in a temporary table.

        Returns
        -------
        float or None
            With `verify`, the largest error in a margin, as a share of the margins' spread.

        Raises
        ------
        ModelFileError
            If the format cannot hold the model, or an error is over 1e-5 of the spread.
        """
        model = self._fitted()
        format = export.choose_format(path, format)
        if (connection is not None) != (format == "postgresql" and verify is not None):
            raise ParameterError(
                "connection is needed to verify format='postgresql', and has no other use."
            )
        exported = export.convert(model, format, Path(path).suffix.lower(), connection)
        error = None
        if verify is not None:
            table = self._table(verify)
            error = export.verify(
                exported, model, table, on_host(verify), self._margins(verify, None)
            )
        files.write(path, exported.contents)
        return error
