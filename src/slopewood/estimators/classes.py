"""The public estimators: their parameters, and the methods that only some of them have."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from slopewood._runtime.arrays import Array, Floats
from slopewood.config import parameters
from slopewood.config.declaration import Interval, signature_of
from slopewood.config.resolve import require_cpu
from slopewood.ebm.rating import rating_columns
from slopewood.ebm.terms import Shape, intercept, list_shapes
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import BaseBoostEstimator, ConformalMixin, IntervalMixin
from slopewood.estimators.batches import by_batches
from slopewood.estimators.updating import UpdateMixin
from slopewood.model.model import Link
from slopewood.uncertainty import conformal, survival
from slopewood.uncertainty.distributional import Distribution, Uncertainty, virtual_ensemble

_N_MEMBERS = Interval(whole=True, at_least=2)


class BoostRegressor(MultiOutputMixin, RegressorMixin, IntervalMixin, UpdateMixin):  # type: ignore[misc]
    """Gradient-boosted trees for one numeric target or several.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostRegressor(linear_leaves=True).fit(X, 2 * X[:, 0])
    >>> model.predict([[0.25]]).round(2)
    array([0.5])
    """

    _params_class: ClassVar[type] = parameters.RegressorParams
    _implied_settings: ClassVar = {"task": "regression"}

    @signature_of(parameters.RegressorParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    @by_batches
    def predict_interval(
        self, X: Any, level: float = 0.9, start_margin: Any = None
    ) -> tuple[Floats, Floats]:
        """Conformal prediction intervals: lower and upper bounds, each shaped like `y`.

        About `level` of new targets lie between them. This needs `intervals=True`, or `calibrate`.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(size=(2000, 1))
        >>> y = rng.normal(0, X[:, 0])
        >>> model = sw.BoostRegressor(n_estimators=20, intervals=True).fit(X, y)
        >>> lower, upper = model.predict_interval([[0.2], [0.9]], level=0.9)
        >>> bool(upper[1] - lower[1] > 2 * (upper[0] - lower[0]))
        True
        """
        return self.model_.intervals(X, level, start_margin, self.device, self.n_jobs)

    @by_batches
    def confidence_interval(
        self, X: Any, level: float = 0.95, start_margin: Any = None
    ) -> tuple[Floats, Floats]:
        """Lower and upper bounds for the mean of each row's target, each shaped like `y`.

        They leave out the noise of a single target, unlike `predict_interval`. This needs
        `booster="boulevard"`.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(size=(2000, 1))
        >>> model = sw.BoostRegressor(booster="boulevard").fit(X, rng.normal(4 * X[:, 0]))
        >>> lower, upper = model.confidence_interval([[0.5]])
        >>> bool(1.5 < lower[0] < 2 < upper[0] < 2.5)
        True
        """
        return self.model_.confidence_intervals(X, level, start_margin, self.device, self.n_jobs)


def _has_probabilities(estimator: "BoostClassifier") -> bool:
    is_fitted = hasattr(estimator, "model_")
    return estimator.model_.link is not Link.IDENTITY if is_fitted else estimator.loss != "hinge"


class BoostClassifier(MultiOutputMixin, ClassifierMixin, ConformalMixin, UpdateMixin):  # type: ignore[misc]
    """Gradient-boosted trees for binary, multiclass and multilabel classification.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostClassifier().fit(X, np.where(X[:, 0] < 0.5, "low", "high"))
    >>> model.predict([[0.1], [0.9]]).tolist()
    ['low', 'high']
    """

    _params_class: ClassVar[type] = parameters.ClassifierParams
    _implied_settings: ClassVar = {"task": "classification"}

    @signature_of(parameters.ClassifierParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> Array:
        """The classes, in the order of `predict_proba`'s columns.

        For a multilabel target, they are the positions of its columns.
        """
        model = self.model_
        assert model.classes is not None
        is_multilabel = len(model.classes) == 2 and model.ensemble.n_outputs > 1
        return np.arange(model.ensemble.n_outputs) if is_multilabel else model.classes

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    @by_batches
    def predict_proba(self, X: Any, start_margin: Any = None) -> Floats:
        """Probabilities of shape (n_rows, n_classes) or (n_rows, n_labels). Hinge loss has none."""
        model = self.model_
        return model.probabilities(model.margins(X, start_margin, self.device, self.n_jobs))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba_one(self, record: Mapping[str, Any], start_margin: Any = None) -> Floats:
        """`predict_proba` for one raw record, which is given as for `predict_one`."""
        model = self.model_
        return model.probabilities(model.record_margins(record, start_margin, self.device))[0]

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def staged_predict_proba(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_proba` after each boosting round."""
        stages = self.model_.staged_margins(X, start_margin, self.device, self.n_jobs)
        return map(self.model_.probabilities, stages)

    def decision_function(self, X: Any, start_margin: Any = None) -> Floats:
        """`predict_margin`, under the name that scikit-learn's tools look for."""
        return self.predict_margin(X, start_margin)

    @by_batches
    def predict_set(self, X: Any, level: float = 0.9, start_margin: Any = None) -> Array:
        """Conformal prediction sets: the classes that cannot be ruled out for each row.

        The result holds booleans, of shape (n_rows, n_classes). At least `level` of new rows have
        their class in their set, which always holds the predicted class. This needs
        `intervals=True`, or `calibrate`.
        """
        return self.model_.class_sets(X, level, start_margin, self.device, self.n_jobs)


