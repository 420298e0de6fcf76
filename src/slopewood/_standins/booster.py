"""The base of both `Booster`s: a `StepwiseFit` while training, and then its fitted estimator.

The estimator knows only a nameless matrix of floats. The names and categories of the user's frame
are kept here, and are put back for files and for `to_slopewood`.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from scipy import sparse

import slopewood as sw
from slopewood._runtime.arrays import Array, Floats
from slopewood._standins.data import Categories, Cells, Rows
from slopewood._standins.objectives import BindMetric, Objective, Score
from slopewood._standins.settings import Params, ParamTable
from slopewood.errors import ColumnTypeError, DataError, InputError, ParameterError
from slopewood.estimators.base import with_model
from slopewood.losses.base import Labels, apply_link
from slopewood.losses.custom import by_row
from slopewood.model.ensemble import Ensemble, copy_records
from slopewood.model.model import Link
from slopewood.model.schema import ColumnKind

_PENALTIES = ("reg_lambda", "reg_alpha", "min_child_weight", "min_gain", "min_category_weight")


class Translation(NamedTuple):
    """A peer's fit in slopewood's terms."""

    settings: Params
    y: Any
    weight: Floats | None
    baseline: Floats
    categorical: list[int]
    hessian_scale: float = 1.0  # the peer's Hessians over slopewood's


def edited(estimator: Any, **changes: Any) -> Any:
    """A copy of an estimator with other fields in its model. Like the peers, it never warns."""
    model = replace(estimator.model_, **changes)
    model.drift_monitor.silence()
    return with_model(estimator, model)


def load_bytes(contents: bytes) -> Any:
    """Load a model from the contents of its file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model")).write_bytes(contents)
        try:
            return sw.load(path)
        except sw.ModelFileError as error:
            raise sw.ModelFileError(str(error).replace(f" {path}", " the model")) from None


