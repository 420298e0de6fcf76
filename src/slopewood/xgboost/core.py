"""`Booster`."""

import json
import os
from collections.abc import Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats
from slopewood._standins.booster import BaseBooster, Translation, matching
from slopewood._standins.data import Cells, Rows
from slopewood._standins.objectives import BindMetric, average, quantile
from slopewood._standins.settings import Params, as_list, without_category_settings
from slopewood.errors import DataError, InputError, ParameterError
from slopewood.formats import files
from slopewood.losses.custom import by_row
from slopewood.model.schema import Schema
from slopewood.xgboost import document
from slopewood.xgboost import params as peer
from slopewood.xgboost.data import DMatrix

XGBoostError = InputError
_MAX_DENSE_CELLS = 2**28  # a gibibyte of float32
_MIN_DENSE_SHARE = 0.05  # a table with fewer stored cells is faster to fit in its sparse form
_SMALL_CELLS = 2**20


def as_dict(params: Any) -> Params:
    """Parameters may also be pairs, among which `eval_metric` may be repeated."""
    pairs = [*params.items()] if isinstance(params, Mapping) else [*(params or ())]
    metrics = [x for name, value in pairs if name == "eval_metric" for x in as_list(value)]
    return dict(pairs) | ({"eval_metric": metrics} if metrics else {})


def _with_gaps(cells: Any) -> Array:
    """A sparse matrix as a dense one, with NaN for its absent cells."""
    if cells.shape[0] * cells.shape[1] > _MAX_DENSE_CELLS:
        raise DataError(
            "absent cells are missing values, so this sparse matrix would have to be made dense, "
            f"but it has over {_MAX_DENSE_CELLS:,} cells. To fit, store only positive values; to "
            "explain, give fewer rows at a time."
        )
    dense, stored = np.full(cells.shape, np.nan, np.float32), cells.tocoo()
    dense[stored.row, stored.col] = stored.data
    return dense


def _suits_sparse_fit(cells: Any) -> bool:
    """Whether a matrix is large and mostly absent, with every stored value above 0."""
    n_cells = cells.shape[0] * cells.shape[1]
    is_large = n_cells > min(max(cells.nnz / _MIN_DENSE_SHARE, _SMALL_CELLS), _MAX_DENSE_CELLS)
    return is_large and bool((cells.data > 0).all())


def _attribute(name: str, kind: type) -> Any:
    def get(self: "Booster") -> Any:
        if (value := self.attr(name)) is None:
            raise AttributeError(f"{name} is only defined when early stopping is used.")
        return kind(value)

    return property(get, lambda self, value: self.set_attr(**{name: value}))


