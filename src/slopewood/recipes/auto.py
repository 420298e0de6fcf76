"""The default recipe: derive columns, try several kinds of fit, and blend the ones that help."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from slopewood.arrays import Floats
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link
from slopewood.model.schema import Schema
from slopewood.params.declare import is_set
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.recipes import blend, derive, members, plain
from slopewood.recipes.crew import Crew, open_crew
from slopewood.recipes.plan import Plan, plan_for
from slopewood.recipes.trials import Bench, Judge, Part, Trial, choose_folds, joined
from slopewood.training.columns import ColumnRules, with_statistics
from slopewood.training.examples import Examples
from slopewood.training.splitter import Fold
from slopewood.training.trainer import Fitted, Run, Session

_SCOUT_RATE, _SCOUT_ROUNDS, _SCOUT_PATIENCE = 0.3, 40, 8
_LEAST_RATE, _WANTED_ROUNDS = 0.03, 150
_PAIRED_CATEGORIES, _KEPT_NUMBERS, _KEPT_LOOKUPS = 9, 20, 40
_TOLERANCE = 1e-3
_LEAST_OF_USUAL = 0.5  # a member starts if the work left buys this share of the usual rounds
_LONGER = 1.25  # a blend averages away what its members overfit; log loss is less forgiving
_TRIALS_SHARE = 0.5  # of a time limit, if refits follow
# Noise alone lowers a score by up to this share over the scored rows: once for choosing among the
# members, and again for each fold's choice of its best round.
_LUCK, _FOLD_LUCK, _MOST_LUCK = 5.0, 2.5, 0.15


@dataclass
class Entrant:
    """A member, and how it did."""

    settings: dict[str, Any]  # those that the recipe chose
    params: Params
    bench: Bench
    patience: int
    cost: float  # of a round on every fold
    parts: list[Future[Part]] = field(default_factory=list)

    @cached_property
    def trial(self) -> Trial:
        """Waits for the fits."""
        return joined(self.parts)

    @property
    def n_tried(self) -> float:
        """About the rounds that each fold took."""
        return self.trial.n_rounds + self.patience


def fit_by_recipe(session: Session, sets: Sequence[Examples], params: Params) -> Fitted:
    """Fit to the first set of examples. The last of any others takes the place of a holdout."""
    plan = plan_for(sets[0], session.loss, params, len(sets) > 1)
    if not (folds := choose_folds(sets, plan.n_folds, plan.share, session.seed)):
        return plain.fit_plainly(session, sets, params, None)
    session.progress.begin("Trying and blending fits", None, None)
    session.progress.is_held = True
    return Recipe(session, sets, params, plan, folds).fit()


class Recipe:
    """One run of the recipe."""

    def __init__(
        self,
        session: Session,
        sets: Sequence[Examples],
        params: Params,
        plan: Plan,
        folds: Sequence[Fold | None],
    ) -> None:
        self._session, self._sets, self._plan, self._folds = session, sets, plan, folds
        self._params, self._loss, self._clock = params, session.loss, session.clock
        self._rate = plan.rate
        self._trials_share = _TRIALS_SHARE if plan.refits else 1.0
        self._rules = ColumnRules.of(params, sets[0].table.schema, session.loss)

    def _settled(self, settings: dict[str, Any]) -> Params:
        return settled(self._params, **self._plan.settings | settings)

    def _bench(self, schema: Schema) -> Bench:
        return Bench(self._sets, self._settled({}), schema, self._folds)

    def fit(self) -> Fitted:
        """The blend, with a record of what was chosen."""
        self._clock.share = self._trials_share
        single = self._bench(self._single_schema())
        paired = self._with_pairs(single)
        is_abreast = self._plan.n_abreast > 1 and self._sets[0].truth.shard.is_whole
        with open_crew(self._session, self._params, is_abreast) as crew:
            entrants = self._contest(crew, single, paired)
            baselines = [ensemble.baseline for ensemble in entrants[0].trial.ensembles]
            judge = Judge(self._session, self._sets, self._params.metric, self._folds, baselines)
            outputs = [entrant.trial.output for entrant in entrants]
            weights = blend.choose_weights(outputs, judge)
            output = np.tensordot(weights, outputs, 1)
            scale = self._scale(output, judge)
            self._clock.share = 1.0
            chosen = [i for i in np.argsort(-weights, kind="stable").tolist() if weights[i]]
            refits = {i: crew.submit(partial(self._final, entrants[i], scale > 0)) for i in chosen}
            finals = {i: refit.result() for i, refit in refits.items()}
        ensemble = blend.blended([*finals.values()], weights[chosen], scale)
        listed = [
            {
                "weight": float(weights[i]),
                "rounds": finals[i].n_rounds if i in finals else 0,
                judge.name: judge.sign * judge(outputs[i]),
                "pairs": entrant.bench is not single,
                **entrant.settings,
            }
            for i, entrant in enumerate(entrants)
        ]
        record = {
            "effort": self._params.effort,
            "scored_on": self._describe_folds(len(judge)),
            "held-out_score": {judge.name: judge.sign * judge(scale * output)},
            "scale": scale,
            "members": listed,
        }
        return Fitted(
            paired.learned(self._session), ensemble, entrants[chosen[0]].trial.scores, record
        )

    def _describe_folds(self, n_rows: int) -> str:
        if len(self._sets) > 1:
            return f"the {n_rows:,} rows of eval_set"
        folds = f" in {len(self._folds)} folds" if len(self._folds) > 1 else ""
        return f"{n_rows:,} held-out rows{folds}"

    def _single_schema(self) -> Schema:
        train = self._sets[0]
        params = settled(self._params, target_statistics=self._plan.takes_statistics)
        schema = with_statistics(train.table.schema, params, self._loss.n_statistics)
        return derive.extended(schema, derive.counts(schema))

    def _scout(self, bench: Bench) -> Ensemble:
        """A short, rough fit."""
        settings = next(members.suited([members.SCOUT], self._params, True)).settings
        settings |= {"learning_rate": _SCOUT_RATE, "vector_leaves": self._loss.n_outputs > 1}
        params = self._settled(settings | {"subsample": self._plan.scout_share})
        n_rounds = max(_SCOUT_ROUNDS // max(self._loss.n_outputs // 6, 1), _SCOUT_PATIENCE)
        run = Run(n_rounds, patience=_SCOUT_PATIENCE, is_general=True)
        return bench.fit(self._session, 0, params, run).ensemble

    def _with_pairs(self, single: Bench) -> Bench:
        """Also lowers the learning rate if the rows have little to teach."""
        plan, schema, rules = self._plan, single.schema, self._rules
        if not plan.takes_pairs:
            return single
        scout = self._scout(single)
        if scout.n_rounds < _SCOUT_ROUNDS - _SCOUT_PATIENCE and self._loss.n_outputs < 12:
            slow = max(_SCOUT_RATE * scout.n_rounds / _WANTED_ROUNDS, _LEAST_RATE)
            self._rate = min(self._rate, slow * plan.effort.pace)
        if not self._params.derived_features:
            return single
        ranked = derive.strongest(schema, rules, derive.gains(scout, schema))
        pairs = derive.number_pairs(self._sets[0], rules, ranked, plan.effort.n_paired)
        if self._params.target_statistics is True or plan.takes_statistics:
            n_statistics = self._loss.n_statistics
            pairs += derive.category_pairs(schema, rules, ranked, _PAIRED_CATEGORIES, n_statistics)
        if not pairs or self._clock.used > _TRIALS_SHARE / 4:
            return single
        wide = derive.extended(schema, pairs)
        gain = derive.gains(self._scout(self._bench(wide)), wide)[schema.n_inputs :]
        pairs = derive.best_of(pairs, gain, _KEPT_NUMBERS, _KEPT_LOOKUPS)
        return self._bench(derive.extended(schema, pairs)) if pairs else single

    def _contest(self, crew: Crew, single: Bench, paired: Bench) -> list[Entrant]:
        """Try members in turn, until the plan's work or the time is used up."""
        plan, entrants, work = self._plan, list[Entrant](), 0.0
        for member in members.suited(plan.members, self._params, paired is not single):
            entrant = self._entrant(member, paired if member.uses_pairs else single)
            work = work if entrants else plan.work(entrant.cost / len(self._folds))
            # Only the members that are sure to have finished count, however many threads run.
            done = entrants[: len(entrants) + 1 - plan.n_abreast]
            left = work - sum(own.cost * own.n_tried for own in done)
            running = sum(own.cost for own in entrants[len(done) :])
            n_rounds = left / (entrant.cost + running)
            if done and n_rounds < np.median([own.n_tried for own in done]) * _LEAST_OF_USUAL:
                continue
            if entrants and self._clock.used >= self._trials_share:
                break
            n_rounds = min(max(n_rounds, plan.effort.least_rounds), plan.effort.most_rounds)
            tolerance = 0.0 if self._params.early_stopping_rounds else _TOLERANCE
            run = Run(
                int(n_rounds), patience=entrant.patience, tolerance=tolerance, is_general=True
            )
            for fold in range(len(self._folds)):
                task = partial(entrant.bench.attempt, index=fold, params=entrant.params, run=run)
                entrant.parts.append(crew.submit(task))
            entrants.append(entrant)
        return entrants

    def _entrant(self, member: members.Member, bench: Bench) -> Entrant:
        rate = round(self._rate * member.pace, 3)
        settings = {} if is_set(self._params, "learning_rate") else {"learning_rate": rate}
        params = self._settled(settings | member.settings)
        if isinstance(params.learning_rate, Real):
            rate = float(params.learning_rate)
        patience = params.early_stopping_rounds or int(np.clip(2 / rate, 15, 40))
        cost = self._plan.round_cost(params, bench.schema.n_inputs) * len(self._folds)
        return Entrant(settings | member.settings, params, bench, patience, cost)

    def _scale(self, output: Floats, judge: Judge) -> float:
        """0 if the trees are no better than luck; for probabilities, what calibrates them."""
        has_chances = self._loss.link in (Link.LOGIT, Link.SOFTMAX)
        is_own_metric = judge.name == self._loss.metric != "loss-change"
        is_ratio = is_own_metric and (has_chances or self._loss.has_unit) and len(self._sets) == 1
        least_fall = min((_LUCK + _FOLD_LUCK * len(self._folds)) / len(judge), _MOST_LUCK)
        if is_ratio and judge(output) > judge(0 * output) * (1 - least_fall):
            return 0.0
        return blend.choose_scale(output, judge) if has_chances and is_own_metric else 1.0

    def _final(self, entrant: Entrant, is_useful: bool, session: Session) -> Ensemble:
        """A refit on all rows if it can be finished; else the folds' own ensembles."""
        trial, plan = entrant.trial, self._plan
        is_long = self._loss.metric == "rmse" and plan.effort.n_members > 1
        wanted = trial.n_rounds / (1 - plan.share) * (_LONGER if is_long else 1)
        n_rounds = round(wanted) if is_useful else 0
        run = Run(n_rounds, is_general=True) if plan.refits or not n_rounds else None
        return entrant.bench.refit(session, entrant.params, run, trial.ensembles)
