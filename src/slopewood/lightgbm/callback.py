"""LightGBM's callbacks. Each is called with a `CallbackEnv` after a round, or before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from slopewood._standins.settings import Params
from slopewood.errors import ParameterError
from slopewood.lightgbm.basic import EvalResult

_log: list[Any] = [print]


def register_logger(
    logger: Any, info_method_name: str = "info", warning_method_name: Any = None
) -> None:
    """Send the callbacks' messages to a logger, and not to standard output."""
    _log[0] = getattr(logger, info_method_name)


class EarlyStopException(Exception):
    """A callback raises this to end training, with the best round counted from 0."""

    def __init__(self, best_iteration: int, best_score: Sequence[Any]) -> None:
        super().__init__()
        self.best_iteration = best_iteration
        self.best_score = [EvalResult(*result) for result in best_score]


@dataclass
class CallbackEnv:
    """The state of training. Before a round, there are no results."""

    model: Any
    params: Params
    iteration: int
    begin_iteration: int
    end_iteration: int
    evaluation_result_list: Any


def _line(iteration: int, results: Sequence[EvalResult], show_stdv: bool = True) -> str:
    scores = (
        f"{x[0]}'s {x[1]}: {x[2]:g}" + (f" + {x[4]:g}" if show_stdv and len(x) > 4 else "")
        for x in results
    )
    return "\t".join([f"[{iteration + 1}]", *scores])


@dataclass(eq=False)
class log_evaluation:
    """Print the scores every `period` rounds."""

    period: int = 1
    show_stdv: bool = True
    order: ClassVar = 10

    def __call__(self, env: CallbackEnv) -> None:
        if self.period > 0 and env.evaluation_result_list and not (env.iteration + 1) % self.period:
            _log[0](_line(env.iteration, env.evaluation_result_list, self.show_stdv))


@dataclass(eq=False)
class record_evaluation:
    """Record the scores in a dict, by set and by metric."""

    eval_result: dict[str, dict[str, list[float]]]
    order: ClassVar = 20

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            self.eval_result.clear()
        for data, metric, value, _, *spread in env.evaluation_result_list:
            names = [f"{metric}-mean", f"{metric}-stdv"] if spread else [metric]
            for name, score in zip(names, [value, *spread], strict=True):
                self.eval_result.setdefault(data, {}).setdefault(name, []).append(score)


class reset_parameter:
    """Change parameters before each round, by a list or by a function of the round's number."""

    order, before_iteration = 10, True

    def __init__(self, **kwargs: Any) -> None:
        self.kwargs = kwargs

    def __call__(self, env: CallbackEnv) -> None:
        index, n_rounds = (
            env.iteration - env.begin_iteration,
            env.end_iteration - env.begin_iteration,
        )
        for name, values in self.kwargs.items():
            if not callable(values) and len(values) != n_rounds:
                raise ParameterError(f"{name} must list a value for each of the {n_rounds} rounds.")
        params = {x: y(index) if callable(y) else y[index] for x, y in self.kwargs.items()}
        env.model.reset_parameter(params)
        env.params.update(params)


@dataclass(eq=False)
class early_stopping:
    """Stop when any metric on any validation set has not improved for some rounds."""

    stopping_rounds: int
    first_metric_only: bool = False
    verbose: bool = True
    min_delta: Any = 0.0  # the smallest change that counts, or one for each metric
    order: ClassVar = 30
    _best: dict[int, tuple[int, Any]] = field(default_factory=dict, init=False, repr=False)

    def _say(self, text: str) -> None:
        if self.verbose:
            _log[0](text)

    def __call__(self, env: CallbackEnv) -> None:
        results, is_first = env.evaluation_result_list, env.iteration == env.begin_iteration
        if self.stopping_rounds <= 0:
            return
        if not results:
            raise ParameterError("early stopping needs a validation set and a metric.")
        booster = vars(env.model).get("boosters", [env.model])[0]
        if booster._params["boosting"] == "dart":  # later rounds rescale the best round's trees
            return self._say("Early stopping is not available in dart mode") if is_first else None
        if is_first:
            self._best, self._deltas = {}, np.resize(self.min_delta, len(results)).tolist()
            self._say(
                f"Training until validation scores don't improve for {self.stopping_rounds} rounds"
            )
        for i, (data, metric, value, maximize, *_) in enumerate(results):
            best, scores = self._best.setdefault(i, (env.iteration, results))
            if (value - scores[i][2]) * (1 if maximize else -1) > self._deltas[i]:
                best, scores = self._best[i] = env.iteration, results
            if data == booster._train_data_name or (
                self.first_metric_only and metric != results[0][1]
            ):
                continue
            is_stale = env.iteration - best >= self.stopping_rounds
            if is_stale or env.iteration == env.end_iteration - 1:
                reason = "Early stopping, best" if is_stale else "Did not meet early stopping. Best"
                self._say(f"{reason} iteration is:\n{_line(best, scores)}")
                if self.first_metric_only:
                    self._say(f"Evaluated only: {metric}")
                raise EarlyStopException(best, scores)
        return None
