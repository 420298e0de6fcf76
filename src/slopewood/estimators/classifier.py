"""Boosting for class labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin
from sklearn.utils.metaestimators import available_if

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import Communicator
from slopewood.boosting.dataset import Dataset
from slopewood.config.declaration import SHARE, Interval, documented
from slopewood.config.parameters import ClassifierParams
from slopewood.data import targets
from slopewood.data.arguments import FitArgs
from slopewood.data.readers import refuse_rows
from slopewood.errors import ParameterError
from slopewood.estimators.batches import by_batches
from slopewood.estimators.calibrating import Calibrating, OutOfFold
from slopewood.losses.base import Labels, Loss, apply_link, binary_probabilities
from slopewood.losses.classification import Hinge, Logistic, Softmax
from slopewood.losses.custom import user_loss
from slopewood.model.model import Calibration, ConformalScores, Link, Model
from slopewood.uncertainty.conformal import class_scores


def _has_probabilities(estimator: "BoostClassifier") -> bool:
    is_fitted = hasattr(estimator, "model_")
    return estimator.model_.link is not Link.IDENTITY if is_fitted else estimator.loss != "hinge"


def _by_class(given: Mapping[Any, float], classes: Array, name: str, allowed: Interval) -> Floats:
    for label, value in given.items():
        if value not in allowed:
            raise ParameterError(
                f"{name} must be {allowed} for each class; got {value!r} for {label!r}."
            )
    return np.array([given.get(label, 1.0) for label in classes.tolist()], float)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostClassifier(MultiOutputMixin, ClassifierMixin, Calibrating, ClassifierParams):  # type: ignore[misc]
    """Gradient-boosted trees for two classes or more, or for several labels that are 0 or 1.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostClassifier().fit(X, np.where(X[:, 0] < 0.5, "low", "high"))
    >>> model.predict([[0.1], [0.9]]).tolist()
    ['low', 'high']
    """

    def _learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        if len(columns := targets.target_columns(y)) > 1:
            dtype = np.asarray(y).dtype
            labels = np.array([0, 1], dtype if dtype.kind in "biuf" else int)
            return labels, self._read_target(y, n_rows, None)
        classes, codes = targets.read_classes(columns[0], n_rows, weight, comm)
        if any(self._misspelt_classes(classes.tolist())):  # unless only weightless rows have them
            self._check_classes(
                comm.allreduce_sum(targets.read_labels(columns[0], n_rows, "y")[0].tolist())
            )
        return classes, codes[None]

    def _misspelt_classes(self, labels: list[Any]) -> Iterator[tuple[str, Any]]:
        """As in scikit-learn, a dict that covers every class may name more: a fold can lack one."""
        for name in "class_weight", "class_subsample":
            given = getattr(self, name)
            if isinstance(given, Mapping) and any(label not in given for label in labels):
                yield from ((name, label) for label in given if label not in labels)

    def _check_classes(self, labels: list[Any]) -> None:
        for name, label in self._misspelt_classes(labels):
            raise ParameterError(
                f"{name} names {label!r}, which is not a class of y. If only these rows lack it, "
                f"list every class in {name}."
            )

    def _learn_more(self, model: Model, given: FitArgs) -> tuple[Loss, Dataset]:
        assert model.classes is not None
        self._check_classes(model.classes.tolist())
        return super()._learn_more(model, given)

    def _read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        if classes is not None and len(columns := targets.target_columns(y)) == 1:
            return targets.match_classes(columns[0], n_rows, classes, "y")[None]
        labels = targets.read_targets(y, n_rows)
        rule = "0 or 1 (BoostRegressor with loss='softmax' takes soft labels)"
        for own in labels:
            refuse_rows((own != 0) & (own != 1), own, "a y with several columns", rule)
        return labels

    def _make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        assert classes is not None
        is_exclusive = len(classes) > 2
        n_outputs = len(classes) if is_exclusive else len(labels.y)
        if callable(self.loss):
            return user_loss(self.loss, n_outputs, Link.SOFTMAX if is_exclusive else Link.LOGIT)
        if self.loss == "hinge":
            return Hinge(is_exclusive, n_targets=n_outputs)
        return (Softmax if is_exclusive else Logistic)(n_targets=n_outputs)

    def _weigh(self, examples: Dataset, classes: Array | None) -> Dataset:
        if self.class_weight is None and self.class_subsample is None:
            return examples
        assert classes is not None
        labels = examples.labels
        codes = examples.labels.y[0].astype(np.intp)
        if len(labels.y) > 1:
            name = "class_subsample" if self.class_weight is None else "class_weight"
            raise ParameterError(f"{name} has no meaning with several labels; use sample_weight.")
        if self.class_subsample is not None:
            shares = _by_class(self.class_subsample, classes, "class_subsample", SHARE)
            examples = replace(examples, shares=shares[codes])
        if self.class_weight is None:
            return examples
        if self.class_weight == "balanced":
            totals = labels.comm.allreduce_sum(np.bincount(codes, labels.weight, len(classes)))
            factors = 1 / totals.clip(1e-300)
        else:
            factors = _by_class(self.class_weight, classes, "class_weight", Interval(at_least=0))
        weight = factors[codes] * (1.0 if labels.weight is None else labels.weight)
        scaled = targets.read_weight(weight, len(codes), "class_weight", labels.comm)
        return replace(examples, labels=replace(labels, weight=scaled))

    @property
    def classes_(self) -> Array:
        """The labels, in the order of `predict_proba`'s columns; for several labels, positions."""
        model = self._fitted()
        assert model.classes is not None
        is_multilabel = len(model.classes) == 2 and model.ensemble.n_outputs > 1
        return np.arange(model.ensemble.n_outputs) if is_multilabel else model.classes

    def _likeliest(self, margin: Floats) -> Array:
        classes = self.model_.classes
        assert classes is not None
        if len(classes) > 2:
            return classes.take(margin.argmax(axis=0))
        return classes.take(margin[0] > 0 if len(margin) == 1 else margin.T > 0)

    def _chances(self, margin: Floats) -> Floats:
        return binary_probabilities(margin[0]) if len(margin) == 1 else self._predictions(margin)

    @by_batches
    def predict(self, X: Any, start_margin: Any = None) -> Array:
        """Each row's likeliest label, or labels."""
        return self._likeliest(self._margins(X, start_margin))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    @by_batches
    def predict_proba(self, X: Any, start_margin: Any = None) -> Floats:
        """Probabilities of shape (n_rows, n_classes) or (n_rows, n_labels). The hinge has none."""
        return self._chances(self._margins(X, start_margin))

    @available_if(lambda estimator: not _has_probabilities(estimator))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Floats:
        """The hinge loss's margins, under the name that scikit-learn's scorers look for."""
        return self.predict_margin(X)

    def staged_predict(self, X: Any, start_margin: Any = None) -> Iterator[Array]:
        """Yield `predict` after each round's trees."""
        return map(self._likeliest, self._staged_margins(X, start_margin))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def staged_predict_proba(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_proba` after each round's trees."""
        return map(self._chances, self._staged_margins(X, start_margin))

    def _check_calibration(self, loss: Loss, labels: Labels) -> None:
        if len(labels.y) > 1:
            raise ParameterError("intervals needs one class for each row, not several labels.")

    def _outputs(self, margin: Floats, model: Model) -> Floats:
        """Each class's probability or, for the hinge, margin."""
        both = np.concatenate([-margin, margin]) if len(margin) == 1 else margin
        assert model.classes is not None
        # A fit that left some rows out may lack a class.
        outputs = np.full((len(self.classes_), margin.shape[1]), -np.inf)
        places = targets.match_classes(model.classes, len(both), self.classes_, "y")
        outputs[places.astype(np.intp)] = apply_link(model.link, 1, both)
        return outputs

    def _calibration(self, unseen: OutOfFold) -> Calibration:
        labels = unseen.examples.labels.take(unseen.rows)
        scores = np.take_along_axis(class_scores(unseen.outputs), labels.y.astype(np.intp), axis=0)
        return Calibration(self.model_.ensemble, (ConformalScores.of(scores[0], labels.weight),))

    def calibrate(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None
    ) -> Self:
        """A copy whose prediction sets are calibrated on rows that the model has never seen.

        This serves only `predict_set`, and leaves `predict_proba` as it is. To calibrate
        probabilities, as after a fit with `class_weight`, use scikit-learn's
        `CalibratedClassifierCV`.
        """
        return super().calibrate(X, y, sample_weight, start_margin)

    @by_batches
    def predict_set(self, X: Any, level: float = 0.9, start_margin: Any = None) -> Array:
        """Which classes cannot be ruled out, as booleans of shape (n_rows, n_classes).

        At least `level` of new rows have their class in their set, which always holds the
        predicted one. This needs `intervals=True`, or `calibrate`.
        """
        cutoff = self._cutoffs(level, self._table(X))[1]
        outputs = self._outputs(self._margins(X, start_margin), self.model_)
        return (class_scores(outputs) <= cutoff).T

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
