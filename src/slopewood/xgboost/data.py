"""`DMatrix`."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array
from slopewood._standins.data import Rows, as_vector, read_cells, run_lengths
from slopewood.errors import DataError

_FIELDS = {"base_margin": "init_score"}


def _setter(name: str) -> Any:
    return lambda self, *value, **named: self.set_float_info(name, *value, *named.values())


def _getter(name: str) -> Any:
    return lambda self: self.get_float_info(name)


class DMatrix(Rows):
    """A table of float32 with its labels. It is binned when training starts."""

    _by_row = (*Rows._by_row, "label_lower_bound", "label_upper_bound")
    label_lower_bound = label_upper_bound = feature_weights = None
    feature_types: Any = None

    def __init__(
        self,
        data: Any,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Any = None,
        feature_types: Any = None,
        nthread: int | None = None,
        enable_categorical: bool = True,
        **info: Any,
    ) -> None:
        cells = read_cells(data.to_frame() if hasattr(data, "to_frame") else data, np.float32)
        values = cells.values
        if missing is not None and not np.isnan(missing) and sparse.issparse(values):
            values.data[values.data == np.float32(missing)] = np.nan
        elif missing is not None and not np.isnan(missing):
            is_number = ~np.isin(np.arange(values.shape[1]), [*cells.categories])
            values = np.where((values == np.float32(missing)) & is_number, np.nan, values)
        self.cells = replace(cells, values=values)
        if cells.categories:
            self.feature_types = [
                "c" if j in cells.categories else "float" for j in range(self.num_col())
            ]
        columns = {"feature_names": feature_names, "feature_types": feature_types}
        self.set_info(label=label, weight=weight, base_margin=base_margin, **columns, **info)

    def set_info(
        self,
        *,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_names: Any = None,
        feature_types: Any = None,
        feature_weights: Any = None,
    ) -> None:
        """Set the fields that are given."""
        if qid is not None:
            ids = np.ravel(qid)
            if len(group := run_lengths(ids)) != len(np.unique(ids)):
                raise DataError.of("the rows must be sorted by {qid}.")
        bounds = {"label_lower_bound": label_lower_bound, "label_upper_bound": label_upper_bound}
        numbers = {"label": label, "weight": weight, "base_margin": base_margin, "group": group}
        for name, value in (numbers | bounds | {"feature_weights": feature_weights}).items():
            if value is not None:
                self.set_float_info(name, value)
        if feature_names is not None:
            self.feature_names = feature_names
        if feature_types is not None:
            self.feature_types = np.broadcast_to(feature_types, self.num_col()).tolist()

    def set_float_info(self, field: str, data: Any) -> None:
        """Set a field by its name."""
        setattr(self, _FIELDS.get(field, field), as_vector(data))

    def get_float_info(self, field: str) -> Array:
        """A field by its name, as a flat array that is empty if the field is not set."""
        values = getattr(self, _FIELDS.get(field, field))
        return np.ravel([] if values is None else values).astype(np.float32)

    def get_uint_info(self, field: str) -> Array:
        """The boundaries of the queries, which XGBoost calls "group_ptr"."""
        return np.cumsum([] if self.group is None else [0, *self.group]).astype(np.uint32)

    def get_group(self) -> Array:
        """The sizes of the queries."""
        return np.diff(self.get_uint_info("group_ptr"))

    set_label, set_weight = map(_setter, ("label", "weight"))
    set_base_margin, set_group = map(_setter, ("base_margin", "group"))
    get_label, get_weight, get_base_margin = map(_getter, ("label", "weight", "base_margin"))

    def vector(self, name: str) -> Any:
        has_both = self.weight is not None and self.group is not None
        if name == "weight" and has_both and len(self.weight) == len(self.group):
            return self.weight[self.query_ids()]  # there is one for each query
        values = super().vector(name)
        is_flat = name == "init_score" and values is not None and len(values) != len(self)
        return values.reshape(len(self), -1) if is_flat else values

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the columns, if they have any."""
        return self.cells.names

    @feature_names.setter
    def feature_names(self, names: Any) -> None:
        self.cells = replace(self.cells, names=None) if names is None else self.cells.named(names)

    def slice(self, rindex: Any, allow_groups: bool = False) -> Self:
        """Some of the rows."""
        return self.take(rindex)

    def get_data(self) -> Any:
        """The cells that are not missing, as a sparse matrix."""
        if sparse.issparse(values := self.cells.values):
            return sparse.csr_matrix(values)
        present = np.nonzero(~np.isnan(values))
        return sparse.csr_matrix((values[present], present), values.shape)

    def num_row(self) -> int:
        """The number of rows."""
        return len(self)

    def num_col(self) -> int:
        """The number of columns."""
        return self.cells.values.shape[1]

    def num_nonmissing(self) -> int:
        """The number of cells that are not missing."""
        return self.get_data().nnz


class QuantileDMatrix(DMatrix):
    """The same as `DMatrix` here. Bins are made in training, by its parameter `max_bin`."""

    def __init__(self, *args: Any, ref: Any = None, max_bin: Any = None, **named: Any) -> None:
        super().__init__(*args, **named)
