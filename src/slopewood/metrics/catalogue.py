"""Every metric by name, and the user's own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from slopewood.arrays import Floats
from slopewood.errors import DataError, ParameterError
from slopewood.losses.base import Loss, Truth
from slopewood.losses.classification import Hinge, indicators
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.losses.ranking import Ranking, check_relevance
from slopewood.losses.regression import Huber, Quantile, Tweedie
from slopewood.losses.survival import Cox, FailureTime, RiskSets, Survival
from slopewood.losses.user import UserLoss, by_row
from slopewood.metrics import ordering
from slopewood.model.model import Link

Score = Callable[[Floats], float]  # from margins (outputs, rows)
Formula = Callable[[Floats, Floats, Any, float | None], Floats]  # y, prediction, loss, number
_LEAST_CHANCE = 1e-16
_WHOLE_LIST = 2**31


@dataclass(frozen=True)
class Metric:
    """A function from `(y, prediction)` to a number, and which way is better.

    Rows with weights are scored by `function(y, prediction, sample_weight=...)`. A classifier
    passes positions in `classes_`, and probabilities: of the second class, if there are two.
    """

    function: Callable[..., float]
    greater_is_better: bool = False
    name: str | None = None

    def __call__(self, y: Floats, prediction: Floats, **weights: Floats) -> float:
        return self.function(y, prediction, **weights)


class Scorer(NamedTuple):
    """A metric that is bound to some rows."""

    name: str
    sign: float  # makes lower better
    score: Score


class _Entry(NamedTuple):
    bind: Callable[[Truth, Any, float | None], Score]
    suits: Callable[[Loss], bool]
    sign: float = 1.0
    takes_number: bool = False


def _targets(truth: Truth, loss: Loss) -> Floats:
    if loss.link is Link.SOFTMAX or isinstance(loss, Hinge):
        return indicators(truth, loss.n_outputs)
    return truth.y.repeat(loss.n_levels, axis=0)


def _mean_of(formula: Formula) -> Callable[[Truth, Loss, float | None], Score]:
    def bind(truth: Truth, loss: Loss, number: float | None) -> Score:
        y = _targets(truth, loss)
        return lambda m: float(truth.mean(formula(y, loss.predictions(m), loss, number)).mean())

    return bind


def _root_mean_square(transform: Callable[[Floats], Floats]) -> Callable[..., Score]:
    def bind(truth: Truth, loss: Loss, _: object) -> Score:
        y = transform(_targets(truth, loss))
        # This keeps the squares within float64's range.
        unit = float(truth.shard.max(np.abs(y).max(initial=0))) or 1.0

        def score(margin: Floats) -> float:
            errors = (transform(loss.predictions(margin)) - y) / unit
            return unit * math.sqrt(truth.mean(errors * errors).mean())

        return score

    return bind


def _on_all_rows(bind: Callable[..., Score]) -> Callable[..., Score]:
    """For a metric that is no mean: every shard gets all targets and margins."""

    def bind_all(truth: Truth, *others: Any) -> Score:
        score = bind(truth.gathered(), *others)
        return lambda margin: score(truth.shard.joined(margin))

    return bind_all


def _log(chance: Floats) -> Floats:
    return np.log(np.maximum(chance, _LEAST_CHANCE))


def _class_log_loss(truth: Truth, loss: Loss, _: object) -> Score:
    if len(truth.y) > 1:
        return lambda m: -float(truth.mean(truth.y * _log(loss.predictions(m))).sum())
    own = truth.y[0].astype(np.intp), np.arange(len(truth))
    return lambda margin: -float(truth.mean(_log(loss.predictions(margin)[own])))


def _pseudo_huber(y: Floats, predicted: Floats, loss: Loss, delta: float | None) -> Floats:
    deltas = np.c_[[delta] if delta else loss.deltas if isinstance(loss, Huber) else [1.0]]
    return deltas**2 * (np.hypot(1, (y - predicted) / deltas) - 1)


def _asymmetric(power: int) -> Formula:
    def formula(y: Floats, predicted: Floats, loss: Loss, level: float | None) -> Floats:
        own = loss.levels * loss.n_targets if isinstance(loss, Quantile) else [0.5]
        levels = np.c_[[level] if level else list(own)]
        return np.where(y > predicted, levels, 1 - levels) * np.abs(y - predicted) ** power

    return formula


def _tweedie(y: Floats, mean: Floats, loss: Loss, power: float | None) -> Floats:
    power, mean = power or (loss.power if isinstance(loss, Tweedie) else 1.5), mean.clip(1e-300)
    if power == 1:
        return mean - y * np.log(mean) + gammaln(y + 1)
    if power == 2:
        return y / mean + np.log(mean)
    return mean ** (2 - power) / (2 - power) - y * mean ** (1 - power) / (1 - power)


def _wrong(y: Floats, predicted: Floats, loss: Loss, threshold: float | None) -> Floats:
    usual = 0.0 if isinstance(loss, Hinge) else 0.5
    return np.where(predicted > (usual if threshold is None else threshold), 1 - y, y)


def _area(area: Callable[[Floats, Floats, Floats | None], float]) -> Callable[..., Score]:
    """Several classes each stand against the rest, and count by their share of the rows."""

    def bind(truth: Truth, loss: Loss, _: object) -> Score:
        y = _targets(truth, loss)
        shares = truth.mean(y) if _is_multiclass(loss) else np.ones(len(y))
        return lambda margin: float(
            np.ma.average(
                np.ma.masked_invalid(
                    [
                        area(*own, truth.weight)
                        for own in zip(y, loss.predictions(margin), strict=True)
                    ]
                ),
                weights=shares,
                keepdims=True,
            ).filled(np.nan)[0]
        )

    return _on_all_rows(bind)


def _top(kind: str, usual: int) -> Callable[..., Score]:
    def bind(truth: Truth, loss: Loss, cutoff: float | None) -> Score:
        if kind == "ndcg":
            check_relevance(truth, loss)
        return ordering.ranking_scorer(truth, kind, int(cutoff or usual))

    return bind


@_on_all_rows
def _pair_accuracy(truth: Truth, loss: Loss, _: object) -> Score:
    weight = None if truth.weight is None else np.sqrt(truth.weight)
    return lambda m: ordering.concordance(
        truth.y[0], np.ones(len(truth)), m[0], weight, truth.group
    )


def survival_concordance(truth: Truth, is_hazard: bool) -> Score:
    """Harrell's index. A time censored at t outlasts an event at t."""
    is_exact, sign = truth.y[0] == truth.y[1], -1.0 if is_hazard else 1.0
    level = 2.0 * np.unique(truth.y[0], return_inverse=True)[1] + ~is_exact
    return lambda m: ordering.concordance(level, is_exact * 1.0, sign * m[0], truth.weight, None)


