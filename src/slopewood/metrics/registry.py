"""Looking up metrics by name, checking them against the loss, and binding them to rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.config.declaration import FRACTION, Interval
from slopewood.errors import DataError, ParameterError
from slopewood.losses.base import Labels, Loss
from slopewood.losses.classification import Hinge
from slopewood.losses.custom import UserLoss, by_row
from slopewood.losses.likelihood import Likelihood
from slopewood.losses.ranking import Ranking
from slopewood.losses.survival import Cox, FailureTime, Survival
from slopewood.metrics import curves, formulas
from slopewood.metrics.formulas import Bind, Score, is_multiclass
from slopewood.model.model import Link

_NO_CUTOFF = 2**31
_POSITIVE = Interval(above=0)
_CUTOFF = Interval(whole=True, at_least=1)


@dataclass(frozen=True)
class Metric:
    """A custom evaluation metric, and whether higher or lower is better.

    Parameters
    ----------
    function : callable
        Maps `(y, prediction)` to a number. If the rows have weights, it is also given
        `sample_weight`. For a classifier, `y` holds indices into `classes_` and `prediction` holds
        probabilities, which with two classes are those of the second.
    greater_is_better : bool, default=False
        Whether early stopping should maximise the metric.
    name : str, optional
        The name under which the metric is reported. The default is the function's name.
    """

    function: Callable[..., float]
    greater_is_better: bool = False
    name: str | None = None

    def __call__(self, y: Floats, prediction: Floats, **weights: Floats) -> float:
        return self.function(y, prediction, **weights)


class Scorer(NamedTuple):
    """A metric that is bound to some rows."""

    name: str
    sign: float  # -1 if greater is better, so that a lower signed score is always better
    score: Score


class _Entry(NamedTuple):
    bind: Bind
    supports: Callable[[Loss], bool]
    sign: float = 1.0  # -1 if greater is better, so that a lower signed score is always better
    numbers: Interval | None = None  # the values that may follow an @ in the name


def _is_numeric(loss: Loss) -> bool:
    is_aligned = loss.n_outputs == loss.n_targets * loss.n_levels or isinstance(loss, Likelihood)
    return is_aligned and not isinstance(loss, Ranking | Survival | Hinge)


def _is_binary(loss: Loss) -> bool:
    return loss.link is Link.LOGIT or isinstance(loss, Hinge)


def _has_classes(loss: Loss) -> bool:
    return _is_binary(loss) or is_multiclass(loss)


def _is_a(kind: type[Loss]) -> Callable[[Loss], bool]:
    return lambda loss: isinstance(loss, kind)


_METRICS = {
    "rmse": _Entry(formulas.rmse, _is_numeric),
    "rmsle": _Entry(formulas.rmsle, _is_numeric),
    "mae": _Entry(formulas.mae, _is_numeric),
    "mape": _Entry(formulas.mape, _is_numeric),
    "mphe": _Entry(formulas.pseudo_huber, _is_numeric, numbers=_POSITIVE),
    "quantile": _Entry(formulas.asymmetric_error(1), _is_numeric, numbers=FRACTION),
    "expectile": _Entry(formulas.asymmetric_error(2), _is_numeric, numbers=FRACTION),
    "poisson-nloglik": _Entry(formulas.poisson, _is_numeric),
    "gamma-nloglik": _Entry(formulas.gamma, _is_numeric),
    "tweedie-nloglik": _Entry(formulas.tweedie, _is_numeric, numbers=_POSITIVE),
    "poisson-deviance": _Entry(formulas.deviance(1), _is_numeric),
    "gamma-deviance": _Entry(formulas.deviance(2), _is_numeric),
    "tweedie-deviance": _Entry(formulas.deviance(None), _is_numeric, numbers=Interval(at_least=1)),
    "gini": _Entry(formulas.gini, _is_numeric, -1),
    "logloss": _Entry(formulas.log_loss, lambda loss: loss.link is Link.LOGIT),
    "hinge": _Entry(formulas.hinge, _is_a(Hinge)),
    "error": _Entry(formulas.error, _is_binary, numbers=_POSITIVE),
    "mlogloss": _Entry(formulas.multiclass_log_loss, lambda loss: loss.link is Link.SOFTMAX),
    "merror": _Entry(formulas.multiclass_error, is_multiclass),
    "auc": _Entry(formulas.auc(curves.roc_auc), _has_classes, -1),
    "aucpr": _Entry(formulas.auc(curves.pr_auc), _has_classes, -1),
    "ndcg": _Entry(formulas.ranking("ndcg", _NO_CUTOFF), _is_a(Ranking), -1, _CUTOFF),
    "map": _Entry(formulas.ranking("map", _NO_CUTOFF), _is_a(Ranking), -1, _CUTOFF),
    "pre": _Entry(formulas.ranking("pre", 32), _is_a(Ranking), -1, _CUTOFF),
    "pair-accuracy": _Entry(formulas.pair_accuracy, _is_a(Ranking), -1),
    "cox-nloglik": _Entry(formulas.cox_log_loss, _is_a(Cox)),
    "aft-nloglik": _Entry(formulas.aft_log_loss, _is_a(FailureTime)),
    "interval-regression-accuracy": _Entry(formulas.interval_accuracy, _is_a(FailureTime), -1),
    "concordance": _Entry(formulas.concordance, _is_a(Survival), -1),
    "nloglik": _Entry(formulas.density_log_loss, _is_a(Likelihood)),
    "rescaled-nloglik": _Entry(formulas.rescaled_log_loss, _is_a(Likelihood)),
    "crps": _Entry(formulas.crps, _is_a(Likelihood)),
    "loss-change": _Entry(formulas.loss_change, _is_a(UserLoss)),
}


def _parse_number(text: str) -> float | None:
    if text.isdecimal():
        return int(text)
    return float(text) if text.replace(".", "", 1).isdecimal() else None


def _look_up(name: str, loss: Loss) -> tuple[_Entry, float | None]:
    stem, at, suffix = name.partition("@")
    supported = {key: entry for key, entry in _METRICS.items() if entry.supports(loss)}
    if stem not in supported:
        raise ParameterError.of(
            "{metric} must be a function or one of {} with {loss:{!r}}; got {!r}.",
            ", ".join(supported),
            loss.name,
            name,
        )
    entry = supported[stem]
    if not at:
        return entry, None
    if entry.numbers is None:
        raise ParameterError.of("{metric} {!r} does not take {!r}.", stem, at + suffix)
    if (number := _parse_number(suffix)) not in entry.numbers:
        raise ParameterError.of(
            "{metric} {!r} does not take {!r}; the @ is for {}.", stem, at + suffix, entry.numbers
        )
    return entry, number


@formulas.on_all_rows
def _bind_custom(labels: Labels, loss: Loss, metric: Metric, name: str) -> Score:
    weights = {} if labels.weight is None else {"sample_weight": labels.weight}

    def score(margin: Floats) -> float:
        predicted = by_row(loss.predictions(margin)).copy()
        found = metric(by_row(labels.y).copy(), predicted, **weights)
        if np.ndim(found) or np.asarray(found).dtype.kind not in "iuf" or np.isnan(found):
            raise DataError(f"the metric {name!r} must return one number; got {found!r:.60}.")
        return float(found)

    return score


def _as_list(metric: Any) -> Sequence[Any]:
    return metric if isinstance(metric, list | tuple) else [metric]


def list_metrics(metric: Any, loss: Loss) -> list[str | Metric]:
    """The metrics that the parameter asks for, checked against the loss."""
    listed = _as_list(metric)
    found: list[str | Metric] = []
    if not listed:
        raise ParameterError.of("{metric} must list at least one metric.")
    for item in listed:
        if isinstance(item, str):
            found.append(name := loss.metric if item == "auto" else item)
            _look_up(name, loss)
        elif callable(item):
            found.append(item if isinstance(item, Metric) else Metric(item))
        else:
            raise ParameterError.of(
                "{metric} must be a name, a function or a Metric; got {!r}.", item
            )
    return found


def is_greater_better(metric: Any, name: str) -> bool:
    """Whether greater is better for the last metric listed, which is reported as `name`."""
    last = _as_list(metric)[-1]
    if isinstance(last, str):
        return _METRICS[name.split()[0].partition("@")[0]].sign < 0
    return isinstance(last, Metric) and last.greater_is_better


def bind_metrics(metric: Any, loss: Loss, labels: Labels) -> list[Scorer]:
    """Scorers for some rows, under distinct names."""
    scorers: dict[str, Scorer] = {}
    for item in list_metrics(metric, loss):
        if isinstance(item, Metric):
            name = item.name or str(getattr(item.function, "__name__", "metric"))
            sign = -1.0 if item.greater_is_better else 1.0
            scorer = Scorer(name, sign, _bind_custom(labels, loss, item, name))
        else:
            entry, number = _look_up(item, loss)
            scorer = Scorer(item, entry.sign, entry.bind(labels, loss, number))
        name = f"{scorer.name} {len(scorers) + 1}" if scorer.name in scorers else scorer.name
        scorers[name] = scorer._replace(name=name)
    return list(scorers.values())
