"""The default ensemble: derive features, try several candidate models, and blend the best.

A *trial* is a candidate's fit without one fold, stopped early on that fold. A *pilot* is a short,
rough trial that only serves to choose features and the learning rate.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.parallel import count_threads
from slopewood.automl import features
from slopewood.automl.blend import ValidationScorer, choose_scale, choose_weights
from slopewood.automl.candidates import PILOT, CandidateSpec, SearchBudget, adapted, budget_for
from slopewood.automl.dates import ordering_date
from slopewood.automl.executor import Executor, open_executor
from slopewood.automl.pilot import PILOT_PATIENCE, PILOT_RATE, PILOT_ROUNDS, PILOT_RUN
from slopewood.automl.series import panel_series
from slopewood.boosting.callbacks import RoundLimit
from slopewood.boosting.constraints import FeatureConstraints, with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Fold
from slopewood.boosting.refit import (
    FoldFitter,
    FoldResult,
    blended,
    choose_folds,
    fit_single,
    scored_rows,
)
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec
from slopewood.config.resolve import Config
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link
from slopewood.model.schema import Schema

# If the pilot stops early, the learning rate is lowered so that a trial takes about these rounds.
_WANTED_ROUNDS, _MIN_RATE = 150, 0.03
_TOLERANCE = 1e-3
_MIN_AFFORDED_FRACTION = 0.5  # a candidate starts if the work left buys this much of a usual trial
# A blend averages away what its models overfit, so with RMSE the refits take more rounds. With the
# allowance for the held-out rows, that is 1.6 times the trial's rounds, which gained 0.5% over 1.25
# times on the regression tables. Log loss is less forgiving. Averaging the trials' trees with the
# refit's raised the error by 0.3%.
_RMSE_ROUNDS_FACTOR = 1.25
_PILOTS_TIME_SHARE = 0.1  # of a time limit; after that, no columns are combined
_TRIALS_TIME_SHARE = 0.5  # of a time limit, if refits follow
# Noise alone lowers a validation score by a fraction of up to these numbers over its rows: once
# for choosing among the candidates, and again for each fold's choice of its best round.
_SELECTION_NOISE, _FOLD_NOISE, _MAX_NOISE = 5.0, 2.5, 0.15


def fit_auto_ensemble(context: FitContext, sets: Sequence[Dataset], config: Config) -> FitResult:
    """Fit to the first dataset. If there are others, the last takes the place of a holdout."""
    budget = budget_for(sets[0], context.loss, config, len(sets) > 1)
    if not (folds := choose_folds(sets, budget.n_folds, budget.fold_fraction, context.seed)):
        return fit_single(context, sets, config, None)
    context.progress.begin("Trying and blending fits", None, None)
    context.progress.is_held = True
    return _AutoEnsemble(context, sets, config, budget, folds).fit()


@dataclass
class _Candidate:
    """One model of the search, and its trial on each fold."""

    settings: dict[str, Any]  # those that the search chose
    config: Config
    fitter: FoldFitter
    patience: int
    round_cost: float  # over all folds
    futures: list[Future[FoldResult]] = field(default_factory=list)
    # The most rounds that its trials may take, which depends on the earlier candidates' trials.
    limit: Future[int] = field(default_factory=Future)

    @cached_property
    def trials(self) -> list[FoldResult]:
        """Each fold's result. This waits for the fits."""
        return [future.result() for future in self.futures]

    @property
    def n_best_rounds(self) -> float:
        """The mean of the folds' best rounds."""
        return float(np.mean([trial.ensemble.n_rounds for trial in self.trials]))

    @property
    def n_tried_rounds(self) -> float:
        """About how many rounds each fold took."""
        return self.n_best_rounds + self.patience


