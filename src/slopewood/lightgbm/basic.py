"""`Dataset` and `Booster`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats
from slopewood._standins.booster import BaseBooster, Translation, edited, load_bytes, matching
from slopewood._standins.data import Cells, Rows, as_vector, read_cells
from slopewood._standins.objectives import BindMetric, average, quantile
from slopewood._standins.settings import Params, as_list, without_category_settings
from slopewood.errors import DataError, InputError, ParameterError
from slopewood.formats import files
from slopewood.lightgbm import model_text
from slopewood.lightgbm import params as peer
from slopewood.model.ensemble import copy_records
from slopewood.model.model import Link
from slopewood.model.schema import Schema, find_columns

LightGBMError = InputError


class EvalResult(NamedTuple):
    """A score. It unpacks as four values, or as five in cross-validation."""

    dataset_name: str
    metric_name: str
    metric_value: float
    maximize: bool
    metric_std_dev: float | None = None

    def __len__(self) -> int:
        return 4 if self.metric_std_dev is None else 5

    def __iter__(self) -> Iterator[Any]:
        return iter(self[: len(self)])

    def is_cv_result(self) -> bool:
        """Whether it is the mean over some folds."""
        return self.metric_std_dev is not None


def _setter(name: str) -> Any:
    def set_(self: "Dataset", *value: Any, **named: Any) -> "Dataset":
        return self.set_field(name, *value, *named.values())

    return set_


def _getter(name: str) -> Any:
    return lambda self: self.get_field(name)


class Dataset(Rows):
    """A table with its labels. It is binned when training starts, so `reference` is optional."""

    used_indices: list[int] | None = None  # of a subset

    def __init__(
        self,
        data: Any,
        label: Any = None,
        reference: Any = None,
        weight: Any = None,
        group: Any = None,
        init_score: Any = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        params: Params | None = None,
        free_raw_data: bool = True,
        position: Any = None,
    ) -> None:
        if position is not None:
            raise ParameterError.of("{position} is not supported.")
        self.data, self.label, self.reference = data, label, reference
        self.weight, self.group, self.init_score = weight, group, init_score
        self.feature_name, self.categorical_feature = feature_name, categorical_feature
        self.params, self.free_raw_data = dict(params or {}), free_raw_data

    @cached_property
    def cells(self) -> Cells:
        cells, names = read_cells(self.data), self.feature_name
        return cells if isinstance(names, str | None) else cells.named(names)

    def categorical_columns(self, parameter: Any = None) -> list[int]:
        """Ordered categories count as numbers, and so do any that an explicit list leaves out."""
        both = self.categorical_feature, parameter
        cells, given = self.cells, [x for x in both if x is not None and str(x) != "auto"]
        if not given:
            return sorted(cells.categories.keys() - cells.ordered)
        if isinstance(listed := given[0], str):
            items = as_list(listed.removeprefix("name:"))
            listed = items if listed.startswith("name:") else [*map(int, items)]
        schema = Schema(self.num_feature(), tuple(cells.names) if cells.names else None)
        return find_columns(schema, listed, "categorical_feature")

    def construct(self) -> Self:
        """Read the table now."""
        self.num_data()
        return self

    def create_valid(self, data: Any, label: Any = None, *fields: Any, **named: Any) -> "Dataset":
        """A validation set for this training set."""
        return Dataset(data, label, self, *fields, **named)

    def subset(self, used_indices: Any, params: Params | None = None) -> Self:
        """Some of the rows, in their old order."""
        whole = copy(self.construct())
        if (scores := self.vector("init_score")) is not None and len(scores) != len(self):
            whole.init_score = scores.reshape(-1, len(self)).T
        part = whole.take(np.sort(used_indices))
        part.used_indices, part.params = sorted(used_indices), dict(params or self.params)
        part.data = part.cells.values
        return part

    def set_field(self, field_name: str, data: Any) -> Self:
        """Set "label", "weight", "group" or "init_score"."""
        setattr(self, field_name, data)
        if field_name == "feature_name":
            vars(self).pop("cells", None)
        return self

    def get_field(self, field_name: str) -> Any:
        """Get "label", "weight" or "init_score", or the boundaries of the groups."""
        if field_name == "group" and self.group is not None:
            return np.cumsum([0, *self.get_group()])
        if field_name == "data":
            return self.data
        values = as_vector(getattr(self, field_name))
        return values if values is None or field_name == "init_score" else values.astype(np.float32)

    set_label, set_weight, set_group = map(_setter, ("label", "weight", "group"))
    set_init_score, set_reference = map(_setter, ("init_score", "reference"))
    set_feature_name, set_categorical_feature = map(
        _setter, ("feature_name", "categorical_feature")
    )
    get_label, get_weight = map(_getter, ("label", "weight"))
    get_init_score, get_data = map(_getter, ("init_score", "data"))

    def get_group(self) -> Any:
        """The sizes of the queries."""
        return None if self.group is None else np.ravel(self.group).astype(np.int32)

    def get_params(self) -> Params:
        """The parameters that it was made with."""
        return dict(self.params)

    def get_feature_name(self) -> list[str]:
        """The names of the columns."""
        return model_text.feature_names(self.cells.names, self.num_feature())

    def num_data(self) -> int:
        """The number of rows."""
        return len(self)

    def num_feature(self) -> int:
        """The number of columns."""
        return self.cells.values.shape[1]


class Booster(BaseBooster):
    """A model: one to train on `train_set`, or one from LightGBM's text format."""

    _table, _objectives = peer.TABLE, peer.OBJECTIVES
    _flat_order, _has_baseline_in_first_round, _reads_absent_as_missing = "F", True, False

    def __init__(
        self,
        params: Params | None = None,
        train_set: Dataset | None = None,
        model_file: Any = None,
        model_str: str | None = None,
    ) -> None:
        of_data = peer.TABLE.with_main_names(train_set.params if train_set is not None else None)
        given = of_data | peer.TABLE.with_main_names(params)
        self._fobj = given["objective"] if callable(given.get("objective")) else None
        self.params = {**(params or {}), **({"objective": "none"} if self._fobj else {})}
        if train_set is None or not train_set.categorical_columns(given.get("categorical_feature")):
            given = without_category_settings(given)
        super().__init__(given | ({"objective": "custom"} if self._fobj else {}))
        self._params["objective"] = peer.OBJECTIVE_NAMES[self._params["objective"]]
        self._params |= {"learning_rate": 1.0} if peer.is_forest(self._params) else {}
        self.best_iteration = -1
        self.best_score: Any = {}
        self.train_set, self._train_data_name = train_set, "training"
        self.valid_sets: list[Dataset] = []
        self.name_valid_sets: list[str] = []
        if train_set is None:
            if model_file is None and model_str is None:
                raise TypeError("a Booster needs a train_set, a model_file or a model_str.")
            self.model_from_string(model_str or Path(model_file).read_text("utf-8"))

    def __getstate__(self) -> dict[str, Any]:
        dropped: Params = {"train_set": None, "valid_sets": [], "name_valid_sets": []}
        return super().__getstate__() | dropped | {"_fobj": None}

    # Translation

    def _translate(self, rows: Any, is_custom: bool) -> Translation:
        params, objective, name = self._params, self._objective, self._params["objective"]
        settings = peer.settings(params, rows.num_feature())
        y, weight = self._labels(rows), rows.vector("weight")
        baseline = np.zeros(params["num_class"] if objective.has_classes or is_custom else 1)
        if params["num_class"] != len(baseline):
            raise ParameterError.of("{num_class} must be 1 with {objective:{!r}}.", name)
        if name == "mape":
            weight = (1 if weight is None else weight) / np.maximum(abs(y), 1)
        is_averaged = params["boost_from_average"] and rows.init_score is None
        if is_averaged and not is_custom and not objective.is_ranking:
            if objective.loss in ("absolute", "quantile"):
                baseline = quantile(y, weight, settings.get("quantile", 0.5))
            else:
                baseline = objective.margin_of(average(self._targets(y), weight))
        if name == "binary" and not is_custom:
            weight = self._with_class_weights(y, weight)
        y = peer.with_gains(y, params) if name == "lambdarank" else y
        if objective.is_ranking and rows.group is None:
            raise DataError.of("{objective:{!r}} needs the {group} of its Dataset.", name)
        if not is_custom and not objective.is_ranking:
            size = params["cat_smooth"] * self._mean_hessian(y, weight, baseline)
            settings["min_category_weight"] = size
        scale = 0.5 if name == "lambdarank" else 1.0
        categorical = rows.categorical_columns(params["categorical_feature"])
        return Translation(settings, y, weight, baseline, categorical, scale)

    def _mean_hessian(self, y: Floats, weight: Any, baseline: Floats) -> float:
        """A row's Hessian at the start. LightGBM, too, estimates a category's rows from these."""
        objective, hess = self._objective, np.ones(len(y))
        if objective.derivatives:
            hess *= objective.derivatives(y, baseline.repeat(len(y)), self._params)[1]
        elif objective.link is not Link.IDENTITY:
            shares = average(self._targets(y), weight)
            hess *= np.mean(shares * (1 - shares))
        return float(np.nan_to_num(hess * (1 if weight is None else weight)).mean().clip(0))

    def _labels(self, rows: Rows) -> Any:
        y = rows.vector("label")
        is_binary = y is not None and self._params["objective"] == "binary"
        return np.where(np.isnan(y), y, y > 0) if is_binary else y

    def _with_class_weights(self, y: Floats, weight: Any) -> Any:
        factors = np.array([1.0, self._params["scale_pos_weight"]])
        if self._params["is_unbalance"]:
            if factors[1] != 1:
                raise ParameterError.of("set only one of {is_unbalance} and {scale_pos_weight}.")
            counts = np.bincount(y > 0, minlength=2).clip(1)
            factors = counts.max() / counts
        if (factors == 1).all():
            return weight
        return np.where(y > 0, factors[1], factors[0]) * (1 if weight is None else weight)

    def _metrics(self) -> Iterator[tuple[str, BindMetric, Any]]:
        return peer.listed_metrics(self._params, self._objective.metric)

    def _matrix(self, cells: Cells, categorical: Mapping[int, float], is_training: bool) -> Any:
        groups = peer.interactions(self._params) if is_training else []
        unused = sorted(set(range(cells.values.shape[1] if groups else 0)).difference(*groups))
        if not categorical and not unused:
            return cells.values
        X = cells.values.toarray() if sparse.issparse(cells.values) else cells.values.copy("F")
        X[:, unused] = 0  # LightGBM never splits on a column that no constraint lists
        for j, highest in categorical.items():
            codes = np.trunc(X[:, j])
            X[:, j] = np.where((codes >= 0) & (codes <= highest), codes, np.nan)
        return X

    def _shift(self, rows: Rows, baseline: Floats) -> Any:
        shape = (len(rows), len(baseline))[: 1 + (len(baseline) > 1)]
        return 0.0 if rows.init_score is None else self._shaped(rows.init_score, shape)

    # Training

    def add_valid(self, data: Dataset, name: str) -> Self:
        """Add a validation set."""
        if not isinstance(data, Dataset):
            raise TypeError(f"a validation set must be a Dataset; got {type(data).__name__}.")
        self.valid_sets.append(data)
        self.name_valid_sets.append(name)
        self._fit_key = None
        return self

    def set_train_data_name(self, name: str) -> Self:
        """Name the training set in the results."""
        self._train_data_name = name
        return self

    def reset_parameter(self, params: Params) -> Self:
        """Change parameters for the next rounds."""
        self._set(params)
        self._params["objective"] = peer.OBJECTIVE_NAMES[self._params["objective"]]
        self.params.update(params)
        return self

    def update(self, train_set: Dataset | None = None, fobj: Any = None) -> bool:
        """Add a round. `fobj` maps raw scores and the Dataset to gradients and Hessians."""
        self.train_set = self.train_set if train_set is None else train_set
        if self.train_set is None:
            raise LightGBMError("this Booster has no training set; see keep_training_booster.")
        if custom := fobj or self._fobj:
            self._params["objective"] = "custom"
        elif self._params["objective"] == "custom":
            raise ParameterError.of("{objective:'custom'} needs a function in its place.")
        if peer.is_forest(self._params) and self._is_fitted:
            raise ParameterError.of("{boosting:'rf'} grows its whole forest in one round.")
        self._step(self.train_set, custom, [*self.valid_sets])
        return False

    def rollback_one_iter(self) -> Self:
        """Remove the last round."""
        self._keep(self._n_rounds - 1)
        return self

    def free_dataset(self) -> Self:
        """End training, and release the data."""
        self._finish()
        self.train_set, self.valid_sets, self.name_valid_sets, self._fobj = None, [], [], None
        return self

    def eval(self, data: Dataset, name: str, feval: Any = None) -> list[EvalResult]:
        """Score some rows. Each `feval` maps predictions and the Dataset to results."""
        predictions = self._linked(self._margins(data))
        scores = self._scores(data, predictions, lambda: self._labels(data)).items()
        found = [(x, score, x.partition("@")[0] in peer.MAXIMISED) for x, score in scores]
        for function in filter(None, as_list(feval)):
            result = function(predictions.copy(), data)
            found += result if isinstance(result, list) else [result]
        return [EvalResult(name, *result) for result in found]

    def eval_train(self, feval: Any = None) -> list[EvalResult]:
        """Score the training set."""
        assert self.train_set is not None, "this Booster has no training set"
        return self.eval(self.train_set, self._train_data_name, feval)

    def eval_valid(self, feval: Any = None) -> list[EvalResult]:
        """Score the validation sets."""
        sets = zip(self.valid_sets, self.name_valid_sets, strict=True)
        return [result for data, name in sets for result in self.eval(data, name, feval)]

    def _record_best(self, results: list[EvalResult]) -> None:
        self.best_score = defaultdict(dict)
        for result in results:
            self.best_score[result[0]][result[1]] = result[2]

    # The model

    def _rounds(self, num_iteration: int | None, start_iteration: int = 0) -> range:
        if num_iteration is None:
            num_iteration = self.best_iteration if start_iteration <= 0 else 0
        rounds = range(self._n_rounds)[max(start_iteration, 0) :]
        return rounds[:num_iteration] if num_iteration > 0 else rounds

    def predict(
        self,
        data: Any,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        raw_score: bool = False,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        data_has_header: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Predictions, raw scores, leaf indices or SHAP values, by default of the best round."""
        if isinstance(data, Dataset):
            raise TypeError("predict takes the table itself, not a Dataset.")
        rows, rounds = Dataset(data), self._rounds(num_iteration, start_iteration)
        if (
            validate_features
            and rows.cells.names
            and rows.get_feature_name() != self.feature_name()
        ):
            raise DataError(f"expected the columns {self.feature_name()}; got {rows.cells.names}.")
        X, part = self._read(rows), self._part(rounds)
        if kwargs and (jobs := peer.TABLE.read(peer.TABLE.with_main_names(kwargs))["num_threads"]):
            part = copy(part).set_params(n_jobs=max(jobs, -1))
        if pred_leaf:
            return self._leaves(rounds, X, self._leaf_numbers())
        if pred_contrib:
            values = self._contributions(part, X)
            if sparse.issparse(data):
                by_class = np.hsplit(values, self.num_model_per_iteration())
                return [*map(type(data), by_class)] if len(by_class) > 1 else type(data)(values)
            return values
        margin = part.predict_margin(X)
        return margin if raw_score else self._linked(margin)

    def _leaf_numbers(self) -> Any:
        """What numbers the leaves as the model's file does."""
        trees = model_text.trees(self._source) if self._source else None

        def numbers(index: int, values: Floats, nodes: Array) -> Array:
            ids = np.arange(len(values))
            return matching(ids, trees[index]["leaf_value"], values) if trees else ids

        return numbers

    @staticmethod
    def _contributions(part: Any, X: Any) -> Floats:
        """For each output, the SHAP values and then their base. LightGBM weighs by rows."""
        ensemble = part.model_.ensemble
        nodes = copy_records(ensemble.nodes)
        nodes["hess_sum"] = nodes["n_rows"]
        found = edited(part, ensemble=replace(ensemble, nodes=nodes)).explain(X)
        values = np.concatenate([found.values, found.base[:, None]], axis=1)
        return values.reshape(len(values), -1, order="F")

    def feature_importance(self, importance_type: str = "split", iteration: Any = None) -> Array:
        """For each column, the number of its splits or their total "gain"."""
        if importance_type not in ("split", "gain"):
            raise ParameterError.of("{importance_type} must be 'split' or 'gain'.")
        if importance_type == "gain":
            return self._split_totals(self._rounds(iteration), "gain")
        return self._split_totals(self._rounds(iteration), None).astype(np.int32)

    def feature_name(self) -> list[str]:
        """The names of the columns."""
        return model_text.feature_names(self._names, self.num_feature())

    def num_feature(self) -> int:
        """The number of columns."""
        return self._model.n_features_in_

    def current_iteration(self) -> int:
        """The number of rounds."""
        return self._n_rounds

    def num_trees(self) -> int:
        """The number of trees."""
        return self._ensemble.n_trees if self._is_fitted else 0

    def num_model_per_iteration(self) -> int:
        """The number of outputs."""
        return self._ensemble.n_outputs

    @property
    def pandas_categorical(self) -> list[list[Any]]:
        """The categories of each column that had the category type."""
        return self._unplaced or [labels for _, labels in sorted(self._categories.items())]

    def to_slopewood(self) -> Any:
        """The slopewood estimator inside, up to the best round."""
        rounds = self._rounds(None)
        if self._unplaced:
            return load_bytes(self.model_to_string().encode())
        return self._named(rounds)

    def model_to_string(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: Any = None,
    ) -> str:
        """The model in LightGBM's text format, by default up to the best round."""
        rounds = self._rounds(num_iteration, start_iteration)
        if self._source and len(rounds) == self._n_rounds:
            return self._source
        model = self._named(rounds, has_labels=False).model_
        return model_text.write(model, self._params, self._categories, self.pandas_categorical)

    def save_model(self, filename: Any, *rounds: Any, **named: Any) -> Self:
        """Write `model_to_string` to a file, which LightGBM itself can load."""
        files.write(filename, self.model_to_string(*rounds, **named).encode())
        return self

    def model_from_string(self, model_str: str) -> Self:
        """Replace the model with one in LightGBM's text format."""
        estimator, self.params, categories = model_text.read(model_str)
        self._params |= {x: y for x, y in self.params.items() if x in ("objective", "num_class")}
        self._adopt(estimator, model_str, {})
        self._unplaced = categories
        return self

    def dump_model(self, *rounds: Any, object_hook: Any = None, **named: Any) -> Params:
        """The model as nested dicts."""
        dump = model_text.dump(self.model_to_string(*rounds, **named))
        return json.loads(json.dumps(dump), object_hook=object_hook) if object_hook else dump

    def trees_to_dataframe(self) -> Any:
        """A pandas frame with a row for each node."""
        import pandas

        return pandas.DataFrame(model_text.node_rows(self.dump_model()))
