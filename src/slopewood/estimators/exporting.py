"""A model in production: one record at a time, or in another format."""

import os
from pathlib import Path
from typing import Any

from slopewood.data.table import Table, open_source
from slopewood.errors import ParameterError
from slopewood.estimators.predicting import Predicting
from slopewood.formats import export, native


class Exporting(Predicting):
    """Methods of every estimator."""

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
            default it follows from the suffix: .onnx, .c, .sql, .json or .ubj, and .txt.
        verify : table, optional
            Rows on which the export is first run, in its own runtime, and compared with the model.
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
        model, format = self._fitted(), export.choose_format(path, format)
        if (connection is not None) != (format == "postgresql" and verify is not None):
            raise ParameterError(
                "connection is needed to verify format='postgresql', and has no other use."
            )
        exported = export.convert(model, format, Path(path).suffix.lower(), connection)
        error = None
        if verify is not None:
            table = Table.match(open_source(verify), model.schema, type(self).__name__)
            error = export.verify(exported, model, table, self._margins(verify, None))
        native.write(path, exported.contents)
        return error