class _AutoEnsemble:
    """One run of the search."""

    def __init__(
        self,
        context: FitContext,
        sets: Sequence[Dataset],
        config: Config,
        budget: SearchBudget,
        folds: Sequence[Fold | None],
    ) -> None:
        self._context, self._sets, self._budget, self._folds = context, sets, budget, folds
        self._config, self._loss, self._clock = config, context.loss, context.clock
        self._rate = budget.rate
        self._trials_time_share = _TRIALS_TIME_SHARE if budget.refits else 1.0
        self._constraints = FeatureConstraints.of(config, sets[0].table.schema, context.loss)

    def fit(self) -> FitResult:
        """The blend, with a record of what was chosen."""
        self._clock.share = self._trials_time_share
        unpaired = self._fitter(self._unpaired_schema())
        paired = self._with_pairs(unpaired)
        n_threads = count_threads(self._config.n_jobs)
        with open_executor(self._context, self._sets[0], self._config, n_threads) as executor:
            candidates = self._try_candidates(executor, unpaired, paired)
            scorer = self._scorer(candidates[0].trials)
            outputs = [
                np.hstack([trial.output for trial in candidate.trials]) for candidate in candidates
            ]
            weights = choose_weights(outputs, scorer)
            output = np.tensordot(weights, outputs, 1)
            scale = self._scale(output, scorer)
            self._clock.share = 1.0
            chosen = [i for i in np.argsort(-weights, kind="stable").tolist() if weights[i]]
            refits = {
                i: executor.submit(partial(self._refit, i, candidates[i], scale > 0))
                for i in chosen
            }
            finals = {i: refit.result() for i, refit in refits.items()}
        ensemble = blended([*finals.values()], weights[chosen], scale)
        descriptions = [
            {
                "weight": float(weights[i]),
                "rounds": finals[i].n_rounds if i in finals else 0,
                scorer.name: scorer.sign * scorer(outputs[i]),
                "pairs": candidate.fitter is not unpaired,
                **candidate.settings,
            }
            for i, candidate in enumerate(candidates)
        ]
        recipe = {
            "effort": self._config.effort,
            "scored_on": self._describe_folds(scorer),
            "held-out_score": {scorer.name: scorer.sign * scorer(scale * output)},
            "scale": scale,
            "members": descriptions,
        }
        scores = candidates[chosen[0]].trials[0].scores
        return FitResult(paired.learned_schema(self._context), ensemble, scores, recipe)

    def _config_with(self, settings: dict[str, Any]) -> Config:
        return self._config.with_defaults(**self._budget.settings | settings)

    def _fitter(self, schema: Schema) -> FoldFitter:
        return FoldFitter(self._sets, self._config_with({}), schema, self._folds)

    def _unpaired_schema(self) -> Schema:
        """The schema with the features that come from single columns."""
        config = self._config_with({"target_statistics": self._budget.encodes_targets})
        schema = with_target_encoding(self._sets[0].table.schema, config, self._loss.n_encodings)
        if ordering_date(train := self._sets[0]) is not None and self._budget.encodes_targets:
            # An encoding blurs series with similar means, whose trends and seasons may differ.
            ids = {*panel_series(train, self._context.seed).columns}
            unused = train.table.schema.unused_columns | (schema.unused_columns - ids)
            schema = replace(schema, unused_columns=unused)
        return features.extended(schema, features.counts(schema))

    def _pilot(self, fitter: FoldFitter) -> Ensemble:
        n_outputs = self._loss.n_outputs
        settings = next(adapted([PILOT], self._config, True)).settings | {
            "learning_rate": PILOT_RATE,
            "vector_leaves": n_outputs > 1,
            "subsample": self._budget.pilot_subsample,
        }
        n_rounds = max(PILOT_ROUNDS // max(n_outputs // 6, 1), PILOT_PATIENCE)
        run = replace(PILOT_RUN, n_rounds=n_rounds)
        return fitter.fit(self._context, 0, self._config_with(settings), run).ensemble

    def _with_pairs(self, unpaired: FoldFitter) -> FoldFitter:
        """A fitter that also has the useful features from several columns, if there are any.

        A pilot finds the strongest columns. If it stops early, the rows have little to teach, and
        the rate is lowered.
        """
        budget, schema = self._budget, unpaired.schema
        if not budget.tries_pairs:
            return unpaired
        pilot = self._pilot(unpaired)
        if pilot.n_rounds < PILOT_ROUNDS - PILOT_PATIENCE and self._loss.n_outputs < 12:
            slow = max(PILOT_RATE * pilot.n_rounds / _WANTED_ROUNDS, _MIN_RATE)
            self._rate = min(self._rate, slow * budget.effort.rate_factor)
        if not self._config.derived_features or self._clock.allreduce_used() > _PILOTS_TIME_SHARE:
            return unpaired
        crosses = self._config.target_statistics is True or budget.encodes_targets
        found = features.combine_columns(
            self._context, self._sets[0], schema, self._constraints, pilot, budget.effort, crosses
        )
        return self._fitter(features.extended(schema, found)) if found else unpaired

    def _try_candidates(
        self, executor: Executor, unpaired: FoldFitter, paired: FoldFitter
    ) -> list[_Candidate]:
        """Run the candidates' trials in turn, until the work or the time is used up.

        Spare workers start later trials speculatively, unless those would take the time that the
        earlier ones need.
        """
        budget, started, work = self._budget, list[_Candidate](), 0.0
        specs = adapted(budget.candidates, self._config, paired is not unpaired)
        candidates = [self._candidate(s, paired if s.uses_pairs else unpaired) for s in specs]
        is_speculative = executor.n_workers > 1 and self._config.time_limit is None
        try:
            for fitter in (unpaired, paired) if is_speculative else ():
                fitter.trainer(self._context, 0)  # a trial would bin on its share of the threads
            for candidate in candidates if is_speculative else ():
                self._start(executor, candidate, budget.effort.max_rounds, 0)
            for candidate in candidates:
                work = work or budget.total_work(candidate.round_cost / len(self._folds))
                n_rounds = self._afforded_rounds(candidate, started, work)
                if n_rounds and started and self._clock.allreduce_used() >= self._trials_time_share:
                    break
                candidate.limit.set_result(n_rounds)
                if n_rounds and not is_speculative:
                    self._start(executor, candidate, n_rounds, len(started))
                started += [candidate] if n_rounds else []
                for future in () if n_rounds else candidate.futures:
                    future.cancel()
        finally:
            for candidate in candidates:
                if not candidate.limit.done():
                    candidate.limit.set_result(0)
        return started

    def _afforded_rounds(
        self, candidate: _Candidate, started: list[_Candidate], work: float
    ) -> int:
        """The most rounds that a candidate's trials may take, or 0 if too little work is left."""
        # Only trials that are sure to have finished count, so the threads cannot matter.
        done = started[: len(started) + 1 - self._budget.n_concurrent]
        work_left = work - sum(other.round_cost * other.n_tried_rounds for other in done)
        running_cost = sum(other.round_cost for other in started[len(done) :])
        n_rounds, effort = work_left / (candidate.round_cost + running_cost), self._budget.effort
        usual_rounds = [other.n_tried_rounds for other in done]
        if done and n_rounds < np.median(usual_rounds) * _MIN_AFFORDED_FRACTION:
            return 0
        return int(min(max(n_rounds, effort.min_rounds), effort.max_rounds))

    def _start(self, executor: Executor, candidate: _Candidate, n_rounds: int, place: int) -> None:
        run = RunSpec(
            n_rounds,
            patience=candidate.patience,
            tolerance=0.0 if self._config.early_stopping_rounds else _TOLERANCE,
            is_general=True,
            callback=RoundLimit(candidate.limit, self._budget.effort.min_rounds),
            is_trial=True,
            candidate=place,
        )
        trial = partial(candidate.fitter.fit_and_predict, config=candidate.config, run=run)
        for index in range(len(self._folds)):
            candidate.futures.append(executor.submit(partial(trial, index=index)))

    def _candidate(self, spec: CandidateSpec, fitter: FoldFitter) -> _Candidate:
        rate = round(self._rate * spec.rate_factor, 3)
        settings = {} if "learning_rate" in self._config.fixed else {"learning_rate": rate}
        config = self._config_with(settings | spec.settings)
        if isinstance(config.learning_rate, Real):
            rate = float(config.learning_rate)
        patience = config.early_stopping_rounds or int(np.clip(2 / rate, 15, 40))
        cost = self._budget.round_cost(config, fitter.schema.n_inputs) * len(self._folds)
        return _Candidate(settings | spec.settings, config, fitter, patience, cost)

    def _scorer(self, trials: Sequence[FoldResult]) -> ValidationScorer:
        """A scorer for all folds' validation rows, each starting from its trial's baseline."""
        scored = self._sets[-1]
        by_fold = [scored_rows(self._sets, fold) for fold in self._folds]
        starts = [
            scored.starting_margins(trial.ensemble)[:, rows]
            for trial, rows in zip(trials, by_fold, strict=True)
        ]
        queue = self._context.thread_pool.queue
        labels = replace(scored.labels.take(np.concatenate(by_fold)), queue=queue)
        return ValidationScorer(self._config.metric, self._loss, labels, np.hstack(starts))

    def _scale(self, output: Floats, scorer: ValidationScorer) -> float:
        """The factor on the trees: 0 if noise explains their gain, or one that calibrates them."""
        has_probabilities = self._loss.link in (Link.LOGIT, Link.SOFTMAX)
        measures_loss = scorer.name == self._loss.metric != "loss-change"
        # Only a score that is 0 for a perfect model can be said to fall by a fraction.
        has_true_zero = measures_loss and (has_probabilities or self._loss.is_in_target_units)
        noise = (_SELECTION_NOISE + _FOLD_NOISE * len(self._folds)) / scorer.allreduce_row_count()
        needed_ratio = 1 - min(noise, _MAX_NOISE)
        can_tell = has_true_zero and len(self._sets) == 1
        if can_tell and scorer(output) > scorer(0 * output) * needed_ratio:
            return 0.0
        return choose_scale(output, scorer) if has_probabilities and measures_loss else 1.0

    def _refit(
        self, index: int, candidate: _Candidate, is_useful: bool, context: FitContext
    ) -> Ensemble:
        """A refit to all rows if it is wanted and there is time, or else the trials' mean."""
        budget = self._budget
        is_long = self._loss.metric == "rmse"
        wanted = candidate.n_best_rounds / (1 - budget.fold_fraction)
        n_rounds = round(wanted * (_RMSE_ROUNDS_FACTOR if is_long else 1)) if is_useful else 0
        refits = budget.refits or not n_rounds
        run = RunSpec(n_rounds, is_general=True, candidate=index) if refits else None
        ensembles = [trial.ensemble for trial in candidate.trials]
        return candidate.fitter.refit(context, candidate.config, run, ensembles)

    def _describe_folds(self, scorer: ValidationScorer) -> str:
        n_rows = scorer.allreduce_row_count()
        if len(self._sets) > 1:
            return f"the {n_rows:,} rows of eval_set"
        folds = f" in {len(self._folds)} folds" if len(self._folds) > 1 else ""
        return f"{n_rows:,} held-out rows{folds}"