def _within_bounds(truth: Truth, loss: Loss, _: object) -> Score:
    return lambda m: float(truth.mean((truth.y[0] <= np.exp(m[0])) & (np.exp(m[0]) <= truth.y[1])))


def _loss_change(truth: Truth, loss: UserLoss, _: object) -> Score:
    """A user's function gives no loss, so integrate its gradient along the margins' path."""
    before: tuple[Floats, Floats] | None = None
    change = 0.0

    def score(margin: Floats) -> float:
        nonlocal before, change
        grad = loss.evaluate(truth, margin)[0]
        if before is not None:
            change += float(truth.mean(0.5 * (grad + before[1]) * (margin - before[0])).sum())
        before = margin.copy(), grad
        return change

    return score


def _rescaled_log_loss(truth: Truth, loss: Likelihood, _: object) -> Score:
    """The loss once the spread is corrected by the constant that suits these rows best."""
    rescale = Rescaler(loss, truth)
    return lambda m: -float(truth.mean(loss.log_density(truth.y[0], m + rescale(m)[:, None])))


def _is_numeric(loss: Loss) -> bool:
    is_aligned = loss.n_outputs == loss.n_targets * loss.n_levels or isinstance(loss, Likelihood)
    return is_aligned and not isinstance(loss, Ranking | Survival | Hinge)