class Booster(BaseBooster):
    """A model: a new one, or one from XGBoost's JSON or UBJSON format."""

    _table, _objectives = peer.TABLE, peer.OBJECTIVES
    _flat_order, _has_baseline_in_first_round, _reads_absent_as_missing = "C", False, True
    best_iteration, best_score = _attribute("best_iteration", int), _attribute("best_score", float)

    def __init__(self, params: Any = None, cache: Any = None, model_file: Any = None) -> None:
        given = as_dict(params)
        super().__init__(peer.LINEAR_DEFAULTS if given.get("booster") == "gblinear" else {})
        if int(given.get("num_class") or 0) > 1 and model_file is None:
            given.setdefault("objective", "multi:softmax")
        self._attributes: dict[str, str] = {}
        self._cache: list[Rows] = [*(cache or ())]
        self.feature_types = self._cache[0].feature_types if cache else None  # type: ignore[attr-defined]
        if isinstance(model_file, Booster):
            vars(self).update(model_file.__getstate__(), _cache=self._cache)
        elif model_file is not None:
            self.load_model(model_file)
        has_categories = "c" in (self.feature_types or ())
        self.set_param(given if has_categories else without_category_settings(given))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": [], "_attributes": dict(self._attributes)}

    # Translation

    def _translate(self, rows: Any, is_custom: bool) -> Translation:
        params, objective = self._params, self._objective
        names = rows.feature_names
        y, weight = self._labels(rows), rows.vector("weight")
        total = len(rows) if weight is None else weight.sum()
        settings = peer.settings(params, Schema(rows.num_col(), names and tuple(names)), total)
        shares = [settings.get(f"colsample{x}", 1) for x in ("", "_bylevel", "_bynode")]
        if rows.feature_weights is not None and min(shares) < 1:
            settings["feature_weights"] = rows.feature_weights
        n_outputs = self._count_outputs(y, is_custom)
        takes_scale = objective.loss == "log" or params["objective"] == "reg:squarederror"
        if is_scaled := takes_scale and params["scale_pos_weight"] != 1 and not is_custom:
            if y.ndim > 1:
                raise ParameterError.of("{scale_pos_weight} needs a single label for each row.")
            weight = np.where(y == 1, params["scale_pos_weight"], 1) * (
                1 if weight is None else weight
            )
        baseline = np.resize(self._intercept(y, weight, is_custom, is_scaled), n_outputs)
        if objective.loss in ("cox", "aft") and not is_custom:
            y = {"lower": y[:, 0], "upper": y[:, 1]}
        elif objective.loss == "ndcg":
            y = peer.with_gains(y, params)
        is_softmax = objective.loss == "softmax" and not is_custom
        scale = 2 * (n_outputs - 1) / n_outputs if is_softmax else 1.0
        categorical = [j for j, kind in enumerate(rows.feature_types or ()) if kind == "c"]
        return Translation(settings, y, weight, baseline, categorical, scale)

    def _count_outputs(self, y: Any, is_custom: bool) -> int:
        objective, n_classes = self._objective, self._params["num_class"]
        if objective.has_classes or (is_custom and n_classes > 1):
            return max(n_classes, 1)
        if n_classes > 1:
            raise ParameterError.of("{num_class} needs a multiclass {objective}.")
        n_targets = (
            1 if y is None or y.ndim == 1 or objective.loss in ("cox", "aft") else y.shape[1]
        )
        return n_targets * (
            len(peer.levels(self._params)) or 1 if objective.loss == "quantile" else 1
        )

    def _labels(self, rows: Any) -> Any:
        """The labels, or the bounds of survival times."""
        if self._objective.loss == "aft":
            if rows.label_lower_bound is None or rows.label_upper_bound is None:
                raise DataError.of("AFT needs {label_lower_bound} and {label_upper_bound}.")
            return np.column_stack([rows.label_lower_bound, rows.label_upper_bound])
        y = rows.vector("label")
        is_cox = self._objective.loss == "cox" and y is not None  # a negative time is censored
        return np.column_stack([abs(y), np.where(y > 0, y, np.inf)]) if is_cox else y

    def _intercept(self, y: Any, weight: Any, is_custom: bool, is_scaled: bool) -> Floats:
        """The raw score to start from."""
        params, objective = self._params, self._objective
        is_raw = objective.has_classes or params["objective"] == "binary:logitraw"
        score = [*map(float, as_list(params["base_score"]))]
        if score or is_custom or not params["boost_from_average"] or objective.loss == "aft":
            return np.array(score or 0.5) if is_raw else objective.margin_of(score or 0.5)
        if objective.is_ranking or objective.loss == "cox":
            return np.zeros(1)
        if objective.loss in ("absolute", "quantile"):
            return quantile(y, weight, peer.levels(params) if objective.loss == "quantile" else 0.5)
        mean = average(self._targets(y), weight)
        if objective.has_classes:
            return (logs := np.log(mean + 1e-6)) - logs.mean()
        if params["objective"] == "binary:hinge":
            return mean.round()
        if is_scaled and objective.loss == "log":  # XGBoost then takes one Newton step from 0
            return 4 * mean - 2
        if objective.derivatives and objective.loss in ("squared", "huber"):  # and here too
            grad, hess = objective.derivatives(y, 0 * y, params)
            return -average(grad, weight) / average(hess, weight)
        return mean if is_raw else objective.margin_of(mean)

    def _metrics(self) -> Iterator[tuple[str, BindMetric, Any]]:
        return peer.listed_metrics(self._params, self._objective.metric)

    def _matrix(self, cells: Cells, categorical: Mapping[int, float], is_training: bool) -> Any:
        """Absent cells are missing. They can stay as zeros if those take the same branches."""
        X = cells.values
        if self._params["booster"] == "gblinear":
            return X if sparse.issparse(X) else np.nan_to_num(X, posinf=np.inf, neginf=-np.inf)
        if is_training:
            self._is_sparse_fit = sparse.issparse(X) and _suits_sparse_fit(X)
        if not sparse.issparse(X):
            return X
        is_same = not categorical and (self._is_sparse_fit or (self._is_fitted and not is_training))
        if is_same and self._is_fitted:
            splits = self._ensemble.nodes[self._ensemble.nodes["left"] > 0]
            is_same = (splits["missing_left"] == (splits["threshold"] > 0)).all()
        return X if is_same else _with_gaps(X)

    def _shift(self, rows: Rows, baseline: Floats) -> Any:
        if rows.init_score is None:
            return 0.0
        return by_row(
            self._shaped(rows.init_score, (len(rows), len(baseline))).T - baseline[:, None]
        )

    # Training

    def set_param(self, params: Any, value: Any = None) -> None:
        """Change one parameter or several."""
        self._set({params: value} if isinstance(params, str) else as_dict(params))

    def update(self, dtrain: DMatrix, iteration: int = 0, fobj: Any = None) -> None:
        """Add a round. `fobj` maps raw scores and the DMatrix to gradients and Hessians."""
        if not isinstance(dtrain, DMatrix):
            raise TypeError(f"the training set must be a DMatrix; got {type(dtrain).__name__}.")
        self._step(dtrain, fobj, self._cache)

    def boost(self, dtrain: DMatrix, iteration: int, grad: Any, hess: Any) -> None:
        """Add a round from some gradients and Hessians."""
        self.update(dtrain, iteration, lambda *_: (grad, hess))

    def reset(self) -> Self:
        """Release the data of training."""
        self._finish()
        self._cache = []
        return self

    def _output(self, margin: Floats, has_labels: bool = True) -> Floats:
        name = self._params["objective"]
        if name == "binary:hinge":
            return (margin > 0).astype(float)
        if name == "multi:softmax" and has_labels:
            return margin.argmax(axis=1).astype(float)
        if name == "reg:quantileerror" and margin.ndim > 1:
            return np.sort(margin, axis=1)
        return margin if name == "binary:logitraw" else self._linked(margin)

    def _results(self, data: DMatrix, feval: Any, output_margin: bool) -> dict[str, float]:
        margin = self._margins(data)
        scores = self._scores(data, self._output(margin, False), lambda: self._labels(data))
        if feval:
            found = feval(margin if output_margin else self._output(margin), data)
            scores |= {x: float(y) for x, y in (found if isinstance(found, list) else [found])}
        return scores

    def eval_set(
        self, evals: Any, iteration: int = 0, feval: Any = None, output_margin: bool = True
    ) -> str:
        """A line with the scores of some pairs of a DMatrix and its name."""
        by_set = ((name, self._results(data, feval, output_margin)) for data, name in evals)
        scores = (f"{name}-{x}:{y}" for name, found in by_set for x, y in found.items())
        return "\t".join([f"[{iteration}]", *scores])

    def eval(self, data: DMatrix, name: str = "eval", iteration: int = 0) -> str:
        """A line with the scores of some rows."""
        return self.eval_set([(data, name)], iteration)

    # Prediction

    def _rounds(self, iteration_range: Any = (0, 0)) -> range:
        first, stop = iteration_range[0], iteration_range[1] or self._n_rounds
        if not 0 <= first <= stop <= self._n_rounds:
            raise ParameterError.of("{iteration_range} must be within {} rounds.", self._n_rounds)
        return range(first, stop)

    def predict(
        self,
        data: DMatrix,
        output_margin: bool = False,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        approx_contribs: bool = False,
        pred_interactions: bool = False,
        validate_features: bool = True,
        training: bool = False,
        iteration_range: Any = (0, 0),
        strict_shape: bool = False,
    ) -> Array:
        """Predictions, raw scores, leaves or SHAP values, by default of all rounds."""
        if not isinstance(data, DMatrix):
            raise TypeError(f"predict takes a DMatrix; got {type(data).__name__}.")
        if validate_features and self._names and (data.feature_names or self._names) != self._names:
            raise DataError(f"feature_names mismatch: {self._names} {data.feature_names}")
        rounds = self._rounds(iteration_range)
        if approx_contribs:
            raise ParameterError.of("{approx_contribs} is not supported; the exact ones are fast.")
        if pred_leaf:
            leaves = self._leaves(rounds, self._read(data), self._leaf_numbers())
            n_outputs = self._ensemble.n_outputs
            by_round = leaves.reshape(len(data), len(rounds), -1, n_outputs).swapaxes(2, 3)
            found = by_round if strict_shape else by_row(leaves.T)
        elif pred_contribs or pred_interactions:
            found = self._contributions(data, rounds, pred_interactions)
            found = found if strict_shape or found.shape[1] > 1 else found[:, 0]
        else:
            margin = self._predict_margins(data, rounds)
            found = margin if output_margin else self._output(margin)
            found = found.reshape(len(data), -1) if strict_shape else found
        return np.ascontiguousarray(found, np.float32)

    def _predict_margins(self, data: DMatrix, rounds: range) -> Floats:
        if not self._is_fitted:  # a script that calls `boost` predicts before its first round
            baseline = self._translate(data, is_custom=True).baseline
            return by_row(baseline[:, None].repeat(len(data), 1)) + self._shift(data, baseline)
        n_rows = max(_MAX_DENSE_CELLS // 8 // data.num_col(), 1)
        if sparse.issparse(data.cells.values) and len(data) > n_rows:  # it may be made dense
            parts = np.array_split(np.arange(len(data)), -(-len(data) // n_rows))
            return np.concatenate([self._margins(data.take(rows), rounds) for rows in parts])
        return self._margins(data, rounds)

    def _leaf_numbers(self) -> Any:
        """What numbers the leaves as the model's file does."""
        trees = document.trees(self._source) if self._source else None

        def numbers(index: int, values: Floats, nodes: Array) -> Array:
            if not trees:
                return nodes
            ids = np.array([x["nodeid"] for x in document.nodes(trees[index]) if "leaf" in x])
            return matching(ids, np.array(trees[index]["split_conditions"])[ids], values)

        return numbers

    def _contributions(self, data: DMatrix, rounds: range, has_pairs: bool) -> Floats:
        """SHAP values by row and output, with their base in a further column."""
        why = self._part(rounds).explain(self._read(data), interactions=has_pairs)
        base = (why.base + self._shift(data, self._ensemble.baseline)).reshape(len(data), -1)
        values, n_axes = (why.interactions, 2) if has_pairs else (why.values, 1)
        values = np.moveaxis(values.reshape(*values.shape[: 1 + n_axes], -1), -1, 1)
        values = np.ascontiguousarray(np.pad(values, [(0, 0)] * 2 + [(0, 1)] * n_axes))
        values.reshape(*base.shape, -1)[..., -1] = base
        return values

    def inplace_predict(
        self,
        data: Any,
        iteration_range: Any = (0, 0),
        predict_type: str = "value",
        missing: float = np.nan,
        validate_features: bool = True,
        base_margin: Any = None,
        strict_shape: bool = False,
    ) -> Array:
        """`predict` for a table that is not a DMatrix."""
        return self.predict(
            DMatrix(data, base_margin=base_margin, missing=missing),
            output_margin=predict_type == "margin",
            validate_features=validate_features,
            iteration_range=iteration_range,
            strict_shape=strict_shape,
        )

    # The model

    def __getitem__(self, rounds: Any) -> Self:
        every = range(self._n_rounds)
        part = self.copy()
        part._continue(
            self,
            every[rounds] if isinstance(rounds, slice) else range(every[rounds], every[rounds] + 1),
        )
        part._source = None
        part.set_attr(best_iteration=None, best_score=None)
        return part

    def copy(self) -> Self:
        """An independent copy."""
        return copy(self)

    def attr(self, key: str) -> str | None:
        """One of the attributes that are saved with the model."""
        return self._attributes.get(key)

    def attributes(self) -> dict[str, str]:
        """All of those attributes."""
        return dict(self._attributes)

    def set_attr(self, **kwargs: Any) -> None:
        """Set attributes, or with None remove them."""
        merged = (self._attributes | kwargs).items()
        self._attributes = {name: str(value) for name, value in merged if value is not None}

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the columns, if they have any."""
        return self._names

    @feature_names.setter
    def feature_names(self, names: Any) -> None:
        self._names = None if names is None else [*map(str, names)]

    def _column_names(self) -> list[str]:
        return self._names or [f"f{j}" for j in range(self.num_features())]

    def num_features(self) -> int:
        """The number of columns."""
        return self._model.n_features_in_

    def num_boosted_rounds(self) -> int:
        """The number of rounds."""
        return self._n_rounds

    def _coefficients(self) -> tuple[Floats, Floats]:
        """The linear booster's slopes and intercepts, by output."""
        origin = np.zeros((1, self.num_features()))
        slopes = self._model.slopes(origin).reshape(origin.size, -1).T
        return by_row(slopes), self._model.predict_margin(origin).ravel()

    def get_score(self, fmap: str = "", importance_type: str = "weight") -> dict[str, float]:
        """For each used column, its number of splits, or their mean or total gain or cover."""
        fields = {"weight": None, "gain": "gain", "cover": "hess_sum"}
        if fmap:
            raise ParameterError.of("{fmap} is not supported; set feature_names.")
        if importance_type not in (*fields, "total_gain", "total_cover"):
            raise ParameterError.of("{importance_type} cannot be {!r}.", importance_type)
        if self._params["booster"] == "gblinear":
            return dict(zip(self._column_names(), self._coefficients()[0].T.tolist(), strict=True))
        counts = self._split_totals(self._rounds(), None)
        totals = self._split_totals(self._rounds(), fields[importance_type.removeprefix("total_")])
        scores = totals / counts.clip(1) if importance_type in ("gain", "cover") else totals
        names = self._column_names()
        return {names[j]: scores[j].item() for j in np.flatnonzero(counts)}

    def get_fscore(self, fmap: str = "") -> dict[str, float]:
        """For each column that is used, its number of splits."""
        return self.get_score(fmap)

    def to_slopewood(self) -> Any:
        """The slopewood estimator inside, with all rounds."""
        return self._named(self._rounds())

    def _document(self, is_json: bool = True) -> Params:
        """UBJSON needs arrays of the right types, so it is never made from a loaded document."""
        found = (is_json and self._source) or document.write(
            self.to_slopewood().model_, self._params
        )
        extras = {"attributes": self._attributes, "feature_names": self._names or []}
        return found | {"learner": found["learner"] | extras}

    def save_raw(self, raw_format: str = "ubj") -> bytearray:
        """The contents of a file, as "ubj" or "json"."""
        is_json = raw_format == "json"
        return bytearray(document.encode(self._document(is_json), is_json))

    def save_model(self, fname: Any) -> None:
        """Write a file that XGBoost itself can load: JSON if its suffix is .json, else UBJSON."""
        files.write(fname, bytes(self.save_raw(Path(fname).suffix.lower()[1:])))

    def load_model(self, fname: Any) -> None:
        """Replace the model with one from a file, or from its contents."""
        is_path = isinstance(fname, str | os.PathLike)
        found = document.decode(Path(fname).expanduser().read_bytes() if is_path else bytes(fname))
        estimator, params, categories = document.read(found)
        self._set(params)
        self._adopt(estimator, found, categories)
        self._attributes = dict(found["learner"].get("attributes", {}))
        self.feature_types = found["learner"].get("feature_types") or None

    def save_config(self) -> str:
        """The objective, the model's shape and the parameters of the trees, as JSON."""
        learner = document.configuration(self._model.model_, self._params)
        params = {name: str(value) for name, value in self._params.items() if value is not None}
        booster = {"name": self._params["booster"], "tree_train_param": params}
        return json.dumps({"learner": learner | {"gradient_booster": booster}})

    def get_dump(
        self, fmap: str = "", with_stats: bool = False, dump_format: str = "text"
    ) -> list[str]:
        """Each tree as "text" or "json"."""
        if fmap or dump_format not in ("text", "json"):
            raise ParameterError.of("{fmap} and {dump_format:'dot'} are not supported.")
        show = document.tree_json if dump_format == "json" else document.tree_text
        names = self._column_names()
        return [show(tree, names, with_stats) for tree in document.trees(self._document())]

    def dump_model(
        self, fout: Any, fmap: str = "", with_stats: bool = False, dump_format: str = "text"
    ) -> None:
        """Write `get_dump` to a path or an open file."""
        trees = self.get_dump(fmap, with_stats, dump_format)
        text = "".join(f"booster[{index}]:\n{tree}" for index, tree in enumerate(trees))
        text = "[\n" + ",\n".join(trees) + "\n]" if dump_format == "json" else text
        fout.write(text) if hasattr(fout, "write") else files.write(fout, text.encode())

    def trees_to_dataframe(self, fmap: str = "") -> Any:
        """A pandas frame with a row for each node."""
        import pandas

        return pandas.DataFrame(document.node_rows(self._document(), self._column_names()))
