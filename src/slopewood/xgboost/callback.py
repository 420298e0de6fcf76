"""XGBoost's callbacks. `evals_log` has the scores by set, metric and round."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from slopewood.errors import ParameterError
from slopewood.formats import files

EvalsLog = dict[str, dict[str, list[Any]]]  # in cross-validation, a score is a mean and its spread
_MAXIMISED = ("auc", "pre", "map", "ndcg")


class TrainingCallback:
    """The base of the callbacks."""

    EvalsLog: ClassVar[Any] = EvalsLog

    def before_training(self, model: Any) -> Any:
        """Return the model to train."""
        return model

    def after_training(self, model: Any) -> Any:
        """Return the model to keep."""
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        """Return whether to stop."""
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        """Return whether to stop."""
        return False


@dataclass(eq=False)
class LearningRateScheduler(TrainingCallback):
    """After each round, take the next round's rate from a list or a function of the round."""

    learning_rates: Any

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        rates = self.learning_rates
        model.set_param("learning_rate", rates(epoch) if callable(rates) else rates[epoch])
        return False


@dataclass(eq=False)
class EarlyStopping(TrainingCallback):
    """Stop when a metric, by default the last of the last set, has not improved for `rounds`."""

    rounds: int
    metric_name: str | None = None
    data_name: str | None = None
    maximize: bool | None = None
    save_best: bool = False
    min_delta: float = 0.0

    def before_training(self, model: Any) -> Any:
        self._first_round = model.num_boosted_rounds()
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        try:
            by_metric = evals_log[self.data_name or [*evals_log][-1]]
            score = by_metric[name := self.metric_name or [*by_metric][-1]][-1]
        except LookupError:
            found = {data: [*by_metric] for data, by_metric in evals_log.items()}
            raise ParameterError(
                f"early stopping needs a validation set and its metric; there are {found}."
            ) from None
        score = score[0] if isinstance(score, tuple) else score
        is_gain = name != "mape" and name.startswith(_MAXIMISED)
        sign = 1 if (is_gain if self.maximize is None else self.maximize) else -1
        if not epoch or sign * (score - model.best_score) > self.min_delta:
            model.set_attr(best_score=score, best_iteration=self._first_round + epoch)
        return self._first_round + epoch - model.best_iteration >= self.rounds

    def after_training(self, model: Any) -> Any:
        if not self.save_best:
            return model
        best = model[: model.best_iteration + 1]
        best.set_attr(**model.attributes())
        return best


@dataclass(eq=False)
class EvaluationMonitor(TrainingCallback):
    """Print the scores every `period` rounds, and after the last."""

    rank: int = 0
    period: int = 1
    show_stdv: bool = False
    logger: Callable[[str], Any] = partial(print, end="")  # noqa: RUF009
    _unprinted = ""

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        parts = [f"[{epoch}]"]
        for data, by_metric in evals_log.items():
            for name, (*_, score) in by_metric.items():
                numbers = score[: 1 + self.show_stdv] if isinstance(score, tuple) else [score]
                parts.append(f"{data}-{name}:" + "+".join(f"{x:.5f}" for x in numbers))
        self._unprinted = "\t".join(parts) + "\n" if evals_log else ""
        if not epoch % self.period:
            self.after_training(model)
        return False

    def after_training(self, model: Any) -> Any:
        if self._unprinted:
            self.logger(self._unprinted)
        self._unprinted = ""
        return model


@dataclass(eq=False)
class TrainingCheckPoint(TrainingCallback):
    """Save the model every `interval` rounds."""

    directory: Any
    name: str = "model"
    as_pickle: bool = False
    interval: int = 100

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if epoch and not epoch % self.interval:
            stem = Path(self.directory, f"{self.name}_{model.num_boosted_rounds() - 1}")
            contents = pickle.dumps(model) if self.as_pickle else bytes(model.save_raw())
            files.write(f"{stem}.{'pkl' if self.as_pickle else 'ubj'}", contents)
        return False
