"""The default recipe: derive columns, try several kinds of fit, and blend the ones that help.

Running a recipe's fits side by side. On a small table that beats sharing out each tree.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.parallel import ThreadPool, count_threads
from slopewood.automl import features
from slopewood.automl.candidates import SCOUT, CandidateSpec, SearchBudget, budget_for, suited
from slopewood.boosting import refit as blend
from slopewood.boosting import refit as plain
from slopewood.boosting.constraints import FeatureConstraints, with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Fold
from slopewood.boosting.refit import (
    FoldFitter,
    FoldResult,
    Trial,
    ValidationScorer,
    choose_folds,
    joined,
)
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec
from slopewood.config.declaration import is_set
from slopewood.config.parameters import Params
from slopewood.config.resolve import settled
from slopewood.losses.custom import UserLoss
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link
from slopewood.model.schema import Schema

Result = TypeVar("Result")
_MAX_WORKERS = 2  # between kernels a fit holds the GIL, so more would only queue for it


class TrialExecutor:
    """Gives each task a session, at once or on a worker. The results are the same either way."""

    def __init__(
        self, context: FitContext, pool: ThreadPoolExecutor | None, team_size: int
    ) -> None:
        self._context, self._pool, self._team_size = context, pool, team_size

    def submit(self, task: Callable[[FitContext], Result]) -> Future[Result]:
        """Start a task."""
        if self._pool:
            return self._pool.submit(self._run, task)
        done = Future[Result]()
        done.set_result(task(self._context))
        return done

    def _run(self, task: Callable[[FitContext], Result]) -> Result:
        with ThreadPool(self._team_size) as thread_pool:
            return task(replace(self._context, thread_pool=thread_pool))


def _must_take_turns(context: FitContext, params: Params) -> bool:
    """The user's code need not be thread-safe, and a fit that samples columns repacks the bins."""
    metrics: Any = params.metric if isinstance(params.metric, list | tuple) else [params.metric]
    calls_out = any(map(callable, [*metrics, params.learning_rate])) or params.callbacks is not None
    is_custom = calls_out or isinstance(context.loss, UserLoss)
    is_on_gpu = params.device != "cpu"  # which is chosen thread by thread
    return is_custom or is_on_gpu or params.checkpoint is not None or params.colsample < 1