def quietly(write: Callable[..., bytes], *args: Any) -> bytes:
    """Run an export. Its warnings are of what the peer's own models do too."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return write(*args)


class BaseBooster:
    """Training, scoring and prediction, given a subclass's translations."""

    _table: ClassVar[ParamTable]
    _objectives: ClassVar[Mapping[str, Objective]]
    _flat_order: ClassVar[Literal["C", "F"]]  # of the raw scores of several outputs in one vector
    _has_baseline_in_first_round: ClassVar[bool]
    _reads_absent_as_missing: ClassVar[bool]  # in a sparse matrix

    def __init__(self, params: Mapping[str, Any] | None) -> None:
        self._params = self._table.read(self._table.with_main_names(params))
        self._names: list[str] | None = None
        self._categories: Categories = {}
        # LightGBM's file does not say which columns its categories are of. The first frame will.
        self._unplaced: list[list[Any]] = []
        self._source: Any = None  # the file that was loaded, until the model changes
        self._estimator: Any = None
        self._is_sparse_fit = False
        self._clear_fit()

    def _clear_fit(self) -> None:
        self._fit: sw.StepwiseFit | None = None
        self._watched: list[Rows] = []  # the training set first
        self._scorers: dict[Rows, dict[str, Score]] = {}
        self._slices: dict[range, Any] = {}
        self._threads: ExitStack | None = None
        self._custom: Any = None
        self._fit_key: Any = None

    def __getstate__(self) -> dict[str, Any]:
        plain = object.__new__(type(self))
        vars(plain).update(vars(self), _estimator=self._model if self._is_fitted else None)
        plain._clear_fit()
        return vars(plain)

    # What a subclass supplies

    def _translate(self, rows: Rows, is_custom: bool) -> Translation:
        raise NotImplementedError

    def _metrics(self) -> Iterator[tuple[str, BindMetric, Any]]:
        """Each metric's name, formula and number."""
        raise NotImplementedError

    def _matrix(self, cells: Cells, categorical: Mapping[int, float], is_training: bool) -> Any:
        """What the estimator reads. `categorical` has the highest code of such columns."""
        raise NotImplementedError

    def _shift(self, rows: Rows, baseline: Floats) -> Any:
        """What the rows' own initial scores add to the model's raw scores."""
        raise NotImplementedError

    @property
    def _objective(self) -> Objective:
        return self._objectives[self._params["objective"]]

    # Training

    def _set(self, params: Mapping[str, Any]) -> None:
        """Change parameters. All but the learning rate need the tables to be binned again."""
        given = self._table.with_main_names(params)
        read = self._table.read(given)
        changed = {x: read[x] for x in given if x in read and str(read[x]) != str(self._params[x])}
        self._params = self._params | changed
        if changed.keys() - {"learning_rate"}:
            self._fit_key, self._scorers = None, {}

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Keep the threads running between rounds."""
        with ExitStack() as self._threads:
            yield
        self._threads = None

    def _finish(self) -> None:
        self._estimator = self._model if self._is_fitted else None
        self._clear_fit()

    def _step(self, rows: Rows, custom: Any, watch: list[Rows]) -> None:
        """Add a round. `custom` maps raw scores and the rows to gradients and Hessians."""
        key = [rows, rows.label, rows.weight, rows.init_score, rows.group, custom is None]
        try:
            if not self._fit_key or any(
                a is not b for a, b in zip(key, self._fit_key, strict=True)
            ):
                self._start(rows, custom is not None, watch)
                self._fit_key = key
            assert self._fit
            self._custom, self._source, self._slices = custom, None, {}
            self._fit.step(self._params["learning_rate"] / self._hessian_scale)
        except InputError as error:  # it names slopewood's parameters
            names = self._table.peer_names
            text = error.message.replacing(lambda x: x._replace(value=names.get(x.value, x.value)))
            raise type(error)(text) from None

    def _start(self, rows: Rows, is_custom: bool, watch: list[Rows]) -> None:
        earlier = self._model if self._is_fitted else None
        if earlier is None:
            self._names, self._categories = rows.cells.names, rows.cells.categories
        if rows.label is None and not is_custom and self._objective.loss != "aft":
            raise DataError.of("the training set needs a {label}.")
        settings, y, weight, baseline, categorical, scale = self._translate(rows, is_custom)
        limits = dict.fromkeys(categorical, np.inf) if earlier is None else self._limits
        X = self._matrix(self._aligned(rows.cells), limits, True)
        if earlier is None:
            limits = {j: np.nanmax(X[:, j], initial=0) for j in categorical}
        else:
            baseline = earlier.model_.ensemble.baseline
        weight = None if is_custom else weight  # a custom objective applies its own weights
        # slopewood scales weights to average 1, so the penalties are scaled with them.
        unit = 1.0 if weight is None or not (weight > 0).any() else weight[weight > 0].mean()
        for name in settings.keys() & _PENALTIES:
            settings[name] /= unit * {"reg_alpha": 1, "min_gain": 1 / scale}.get(name, scale)
        if settings.get("max_delta_step"):
            settings["max_delta_step"] *= scale
        settings |= {"categorical_features": [*limits] or None, "n_jobs": self._n_jobs}
        settings["learning_rate"] = self._params["learning_rate"] / scale
        estimator, y = self._new_estimator(settings, rows, y, weight, baseline, is_custom)
        if earlier is not None:
            classes = np.arange(max(len(baseline), 2))
            estimator.set_params(warm_start=True).model_ = replace(
                earlier.model_,
                needs_start_margin=True,
                link=self._objective.link,
                classes=classes if isinstance(estimator, sw.BoostClassifier) else None,
            )
        start = by_row(baseline[:, None].repeat(len(rows), 1)) + self._shift(rows, baseline)
        others = [other for other in watch if other is not rows]
        tables = {x: self._matrix(self._aligned(x.cells), limits, False) for x in others}
        tables = {x: y for x, y in tables.items() if sparse.issparse(y) == sparse.issparse(X)}
        needs_group = isinstance(estimator, sw.BoostRanker) or settings.get("sampling") == "group"
        group = self._queries(rows) if needs_group else None
        fit = sw.StepwiseFit(estimator, X, y, weight, start, group, [*tables.values()])
        self._fit, self._watched, self._estimator = fit, [rows, *tables], earlier
        self._baseline, self._hessian_scale, self._weight_unit = baseline, scale, unit
        self._highest_codes, self._is_sparse_fit = limits, sparse.issparse(X)
        self._n_earlier_nodes = len(earlier.model_.ensemble.nodes) if earlier else 0
        self._watched_shift = 0.0 if earlier else baseline if len(baseline) > 1 else baseline[0]
        if self._threads:
            self._threads.close()
            self._threads.enter_context(fit)

    def _new_estimator(
        self, settings: Params, rows: Rows, y: Any, weight: Any, baseline: Floats, is_custom: bool
    ) -> tuple[Any, Any]:
        """The kind of estimator that suits the objective and the labels, and its target."""
        objective, params, n_outputs = self._objective, self._params, len(baseline)
        settings = settings | {"loss": objective.loss, "verbose": False}
        if is_custom or objective.derivatives:

            def derivatives(y: Floats, margin: Floats) -> tuple[Any, Any]:
                if objective.derivatives and not is_custom:
                    return objective.derivatives(y, margin, params)
                grad, hess = (self._shaped(x, margin.shape) for x in self._custom(margin, rows))
                return grad, np.maximum(hess, 1e-16)

            for name in "quantile", "leaf_refit", "rank_cutoff", "aft_distribution", "aft_scale":
                settings.pop(name, None)
            settings["loss"] = sw.CustomLoss(derivatives, objective.link, n_outputs)
            return sw.BoostRegressor(**settings), np.zeros(len(rows)) if is_custom else y
        if objective.is_ranking:
            return sw.BoostRanker(**settings), y
        if objective.loss in ("cox", "aft"):
            return sw.BoostSurvival(**settings), y
        # A classifier needs a row of every class, and has one output for two classes.
        is_plain = objective.loss == "softmax" and n_outputs > 2
        is_plain |= objective.loss == "log" and n_outputs == 1
        present: Any = np.unique(y if weight is None else y[weight > 0]) if is_plain else []
        if np.array_equal(present, np.arange(max(n_outputs, 2))):
            settings["loss"] = "log"
            return sw.BoostClassifier(**settings), y
        return sw.BoostRegressor(**settings), self._targets(y) if objective.has_classes else y

    def _targets(self, y: Floats) -> Floats:
        """The target of each output."""
        if not self._objective.has_classes:
            return y
        classes = np.arange(self._params["num_class"])
        if len(classes) < 2 or not np.isin(y, classes).all():
            raise DataError.of(
                "{num_class} must be at least 2, and each {label} a whole number from 0 to one "
                "less; got {} and labels from {:g} to {:g}.",
                *(len(classes), y.min(), y.max()),
            )
        return (y[:, None] == classes).astype(float)

    def _shaped(self, values: Any, shape: tuple[int, ...]) -> Floats:
        """Raw scores or gradients with the rows first, from that form or a flat one."""
        array = np.asarray(values, np.float64)
        if array.size != np.prod(shape):
            raise DataError(
                f"expected a value for each row and output, {shape}; got {array.shape}."
            )
        return array.reshape(shape, order=self._flat_order)

    @staticmethod
    def _queries(rows: Rows) -> Array:
        return np.zeros(len(rows), np.int64) if (ids := rows.query_ids()) is None else ids

    # The model

    @property
    def _is_fitted(self) -> bool:
        return self._fit is not None or self._estimator is not None

    @property
    def _n_rounds(self) -> int:
        if self._fit:
            return self._fit.n_rounds
        return self._estimator.n_estimators_ if self._estimator else 0

    @property
    def _model(self) -> Any:
        """The estimator, with all rounds so far."""
        if self._fit and (not self._estimator or self._estimator.n_estimators_ != self._n_rounds):
            self._estimator = self._in_peers_terms(self._fit.model())
        if self._estimator is None:
            raise ParameterError("this Booster has no model; train it or load one.")
        return self._estimator

    def _in_peers_terms(self, estimator: Any) -> Any:
        """Give a model its baseline, the peer's scale of gains, and each column's highest code."""
        model = estimator.model_
        nodes = copy_records(model.ensemble.nodes)
        added = nodes[self._n_earlier_nodes :]
        added["gain"] *= self._weight_unit / self._hessian_scale
        added["grad_sum"] *= self._weight_unit
        added["hess_sum"] *= self._weight_unit * self._hessian_scale
        if self._is_sparse_fit and self._reads_absent_as_missing:
            added["missing_left"] = added["threshold"] > 0
        encoded = dict(model.schema.encoded)
        for j, code in self._highest_codes.items():
            if encoded[j].categories and int(code) not in encoded[j].codes:
                encoded[j] = replace(encoded[j], categories=(*encoded[j].categories, int(code)))
        if callable(estimator.loss):  # a closure cannot be pickled or saved
            loss = self._objective.loss
            loss = "squared" if self._objective.is_ranking else loss
            estimator.loss = "poisson" if loss in ("cox", "aft") else loss
        return edited(
            estimator.set_params(warm_start=False, device="cpu"),
            ensemble=replace(model.ensemble, nodes=nodes, baseline=self._baseline),
            schema=replace(model.schema, encoded=encoded),
            needs_start_margin=False,
        )

    def _adopt(self, estimator: Any, source: Any, categories: Categories) -> None:
        """Take a model that was loaded from a file."""
        self._clear_fit()
        schema = estimator.model_.schema
        self._names = [*schema.names] if schema.names else None
        self._source, self._categories = source, categories
        schema = replace(schema, names=None, needs_dense=False)
        self._estimator = edited(estimator, schema=schema, link=self._objective.link)

    def _continue(self, earlier: "BaseBooster", rounds: range) -> None:
        """Begin with some rounds of another model."""
        self._names, self._categories = earlier._names, earlier._categories
        self._estimator, self._unplaced = earlier._part(rounds), earlier._unplaced

    def _keep(self, n_rounds: int) -> None:
        """Drop the later rounds."""
        if n_rounds < self._n_rounds:
            self._estimator, self._source = self._part(range(n_rounds)), None
            self._clear_fit()

    def _split_totals(self, rounds: range, field: str | None) -> Floats:
        """For each column, the total of a field over its splits, or their number."""
        model = self._part(rounds).model_
        splits = model.ensemble.nodes[model.ensemble.nodes["left"] > 0]
        schema = model.schema
        sources = np.array([*range(schema.n_columns), *(x.sources[0] for x in schema.derived)])
        amounts = splits[field] if field else None
        return np.bincount(sources[splits["column"]], amounts, schema.n_columns).astype(float)

    def _part(self, rounds: range) -> Any:
        """The estimator with some of its rounds."""
        if (part := self._slices.get(rounds)) is None:
            part = self._model
            ensemble = part.model_.ensemble
            if rounds != range(ensemble.n_rounds):
                by_tree = np.arange(ensemble.n_rounds).repeat(np.diff(ensemble.round_starts))
                ensemble = ensemble.only(np.isin(by_tree, rounds))
            if rounds.start and self._has_baseline_in_first_round:
                ensemble = replace(ensemble, baseline=0 * ensemble.baseline)
            part = edited(part, ensemble=ensemble)
            self._slices = {rounds: part}
        part.n_jobs = self._n_jobs
        return part

    @property
    def _n_jobs(self) -> int | None:
        n_threads = self._params[self._table.peer_names["n_jobs"]]
        return n_threads if n_threads > 0 else None

    @property
    def _ensemble(self) -> Ensemble:
        return self._model.model_.ensemble

    @property
    def _limits(self) -> dict[int, float]:
        columns = self._model.model_.schema.encoded.items()
        return {
            j: max(x.categories, default=0) for j, x in columns if x.kind is ColumnKind.CATEGORIES
        }

    def _named(self, rounds: range, has_labels: bool = True) -> Any:
        """Some rounds, as an estimator that takes the user's own tables."""
        part = self._part(rounds)
        schema = part.model_.schema
        encoded = dict(schema.encoded)
        for j in self._limits.keys() & self._categories.keys() if has_labels else ():
            labels, listed = self._categories[j], encoded[j].categories
            codes = [*listed, *sorted({*range(len(labels))} - {*listed})]
            encoded[j] = replace(encoded[j], categories=tuple(labels[code] for code in codes))
        names = tuple(self._names) if self._names else None
        return edited(part, schema=replace(schema, names=names, encoded=encoded))

    # Prediction

    def _aligned(self, cells: Cells) -> Cells:
        """A table with the training columns' order and codes."""
        names = self._names
        if names and cells.names and cells.names != names:
            plain, wanted = ([x.replace(" ", "_") for x in some] for some in (cells.names, names))
            if sorted(plain) == sorted(wanted) and plain != wanted:
                cells = replace(cells, names=plain).in_order(wanted)
        if self._unplaced and cells.is_frame:
            if len(cells.categories) != len(self._unplaced):
                raise DataError(
                    f"{len(self._unplaced)} columns had the category type in training, but "
                    f"{len(cells.categories)} have it now."
                )
            self._categories = dict(zip(sorted(cells.categories), self._unplaced, strict=True))
        # Like the peers, a model that has never seen a frame takes a frame's own codes.
        is_known = cells.is_frame and (self._categories or names)
        retyped = self._categories.keys() ^ cells.categories.keys() if is_known else ()
        for j in retyped:
            if j < cells.values.shape[1] and not np.isnan(cells.values[:, j]).all():
                raise ColumnTypeError.of(
                    "column {column} has categories in only one of this table and training.",
                    column=cells.names[j] if cells.names else j,
                )
        return replace(cells, values=cells.recoded(self._categories))

    def _read(self, rows: Rows) -> Any:
        cells, n_columns = rows.cells, self._model.n_features_in_
        if cells.values.shape[1] != n_columns:
            raise DataError.of(
                "{X} has {} features, but the model is expecting {} features as input.",
                cells.values.shape[1],
                n_columns,
            )
        return self._matrix(self._aligned(cells), self._limits, False)

    def _margins(self, rows: Rows, rounds: range | None = None) -> Floats:
        """Some rows' raw scores. Those of the training and validation sets are already known."""
        every = range(self._n_rounds)
        if self._fit and rows in self._watched and rounds in (None, every):
            if not (index := self._watched.index(rows)):
                return self._fit.margins()
            margin = self._fit.margins(index - 1) + self._watched_shift
            return margin + self._shift(rows, self._baseline)
        margin = self._part(every if rounds is None else rounds).predict_margin(self._read(rows))
        return margin + self._shift(rows, self._ensemble.baseline)

    def _linked(self, margin: Floats) -> Floats:
        if self._objective.link is Link.IDENTITY:
            return margin
        by_output = np.ascontiguousarray(np.atleast_2d(margin.T))
        return np.ascontiguousarray(by_row(apply_link(self._objective.link, 1, by_output)))

    def _scores(self, rows: Rows, predictions: Floats, y: Callable[[], Any]) -> dict[str, float]:
        """The built-in metrics of some predictions."""
        if (scorers := self._scorers.get(rows)) is None:
            if (metrics := [*self._metrics()]) and y() is None:
                raise DataError.of("a validation set needs a {label}.")
            targets = np.ascontiguousarray(np.atleast_2d(np.transpose(y())))
            labels = Labels(targets, rows.vector("weight"), self._queries(rows))
            scorers = {name: bind(labels, self._params, number) for name, bind, number in metrics}
            self._scorers |= {rows: scorers} if rows in self._watched else {}
        try:
            return {name: score(predictions) for name, score in scorers.items()}
        except (IndexError, ValueError) as error:
            raise ParameterError(
                f"the metrics {', '.join(scorers)} do not all suit these labels and the objective "
                f"{self._params['objective']}."
            ) from error

    def _leaves(self, rounds: range, X: Any, numbers: Callable[..., Array]) -> Array:
        """Each row's leaf in each tree. `numbers` maps a tree, its leaf values and their nodes."""
        part = self._part(rounds)
        leaves, ensemble = part.apply(X), self._ensemble
        for column, index in enumerate(range(*ensemble.round_starts[[rounds.start, rounds.stop]])):
            nodes = ensemble.tree(index).nodes
            by_node, is_leaf = np.zeros(len(nodes), np.int32), nodes["left"] == 0
            by_node[is_leaf] = numbers(index, nodes["value"][is_leaf], np.flatnonzero(is_leaf))
            leaves[:, column] = by_node[leaves[:, column]]
        return leaves


def matching(ids: Array, their_values: Floats, our_values: Floats) -> Array:
    """A file's number for each of our leaves. Loading reorders them, but keeps their values."""
    return ids[np.argsort(their_values, kind="stable")][
        np.argsort(np.argsort(our_values, kind="stable"))
    ]