class BoostRanker(BaseBoostEstimator):
    """Learning to rank: boosted trees whose scores put each query's most relevant rows first.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.random.default_rng(0).random((400, 2))
    >>> relevance, query = (3 * X[:, 0]).astype(int), np.arange(400) % 40
    >>> model = sw.BoostRanker(n_estimators=20).fit(X, relevance, group=query)
    >>> model.score(X, relevance, group=query) > 0.99
    True
    """

    _params_class = parameters.RankerParams
    _implied_settings: ClassVar = {"task": "ranking"}
    # A ranker cannot do without its groups, so scikit-learn routes them without being asked.
    __metadata_request__fit: ClassVar = {"group": True, "eval_group": True}
    __metadata_request__score: ClassVar = {"group": True}

    @signature_of(parameters.RankerParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    def score(self, X: Any, y: Any, group: Any = None, sample_weight: Any = None) -> float:
        """The mean NDCG of the groups."""
        if group is None:
            raise DataError.of(
                "a ranker needs {group} to score rows. A search passes it on only after "
                "sklearn.set_config(enable_metadata_routing=True); then call "
                "search.fit(X, y, group=query, groups=query), with cv=GroupKFold()."
            )
        return self.evaluate(X, y, sample_weight, group=group, metric="ndcg")["ndcg"]


class BoostSurvival(UpdateMixin):
    """Survival analysis: boosted trees that predict a relative hazard (Cox) or a time (AFT).

    `y` has two columns: a time and a flag that is 1 for an event. Columns named `lower` and `upper`
    give intervals instead, which may begin at 0 or end at infinity.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(1, 9, 200).reshape(-1, 1)
    >>> y = {"time": X[:, 0].clip(max=7), "event": X[:, 0] < 7}
    >>> sw.BoostSurvival(loss="aft", n_estimators=50).fit(X, y).predict([[3.0]]).round()
    array([3.])
    """

    _params_class = parameters.SurvivalParams
    _implied_settings: ClassVar = {"task": "survival"}

    @signature_of(parameters.SurvivalParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    @property
    def aft_scale_(self) -> float:
        """The scale of the noise that an AFT model was fitted with, whether given or learned."""
        # Models that were imported, or saved in format version 1, have only the parameter.
        scale = self.model_.aft_scale or self.aft_scale
        if scale not in Interval(above=0):
            raise AttributeError("only a model that was fitted with loss='aft' has a scale.")
        return float(scale)

    @by_batches
    def predict_survival(self, X: Any, times: Any, start_margin: Any = None) -> Floats:
        """Survival curves: the probability of no event by each time, of shape (n_rows, n_times).

        Cox uses Breslow's baseline hazard, which stays level after the last event in training.
        AFT uses the distribution of its noise.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> X = np.tile([[1], [4]], (2000, 1))
        >>> y = {"time": np.random.default_rng(0).exponential(X[:, 0]), "event": np.ones(4000)}
        >>> sw.BoostSurvival(n_estimators=50).fit(X, y).predict_survival(X[:2], [0, 1]).round(1)
        array([[1. , 0.4],
               [1. , 0.8]])
        """
        model, times = self.model_, survival.read_times(times)
        margin = model.margins(X, start_margin, self.device, self.n_jobs)[0]
        if model.baseline_hazard:
            return survival.cox_survival(model.baseline_hazard, margin, times)
        if self.loss == "cox":
            raise ParameterError(
                "predict_survival needs a baseline hazard, which a Cox model lacks if it was "
                "edited, combined, imported or saved in format version 1. Call fit or refresh."
            )
        if not hasattr(self, "aft_scale_"):
            raise ParameterError.of("predict_survival needs the {aft_scale} of the model's fit.")
        return survival.aft_survival(self.aft_distribution, self.aft_scale_, margin, times)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Harrell's concordance index."""
        return self.evaluate(X, y, sample_weight, metric="concordance")["concordance"]


class BoostDistribution(RegressorMixin, IntervalMixin, BaseBoostEstimator):  # type: ignore[misc]
    """Distributional regression: boosted trees for each parameter of the target's distribution.

    `predict` gives the mean of each row's distribution.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> rng = np.random.default_rng(0)
    >>> X = rng.integers(1, 4, size=(3000, 1))
    >>> model = sw.BoostDistribution().fit(X, rng.normal(10, X[:, 0]))
    >>> model.predict_distribution([[1], [3]]).parameters["scale"].round()
    array([1., 3.])
    """

    _params_class = parameters.DistributionParams
    _implied_settings: ClassVar = {"task": "distribution"}

    @signature_of(parameters.DistributionParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # `score` is not R²
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean log likelihood."""
        return -self.evaluate(X, y, sample_weight, metric="nloglik")["nloglik"]

    def predict_distribution(self, X: Any, start_margin: Any = None) -> Distribution:
        """Each row's distribution, for its mean, variance, quantiles, density and samples."""
        model = self.model_
        return Distribution(model.family, model.margins(X, start_margin, self.device, self.n_jobs))

    @by_batches
    def predict_interval(
        self, X: Any, level: float = 0.9, start_margin: Any = None
    ) -> tuple[Floats, Floats]:
        """The lower and upper bounds of the central `level` of each row's distribution.

        After `intervals=True` or `calibrate`, they are adjusted to hold `level` of new targets.
        """
        conformal.check_level(level)
        model = self.model_
        tail: Floats | float = (1 - level) / 2
        if self.intervals or model.calibration:
            tail = -conformal.cutoffs(model, level, model.read(X, self.device))[0]
        margin = model.margins(X, start_margin, self.device, self.n_jobs)
        return conformal.central_interval(model.family.scipy_distribution(margin), tail)

    def predict_uncertainty(
        self, X: Any, n_members: int = 10, start_margin: Any = None
    ) -> Uncertainty:
        """Model and data uncertainty, from `n_members` stages in the second half of the fit."""
        require_cpu(self.device, "predict_uncertainty")
        model, n_rounds = self.model_, self.n_estimators_
        model.refuse_flow("predict_uncertainty")
        if n_members not in _N_MEMBERS:
            raise ParameterError.of("{n_members} must be {}; got {!r}.", _N_MEMBERS, n_members)
        if n_rounds < 2 * n_members:
            raise ParameterError.of(
                "{n_members:{}} needs {} rounds, but the model has {}.",
                n_members,
                2 * n_members,
                n_rounds,
            )
        if self.booster == "dart":
            raise ParameterError(
                "predict_uncertainty needs the model of earlier rounds, which DART rescales."
            )
        table, margin = model.read_to_predict(X, start_margin, self.device)
        return virtual_ensemble(model.family, model.ensemble, margin, table, n_members, self.n_jobs)


class AdditiveMixin(BaseBoostEstimator):
    """For the explainable boosting machines."""

    @property
    def intercept_(self) -> Floats:
        """For each output, the raw score before any shape, offset or start margin is added."""
        return intercept(self.model_)

    def shapes(self, level: float | None = None) -> list[Shape]:
        """The shape function of each term, the most important first.

        The terms and `intercept_` add up to the raw score. Each value has a pointwise confidence
        band, whose `level` is 0.95 by default. A model with `n_bags=1`, or whose trees were edited,
        has no bands and refuses a `level`.
        """
        if level is not None:
            conformal.check_level(level)
        return list_shapes(self.model_, level)

    def rating_table(
        self, level: float | None = None, backend: Literal["pandas", "polars", "pyarrow"] = "pandas"
    ) -> Any:
        """The whole model as a data frame, with a row for the intercept and for each term's cells.

        The columns are `term`, `label`, `rows`, `value`, `lower` and `upper`. Where they apply,
        there are also `second_label` for pairs, `output`, `exposure`, and for a log link
        `relativity`, `relativity_lower` and `relativity_upper`.

        Parameters
        ----------
        level : float, optional
            As for `shapes`.
        backend : "pandas", "polars" or "pyarrow", default="pandas"
            The library whose kind of table is returned.
        """
        if backend not in ("pandas", "polars", "pyarrow"):
            raise ParameterError.of(
                "{backend} must be 'pandas', 'polars' or 'pyarrow'; got {!r}.", backend
            )
        import narwhals

        columns = rating_columns(self.model_, self.shapes(level), self.model_.output_names())
        return narwhals.from_dict(columns, backend=backend).to_native()


class AdditiveRegressor(BoostRegressor, AdditiveMixin):
    """An explainable boosting machine (EBM) for numeric targets.

    The model is a sum of terms, each a function of one column or two. Each round of the fitted
    model is one term.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.tile([[0], [1]], (100, 1))
    >>> shape = sw.AdditiveRegressor().fit(X, 4 * X[:, 0]).shapes()[0]
    >>> shape.axes[0].labels, shape.values.round()
    (('below 0.5', '0.5 and up', 'missing'), array([-2.,  2.,  0.]))
    """

    _params_class = parameters.AdditiveRegressorParams
    _implied_settings: ClassVar = {"task": "regression", "booster": "additive"}

    @signature_of(parameters.AdditiveRegressorParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)


class AdditiveClassifier(BoostClassifier, AdditiveMixin):
    """An explainable boosting machine (EBM) for classification. Its terms are in log odds.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.AdditiveClassifier().fit(X, np.where(X[:, 0] < 0.5, "low", "high"))
    >>> model.predict([[0.1], [0.9]]).tolist()
    ['low', 'high']
    """

    _params_class = parameters.AdditiveClassifierParams
    _implied_settings: ClassVar = {"task": "classification", "booster": "additive"}

    @signature_of(parameters.AdditiveClassifierParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)


KINDS: dict[str, type[BaseBoostEstimator]] = {
    kind.__name__: kind
    for kind in (
        BoostRegressor,
        BoostClassifier,
        BoostRanker,
        BoostSurvival,
        BoostDistribution,
        AdditiveRegressor,
        AdditiveClassifier,
    )
}
