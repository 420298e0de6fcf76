"""The forms in which a stand-in lists its peer's objectives and metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._standins.settings import Params
from slopewood.losses.base import Labels, Loss
from slopewood.losses.regression import Quantile, Squared
from slopewood.metrics import formulas
from slopewood.model.model import Link

Score = Callable[[Floats], float]  # of predictions, rows first
BindMetric = Callable[[Labels, Params, Any], Score]  # the third argument is the number after an @
_LINKS = {"log": Link.LOGIT, "softmax": Link.SOFTMAX}
_LINKS |= dict.fromkeys(("poisson", "gamma", "tweedie", "cox", "aft"), Link.LOG)
_TINY = 1e-15


class Objective(NamedTuple):
    """A peer's objective.

    Where the peer takes other Newton steps than slopewood's `loss`, `derivatives` gives them from
    the target, the raw score and the parameters. The loss then only describes the fitted model.
    """

    loss: str
    metric: str
    derivatives: Callable[[Floats, Floats, Params], tuple[Any, Any]] | None = None
    has_classes: bool = False  # whether there is an output for each class

    @property
    def link(self) -> Link:
        """How raw scores become predictions."""
        return _LINKS.get(self.loss, Link.IDENTITY)

    @property
    def is_ranking(self) -> bool:
        """Whether it needs queries."""
        return self.loss in ("ndcg", "map", "pairwise", "xe_ndcg")

    def margin_of(self, prediction: Any) -> Floats:
        """The raw score of a constant prediction."""
        mean = np.atleast_1d(prediction).astype(float)
        if self.link is Link.LOGIT:
            mean = mean.clip(_TINY, 1 - _TINY) / (1 - mean).clip(_TINY)
        return mean if self.link is Link.IDENTITY else np.log(mean.clip(_TINY))


def average(y: Floats, weight: Floats | None) -> Floats:
    """The weighted mean of each target. Bad rows are left for the fit to report."""
    is_usable = weight is None or weight.sum() > 0
    return np.atleast_1d(np.nan_to_num(np.average(y, 0, weight if is_usable else None)))


def quantile(y: Floats, weight: Floats | None, levels: Any) -> Floats:
    """Some weighted quantiles of each target."""
    labels = Labels(np.atleast_2d(np.nan_to_num(y).T), weight)
    return Quantile(tuple(np.ravel(levels).clip(0, 1))).baseline(labels, None)


def tweedie(y: Floats, margin: Floats, power: float) -> tuple[Floats, Floats]:
    """The gradient and the exact Hessian of the Tweedie deviance."""
    observed, expected = y * np.exp((1 - power) * margin), np.exp((2 - power) * margin)
    return expected - observed, (power - 1) * observed + (2 - power) * expected


def poisson(y: Floats, margin: Floats, log_damping: float) -> tuple[Floats, Floats]:
    """The gradient of the Poisson deviance, and a Hessian that is enlarged to damp the steps."""
    mean = np.exp(margin)
    return mean - y, mean * np.exp(log_damping)


def ours(
    bind: formulas.Bind, number: str | None = None, loss: Callable[[Params], Loss] | None = None
) -> BindMetric:
    """One of slopewood's metrics, for predictions of any objective.

    `number` names the parameter that holds its setting. A metric that needs a `loss` with a log
    link is given the predictions' logarithms.
    """

    def bind_ours(labels: Labels, params: Params, suffix: Any) -> Score:
        setting = params[number] if suffix is None and number else suffix
        score = bind(labels, loss(params) if loss else Squared(), setting)
        return lambda p: score(np.atleast_2d(np.log(p.clip(1e-300)).T if loss else p.T))

    return bind_ours


def mean_of(formula: Callable[[Floats, Floats, Params], Any]) -> BindMetric:
    """The weighted mean of a function of the target, the prediction and the parameters."""

    def bind(labels: Labels, params: Params, _: Any) -> Score:
        y = labels.y[0] if len(labels.y) == 1 else labels.y.T
        if labels.weight is None:
            return lambda p: float(formula(y, p, params).mean())
        return lambda p: float(labels.allreduce_mean(formula(y, p, params).T).mean())

    return bind


def of_true_class(y: Floats, probabilities: Floats) -> Floats:
    """Each row's probability of its own class."""
    return probabilities[np.arange(len(y)), y.astype(np.intp)]


multiclass_log_loss = mean_of(lambda y, p, _: -np.log(of_true_class(y, p).clip(_TINY)))