def _is_binary(loss: Loss) -> bool:
    return loss.link is Link.LOGIT or isinstance(loss, Hinge)


def _is_multiclass(loss: Loss) -> bool:
    return loss.link is Link.SOFTMAX or (isinstance(loss, Hinge) and loss.is_exclusive)


def _has_classes(loss: Loss) -> bool:
    return _is_binary(loss) or _is_multiclass(loss)


def _is_a(kind: type[Loss]) -> Callable[[Loss], bool]:
    return lambda loss: isinstance(loss, kind)


_CATALOGUE = {
    "rmse": _Entry(_root_mean_square(lambda y: y), _is_numeric),
    "rmsle": _Entry(_root_mean_square(lambda y: np.log1p(y.clip(-1 + 1e-6))), _is_numeric),
    "mae": _Entry(_mean_of(lambda y, p, *_: np.abs(y - p)), _is_numeric),
    "mape": _Entry(_mean_of(lambda y, p, *_: np.abs(y - p) / np.abs(y).clip(2e-16)), _is_numeric),
    "mphe": _Entry(_mean_of(_pseudo_huber), _is_numeric, takes_number=True),
    "quantile": _Entry(_mean_of(_asymmetric(1)), _is_numeric, takes_number=True),
    "expectile": _Entry(_mean_of(_asymmetric(2)), _is_numeric, takes_number=True),
    "poisson-nloglik": _Entry(_mean_of(lambda y, p, loss, _: _tweedie(y, p, loss, 1)), _is_numeric),
    "gamma-nloglik": _Entry(_mean_of(lambda y, p, loss, _: _tweedie(y, p, loss, 2)), _is_numeric),
    "tweedie-nloglik": _Entry(_mean_of(_tweedie), _is_numeric, takes_number=True),
    "logloss": _Entry(
        _mean_of(lambda y, p, *_: (y - 1) * _log(1 - p) - y * _log(p)),
        lambda loss: loss.link is Link.LOGIT,
    ),
    "hinge": _Entry(_mean_of(lambda y, p, *_: (1 - (2 * y - 1) * p).clip(0)), _is_a(Hinge)),
    "error": _Entry(_mean_of(_wrong), _is_binary, takes_number=True),
    "mlogloss": _Entry(_class_log_loss, lambda loss: loss.link is Link.SOFTMAX),
    "merror": _Entry(
        _mean_of(lambda y, p, *_: 1 - np.take_along_axis(y, p.argmax(0)[None], 0)), _is_multiclass
    ),
    "auc": _Entry(_area(ordering.roc_area), _has_classes, -1),
    "aucpr": _Entry(_area(ordering.precision_area), _has_classes, -1),
    "ndcg": _Entry(_top("ndcg", _WHOLE_LIST), _is_a(Ranking), -1, True),
    "map": _Entry(_top("map", _WHOLE_LIST), _is_a(Ranking), -1, True),
    "pre": _Entry(_top("pre", 32), _is_a(Ranking), -1, True),
    "pair-accuracy": _Entry(_pair_accuracy, _is_a(Ranking), -1),
    "cox-nloglik": _Entry(lambda truth, *_: RiskSets(truth).loss, _is_a(Cox)),
    "aft-nloglik": _Entry(
        lambda truth, loss, _: lambda m: float(truth.mean(loss.row_losses(truth, m))),
        _is_a(FailureTime),
    ),
    "interval-regression-accuracy": _Entry(_within_bounds, _is_a(FailureTime), -1),
    "concordance": _Entry(
        lambda truth, loss, _: survival_concordance(truth, isinstance(loss, Cox)),
        _is_a(Survival),
        -1,
    ),
    "nloglik": _Entry(
        lambda truth, loss, _: lambda m: -float(truth.mean(loss.log_density(truth.y[0], m))),
        _is_a(Likelihood),
    ),
    "rescaled-nloglik": _Entry(_rescaled_log_loss, _is_a(Likelihood)),
    "crps": _Entry(
        lambda truth, loss, _: lambda m: float(truth.mean(loss.crps(truth.y[0], m))),
        _is_a(Likelihood),
    ),
    "loss-change": _Entry(_loss_change, _is_a(UserLoss)),
}


