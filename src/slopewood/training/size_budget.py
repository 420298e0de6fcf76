"""`max_bytes`: replacing a fitted model by the most similar one whose file is small enough."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.automl.features import gains
from slopewood.automl.pilot import margins_of
from slopewood.boosting.constraints import FeatureConstraints, category_counts
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.early_stopping import EvalHistory
from slopewood.boosting.refit import open_context
from slopewood.config.resolve import Config
from slopewood.errors import ParameterError, message
from slopewood.fitted import FittedModel
from slopewood.formats import native
from slopewood.losses.base import Loss
from slopewood.model.ensemble import NO_CATEGORIES, NODE, TERM, Ensemble, Tree
from slopewood.model.model import BaselineHazard, Model
from slopewood.model.pruning import without_unused_categories, without_unused_features
from slopewood.model.rounding import rounded_schema, with_frequent_categories
from slopewood.model.schema import Operation
from slopewood.predict.reference import with_merged_lines
from slopewood.training.distillation import Student
from slopewood.training.transfer_set import collective_transfer_set

_PROFILE_SHARE, _TABLES_SHARE = 0.06, 0.8  # of the budget, at most
# A feature's share of the gain must be at least this times its share of the bytes.
_MIN_GAIN_PER_BYTE = 0.05
_MAX_LOST_GAIN = 0.1  # of the columns that are left out without a warning
_BYTES_PER_CATEGORY, _BYTES_PER_HAZARD_STEP = 12, 256  # of the budget, for each that is kept
_BUDGETS, _N_ROWS = (0, 7500, 30_000, 100_000), (1000, 30_000, 30_000, 100_000)  # to distil on


class SizeBudget:
    """Measures models as their estimator would save them."""

    def __init__(self, config: Config) -> None:
        assert config.max_bytes
        assert config.description
        self._config, self._max_bytes = config, config.max_bytes
        self._description = config.description

    def _size(self, model: Model, scores: Sequence[EvalHistory], recipe: dict[str, Any]) -> int:
        description = {**self._description, "evals_result": scores, "recipe": recipe}
        return len(native.to_bytes(without_unused_categories(model), description))

    def check(self, model: FittedModel) -> int:
        """The bytes that a model leaves over. It must not exceed the budget."""
        size = self._size(model, [], _recipe_of(model))
        if size > self._max_bytes:
            raise ParameterError.of(
                "{max_bytes} is too small: the names of the columns and classes, the settings "
                "and any trend take about {:,} bytes before the first tree.",
                size,
            )
        return self._max_bytes - size

    def _added_size(self, base: FittedModel, trees: Ensemble) -> int:
        model = _with_trees(base, trees)
        return self._size(model, [], _recipe_of(model))

    def collective_fit(
        self,
        model: FittedModel,
        scores: list[EvalHistory],
        recipe: dict[str, Any],
        train: Dataset,
        loss: Loss,
    ) -> tuple[FittedModel, list[EvalHistory], dict[str, Any]]:
        """The model with its scores and recipe if they fit, and otherwise a smaller one."""
        ensemble, max_bytes = model.ensemble, self._max_bytes
        if len(ensemble.nodes) < max_bytes and self._size(model, scores, recipe) <= max_bytes:
            return model, scores, recipe
        is_trend = _is_trend(ensemble)
        teacher, base = ensemble.only(~is_trend), self._base(model, ensemble.only(is_trend))
        trees = teacher.sliced(0, 0)
        n_bytes = self.check(_with_trees(base, trees))
        if n_bytes and (features := self._features(base, teacher, n_bytes)):
            with open_context(train, loss, self._config.with_settings(checkpoint=None)) as context:
                n_rows = int(np.interp(max_bytes, _BUDGETS, _N_ROWS))
                rows = collective_transfer_set(context, train, model, n_rows)
                start = margins_of(rows, base.ensemble, context.thread_pool)
                rows = replace(rows, start_margin=start)
                student = Student(context, rows, teacher, base.schema, features)
                is_whole = base.schema.encoded == model.schema.encoded
                if is_whole and features == teacher.used_features() and not len(teacher.terms):
                    trees = student.rounded_teacher()
                if not trees.n_trees or self._added_size(base, trees) > max_bytes:
                    trees = student.fit(
                        self._config,
                        FeatureConstraints.of(self._config, model.schema, loss),
                        n_bytes,
                        lambda trees: self._added_size(base, trees) - (max_bytes - n_bytes),
                    )
        if teacher.used_features() and not trees.n_trees:
            raise ParameterError.of(
                "{max_bytes} is too small: it leaves {:,} bytes for the trees and their "
                "categories, which is not enough for one round.",
                n_bytes,
            )
        model = _with_trees(base, trees)
        return model, [], _recipe_of(model)

    def _base(self, model: FittedModel, trend: Ensemble) -> FittedModel:
        """All of the small model but the student's trees. Its baseline is 0."""
        trend = replace(with_merged_lines(trend), baseline=np.zeros(trend.n_outputs))
        if hazard := model.baseline_hazard:
            n_steps = min(self._max_bytes // _BYTES_PER_HAZARD_STEP + 2, len(hazard.times))
            kept = np.linspace(0, len(hazard.times) - 1, n_steps).astype(int)
            hazard = BaselineHazard(trend, hazard.times[kept], hazard.log_hazard[kept])
        schema, n_kept = rounded_schema(model.schema), self._max_bytes // _BYTES_PER_CATEGORY
        ranks = (
            j
            for j, d in enumerate(schema.derived, schema.n_columns)
            if d.operation is Operation.RANK
        )
        needed = {source for j in (*ranks, *trend.used_features()) for source in schema.sources(j)}
        many = [j for j, n in category_counts(schema).items() if n > n_kept and j not in needed]
        if many:  # the profile would report the categories that are cut as new ones
            schema = replace(with_frequent_categories(schema, many, n_kept), profile=None)
        full = replace(model, schema=schema, ensemble=trend, baseline_hazard=hazard)
        bare = replace(full, schema=replace(schema, profile=None))
        nothing = trend.sliced(0, 0)
        cost = self._added_size(full, nothing) - self._added_size(bare, nothing)
        return full if cost <= _PROFILE_SHARE * self._max_bytes else bare

    def _features(self, base: FittedModel, teacher: Ensemble, n_bytes: int) -> list[int]:
        """The teacher's features that are worth the bytes of their categories and tables."""
        schema, gain = base.schema, gains(teacher, base.schema)
        shares = gain / (gain.sum() or 1.0)
        chosen: list[int] = []
        size = least = self._added_size(base, _reading([], teacher.n_outputs))
        used = teacher.used_features()
        is_free = {j: j < schema.n_columns and not schema.column(j).categories for j in used}
        for index in sorted((j for j in used if not is_free[j]), key=lambda j: -shares[j]):
            larger = self._added_size(base, _reading([*chosen, index], teacher.n_outputs))
            is_useful = shares[index] >= _MIN_GAIN_PER_BYTE * (larger - size) / n_bytes
            if is_useful and larger - least <= _TABLES_SHARE * n_bytes:
                chosen, size = [*chosen, index], larger
        chosen = sorted([*chosen, *filter(is_free.get, used)])
        columns = {source for index in chosen for source in schema.sources(index)}
        lost = [j for j in used if len(schema.sources(j)) == 1 and j not in chosen]
        lost = [j for j in lost if schema.sources(j)[0] not in columns]
        if shares[lost].sum() > _MAX_LOST_GAIN:
            column = schema.sources(max(lost, key=shares.__getitem__))[0]
            text = message(
                "{max_bytes} has no room for the categories or words of column {column}, which "
                "matters to the predictions. The model does without it.",
                column=schema.name(column),
            )
            warnings.warn(text, stacklevel=6)
        return chosen


def _recipe_of(model: FittedModel) -> dict[str, Any]:
    """Of the teacher's recipe, only what a loaded model needs is still true."""
    return {"aft_scale": model.aft_scale} if model.aft_scale else {}


def _is_trend(ensemble: Ensemble) -> Array:
    """The trees to keep as they are, as they matter beyond the rows: lines and forecasts."""
    has_terms = np.diff(ensemble.starts[:, 2]) > 0
    is_grown = ensemble.nodes["n_rows"][ensemble.starts[:-1, 0]] > 0
    is_trend = ensemble.is_line | (has_terms & ~is_grown)
    return is_trend.reshape(-1, ensemble.n_outputs).any(axis=1).repeat(ensemble.n_outputs)


def _reading(features: list[int], n_outputs: int) -> Ensemble:
    """A stand-in for trees that read some features, so that their tables count in a file's size."""
    terms = np.zeros(len(features), TERM)
    terms["column"] = features
    return Ensemble.of(np.zeros(n_outputs), [[Tree(np.zeros(1, NODE), NO_CATEGORIES, terms)]])


def _with_trees(base: FittedModel, trees: Ensemble) -> FittedModel:
    schema, ensemble = without_unused_features(base.schema, trees.followed_by(base.ensemble))
    hazard = base.baseline_hazard and replace(base.baseline_hazard, ensemble=ensemble)
    return replace(base, schema=schema, ensemble=ensemble, baseline_hazard=hazard)