@contextmanager
def open_executor(context: FitContext, params: Params, is_wanted: bool) -> Iterator[TrialExecutor]:
    """A crew whose workers, if it has any, take the place of the session's own threads."""
    if not is_wanted or count_threads(params.n_jobs) == 1 or _must_take_turns(context, params):
        yield TrialExecutor(context, None, 1)
        return
    context.thread_pool.dismiss()
    pool = ThreadPoolExecutor(_MAX_WORKERS)
    try:
        yield TrialExecutor(context, pool, max(context.thread_pool.size // _MAX_WORKERS, 1))
    finally:
        context.clock.is_stopped = True  # after an error or Ctrl-C, this ends the running fits
        pool.shutdown(cancel_futures=True)
        context.clock.is_stopped = False


_SCOUT_RATE, _SCOUT_ROUNDS, _SCOUT_PATIENCE = 0.3, 40, 8
_MIN_RATE, _WANTED_ROUNDS = 0.03, 150
_PAIRED_CATEGORIES, _KEPT_NUMBERS, _KEPT_LOOKUPS = 9, 20, 40
_TOLERANCE = 1e-3
_MIN_OF_USUAL = 0.5  # a member starts if the work left buys this share of the usual rounds
_LONGER = 1.25  # a blend averages away what its members overfit; log loss is less forgiving
_TRIALS_SHARE = 0.5  # of a time limit, if refits follow
# Noise alone lowers a score by up to this share over the scored rows: once for choosing among the
# members, and again for each fold's choice of its best round.
_LUCK, _FOLD_LUCK, _MAX_LUCK = 5.0, 2.5, 0.15


@dataclass
class Candidate:
    """A member, and how it did."""

    settings: dict[str, Any]  # those that the recipe chose
    params: Params
    fitter: FoldFitter
    patience: int
    cost: float  # of a round on every fold
    parts: list[Future[FoldResult]] = field(default_factory=list)

    @cached_property
    def trial(self) -> Trial:
        """Waits for the fits."""
        return joined(self.parts)

    @property
    def n_tried(self) -> float:
        """About the rounds that each fold took."""
        return self.trial.n_rounds + self.patience


def fit_auto_ensemble(context: FitContext, sets: Sequence[Dataset], params: Params) -> FitResult:
    """Fit to the first set of examples. The last of any others takes the place of a holdout."""
    plan = budget_for(sets[0], context.loss, params, len(sets) > 1)
    if not (folds := choose_folds(sets, plan.n_folds, plan.share, context.seed)):
        return plain.fit_single(context, sets, params, None)
    context.progress.begin("Trying and blending fits", None, None)
    context.progress.is_held = True
    return AutoEnsemble(context, sets, params, plan, folds).fit()


class AutoEnsemble:
    """One run of the recipe."""

    def __init__(
        self,
        context: FitContext,
        sets: Sequence[Dataset],
        params: Params,
        plan: SearchBudget,
        folds: Sequence[Fold | None],
    ) -> None:
        self._context, self._sets, self._plan, self._folds = context, sets, plan, folds
        self._params, self._loss, self._clock = params, context.loss, context.clock
        self._rate = plan.rate
        self._trials_share = _TRIALS_SHARE if plan.refits else 1.0
        self._rules = FeatureConstraints.of(params, sets[0].table.schema, context.loss)

    def _settled(self, settings: dict[str, Any]) -> Params:
        return settled(self._params, **self._plan.settings | settings)

    def _bench(self, schema: Schema) -> FoldFitter:
        return FoldFitter(self._sets, self._settled({}), schema, self._folds)

    def fit(self) -> FitResult:
        """The blend, with a record of what was chosen."""
        self._clock.share = self._trials_share
        single = self._bench(self._single_schema())
        paired = self._with_pairs(single)
        is_concurrent = self._plan.n_concurrent > 1 and self._sets[0].labels.comm.is_local
        with open_executor(self._context, self._params, is_concurrent) as executor:
            candidates = self._contest(executor, single, paired)
            baselines = [ensemble.baseline for ensemble in candidates[0].trial.ensembles]
            scorer = ValidationScorer(
                self._context, self._sets, self._params.metric, self._folds, baselines
            )
            outputs = [candidate.trial.output for candidate in candidates]
            weights = blend.choose_weights(outputs, scorer)
            output = np.tensordot(weights, outputs, 1)
            scale = self._scale(output, scorer)
            self._clock.share = 1.0
            chosen = [i for i in np.argsort(-weights, kind="stable").tolist() if weights[i]]
            refits = {
                i: executor.submit(partial(self._final, candidates[i], scale > 0)) for i in chosen
            }
            finals = {i: refit.result() for i, refit in refits.items()}
        ensemble = blend.blended([*finals.values()], weights[chosen], scale)
        listed = [
            {
                "weight": float(weights[i]),
                "rounds": finals[i].n_rounds if i in finals else 0,
                scorer.name: scorer.sign * scorer(outputs[i]),
                "pairs": candidate.fitter is not single,
                **candidate.settings,
            }
            for i, candidate in enumerate(candidates)
        ]
        record = {
            "effort": self._params.effort,
            "scored_on": self._describe_folds(len(scorer)),
            "held-out_score": {scorer.name: scorer.sign * scorer(scale * output)},
            "scale": scale,
            "members": listed,
        }
        return FitResult(
            paired.learned(self._context), ensemble, candidates[chosen[0]].trial.scores, record
        )

    def _describe_folds(self, n_rows: int) -> str:
        if len(self._sets) > 1:
            return f"the {n_rows:,} rows of eval_set"
        folds = f" in {len(self._folds)} folds" if len(self._folds) > 1 else ""
        return f"{n_rows:,} held-out rows{folds}"

    def _single_schema(self) -> Schema:
        train = self._sets[0]
        params = settled(self._params, target_statistics=self._plan.takes_statistics)
        schema = with_target_encoding(train.table.schema, params, self._loss.n_encodings)
        return features.extended(schema, features.counts(schema))

    def _scout(self, fitter: FoldFitter) -> Ensemble:
        """A short, rough fit."""
        settings = next(suited([SCOUT], self._params, True)).settings
        settings |= {"learning_rate": _SCOUT_RATE, "vector_leaves": self._loss.n_outputs > 1}
        params = self._settled(settings | {"subsample": self._plan.scout_share})
        n_rounds = max(_SCOUT_ROUNDS // max(self._loss.n_outputs // 6, 1), _SCOUT_PATIENCE)
        run = RunSpec(n_rounds, patience=_SCOUT_PATIENCE, is_general=True)
        return fitter.fit(self._context, 0, params, run).ensemble

    def _with_pairs(self, single: FoldFitter) -> FoldFitter:
        """Also lowers the learning rate if the rows have little to teach."""
        plan, schema, rules = self._plan, single.schema, self._rules
        if not plan.takes_pairs:
            return single
        scout = self._scout(single)
        if scout.n_rounds < _SCOUT_ROUNDS - _SCOUT_PATIENCE and self._loss.n_outputs < 12:
            slow = max(_SCOUT_RATE * scout.n_rounds / _WANTED_ROUNDS, _MIN_RATE)
            self._rate = min(self._rate, slow * plan.effort.pace)
        if not self._params.derived_features:
            return single
        ranked = features.strongest(schema, rules, features.gains(scout, schema))
        pairs = features.number_pairs(self._sets[0], rules, ranked, plan.effort.n_paired)
        if self._params.target_statistics is True or plan.takes_statistics:
            n_encodings = self._loss.n_encodings
            pairs += features.category_pairs(schema, rules, ranked, _PAIRED_CATEGORIES, n_encodings)
        if not pairs or self._clock.used > _TRIALS_SHARE / 4:
            return single
        wide = features.extended(schema, pairs)
        gain = features.gains(self._scout(self._bench(wide)), wide)[schema.n_inputs :]
        pairs = features.best_of(pairs, gain, _KEPT_NUMBERS, _KEPT_LOOKUPS)
        return self._bench(features.extended(schema, pairs)) if pairs else single

    def _contest(
        self, executor: TrialExecutor, single: FoldFitter, paired: FoldFitter
    ) -> list[Candidate]:
        """Try members in turn, until the plan's work or the time is used up."""
        plan, candidates, work = self._plan, list[Candidate](), 0.0
        for member in suited(plan.members, self._params, paired is not single):
            candidate = self._entrant(member, paired if member.uses_pairs else single)
            work = work if candidates else plan.work(candidate.cost / len(self._folds))
            # Only the members that are sure to have finished count, however many threads run.
            done = candidates[: len(candidates) + 1 - plan.n_concurrent]
            left = work - sum(own.cost * own.n_tried for own in done)
            running = sum(own.cost for own in candidates[len(done) :])
            n_rounds = left / (candidate.cost + running)
            if done and n_rounds < np.median([own.n_tried for own in done]) * _MIN_OF_USUAL:
                continue
            if candidates and self._clock.used >= self._trials_share:
                break
            n_rounds = min(max(n_rounds, plan.effort.min_rounds), plan.effort.max_rounds)
            tolerance = 0.0 if self._params.early_stopping_rounds else _TOLERANCE
            run = RunSpec(
                int(n_rounds), patience=candidate.patience, tolerance=tolerance, is_general=True
            )
            for fold in range(len(self._folds)):
                task = partial(
                    candidate.fitter.attempt, index=fold, params=candidate.params, run=run
                )
                candidate.parts.append(executor.submit(task))
            candidates.append(candidate)
        return candidates

    def _entrant(self, member: CandidateSpec, fitter: FoldFitter) -> Candidate:
        rate = round(self._rate * member.pace, 3)
        settings = {} if is_set(self._params, "learning_rate") else {"learning_rate": rate}
        params = self._settled(settings | member.settings)
        if isinstance(params.learning_rate, Real):
            rate = float(params.learning_rate)
        patience = params.early_stopping_rounds or int(np.clip(2 / rate, 15, 40))
        cost = self._plan.round_cost(params, fitter.schema.n_inputs) * len(self._folds)
        return Candidate(settings | member.settings, params, fitter, patience, cost)

    def _scale(self, output: Floats, scorer: ValidationScorer) -> float:
        """0 if the trees are no better than luck; for probabilities, what calibrates them."""
        has_chances = self._loss.link in (Link.LOGIT, Link.SOFTMAX)
        is_own_metric = scorer.name == self._loss.metric != "loss-change"
        is_ratio = (
            is_own_metric
            and (has_chances or self._loss.is_in_target_units)
            and len(self._sets) == 1
        )
        min_fall = min((_LUCK + _FOLD_LUCK * len(self._folds)) / len(scorer), _MAX_LUCK)
        if is_ratio and scorer(output) > scorer(0 * output) * (1 - min_fall):
            return 0.0
        return blend.choose_scale(output, scorer) if has_chances and is_own_metric else 1.0

    def _final(self, candidate: Candidate, is_useful: bool, context: FitContext) -> Ensemble:
        """A refit on all rows if it can be finished; else the folds' own ensembles."""
        trial, plan = candidate.trial, self._plan
        is_long = self._loss.metric == "rmse" and plan.effort.n_members > 1
        wanted = trial.n_rounds / (1 - plan.share) * (_LONGER if is_long else 1)
        n_rounds = round(wanted) if is_useful else 0
        run = RunSpec(n_rounds, is_general=True) if plan.refits or not n_rounds else None
        return candidate.fitter.refit(context, candidate.params, run, trial.ensembles)