def _look_up(name: str, loss: Loss) -> tuple[_Entry, float | None]:
    stem, at, suffix = name.partition("@")
    suited = {key: entry for key, entry in _CATALOGUE.items() if entry.suits(loss)}
    if stem not in suited:
        raise ParameterError(
            f"with loss={loss.name!r}, metric must be a function or one of {', '.join(suited)}; "
            f"got {name!r}."
        )
    if not at:
        return suited[stem], None
    is_number = (
        suffix.isdecimal() if suited[stem].sign < 0 else suffix.replace(".", "", 1).isdecimal()
    )
    if not (suited[stem].takes_number and is_number and float(suffix) > 0):
        raise ParameterError(f"metric {stem!r} does not take {at + suffix!r}.")
    return suited[stem], float(suffix)


@_on_all_rows
def _bind_own(truth: Truth, loss: Loss, metric: Metric, name: str) -> Score:
    weights = {} if truth.weight is None else {"sample_weight": truth.weight}

    def score(margin: Floats) -> float:
        predicted = by_row(loss.predictions(margin)).copy()
        found = metric(by_row(truth.y).copy(), predicted, **weights)
        if np.ndim(found) or np.asarray(found).dtype.kind not in "iuf" or np.isnan(found):
            raise DataError(f"the metric {name!r} must return one number; got {found!r:.60}.")
        return float(found)

    return score


def list_metrics(metric: Any, loss: Loss) -> list[str | Metric]:
    """The metrics that the parameter asks for, checked against the loss."""
    listed: Sequence[Any] = metric if isinstance(metric, list | tuple) else [metric]
    found: list[str | Metric] = []
    if not listed:
        raise ParameterError("metric must list at least one metric.")
    for item in listed:
        if isinstance(item, str):
            found.append(name := loss.metric if item == "auto" else item)
            _look_up(name, loss)
        elif callable(item):
            found.append(item if isinstance(item, Metric) else Metric(item))
        else:
            raise ParameterError(f"metric must be a name, a function or a Metric; got {item!r}.")
    return found


def is_greater_better(metric: Any, name: str) -> bool:
    """Which way the last of some metrics is better, given the name that it is reported under."""
    last = metric[-1] if isinstance(metric, list | tuple) else metric
    if isinstance(last, str):
        return _CATALOGUE[name.split()[0].partition("@")[0]].sign < 0
    return isinstance(last, Metric) and last.greater_is_better


def bind_metrics(metric: Any, loss: Loss, truth: Truth) -> list[Scorer]:
    """Scorers for some rows, under distinct names."""
    scorers: dict[str, Scorer] = {}
    for item in list_metrics(metric, loss):
        if isinstance(item, Metric):
            name = item.name or str(getattr(item.function, "__name__", "metric"))
            sign = -1.0 if item.greater_is_better else 1.0
            scorer = Scorer(name, sign, _bind_own(truth, loss, item, name))
        else:
            entry, number = _look_up(item, loss)
            scorer = Scorer(item, entry.sign, entry.bind(truth, loss, number))
        name = f"{scorer.name} {len(scorers) + 1}" if scorer.name in scorers else scorer.name
        scorers[name] = scorer._replace(name=name)
    return list(scorers.values())
