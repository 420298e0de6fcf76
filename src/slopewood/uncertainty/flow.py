"""Conditional flow matching for one target (Lipman et al., 2023; Beltran-Velez et al., 2024).

A first stage predicts each row's location and scale. The standardised residuals are mapped to
normal scores u, and mixed with normal noise z as cos(t) u + sin(t) z. Trees learn the velocity of
that path, and following it from t = π/2 back to 0 turns noise into a draw. The velocity is 0 if u
is independent of the features, so the trees learn only how the shape differs between rows.

In one dimension the flow is monotone, so it maps normal quantiles to the target's quantiles.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.automl.features import gains
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.refit import fit_single
from slopewood.boosting.trainer import FitContext
from slopewood.config.resolve import Config
from slopewood.data.table import Table, open_source
from slopewood.losses.base import Labels
from slopewood.losses.regression import Squared
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Flow
from slopewood.model.schema import Schema
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty.quantiles import NORMAL_SCORES

# The steps are shorter near the data, where narrow modes form. Saved models depend on these times.
_TIMES = np.pi / 2 * np.linspace(1, 0, 13) ** 1.5
_MAX_COLUMNS = 50
_MAX_ROWS, _WANTED_COPIES, _PAIRS_PER_ROW = 50_000, 60_000, (2, 32)
_HELD_OUT = 0.2
_CHUNK_ROWS = 2**15
# Chosen by the held-out CRPS on nine real tables and a mixture.
_VELOCITY_SETTINGS = {
    "n_estimators": 500,
    "early_stopping_rounds": 10,
    "learning_rate": 0.15,
    "growth": "symmetric",
    "linear_leaves": True,
    "reg_lambda": 200.0,
}


def normal_scores(values: Floats, weight: Floats | None, rng: np.random.Generator) -> Floats:
    """The quantile of the normal distribution at each value's rank. Ties are broken at random."""
    weight = np.ones(len(values)) if weight is None else weight
    order = np.lexsort((rng.random(len(values)), values))
    ranks = np.empty(len(values))
    ranks[order] = (np.cumsum(weight[order]) - weight[order] / 2) / weight.sum()
    return ndtri(ranks.clip(1e-9, 1 - 1e-9))


def _targets(flow: Flow, scores: Floats, margin: Floats) -> Floats:
    """The targets that have some normal scores, in rows of a given location and log scale."""
    residuals = np.interp(scores, NORMAL_SCORES, flow.residuals)
    return np.maximum(margin[0] + np.exp(margin[1]) * residuals, flow.floor)


def _features(flow: Flow, scores: Floats, time: Floats | float, rows: Floats) -> Table:
    """What the velocity depends on. `rows` has each row's two margins, and then its columns."""
    features = np.empty((3 + len(rows), len(scores)))
    # In the target's own unit, trees can find values that recur, such as whole numbers or a cap.
    features[0], features[1], features[2] = scores, time, _targets(flow, scores, rows)
    features[3:] = rows
    return Table.match(open_source(features.T), Schema(len(features)), "")


def _chosen_columns(schema: Schema, first_stage: Ensemble) -> Ints:
    """The columns of highest gain. Target-encoded ones act only through the out-of-fold margins."""
    ranked = np.argsort(-gains(first_stage, schema)[: schema.n_columns], kind="stable")
    return np.sort(ranked[~np.isin(ranked, [*schema.unused_columns])][:_MAX_COLUMNS])


def fit_flow(
    context: FitContext, train: Dataset, first_stage: Ensemble, rows: Ints, margin: Floats
) -> Flow:
    """Fit a flow to some training rows, given the first stage's out-of-fold margins for them."""
    rng = np.random.default_rng(context.seed)
    kept = rng.permutation(len(rows))[:_MAX_ROWS]
    rows, margin = rows[kept], margin[:, kept]
    labels, splitter = train.labels.take(rows), train.collective_splitter()
    residuals = (labels.y[0] - margin[0]) / np.exp(margin[1])
    scores = normal_scores(residuals, labels.weight, rng)
    quantiles = np.interp(NORMAL_SCORES, np.sort(scores), np.sort(residuals))
    columns = _chosen_columns(train.table.schema, first_stage)
    floor = 0.0 if train.labels.y[0, splitter.rows].min() >= 0 else -np.inf
    flow = Flow(Ensemble.of(np.zeros(1)), columns, quantiles, floor)
    known = np.vstack([margin, train.table.cells(columns, rows).T])
    n_pairs = int(np.clip(_WANTED_COPIES // (2 * len(rows)), *_PAIRS_PER_ROW))

    def noisy_copies(is_chosen: Array) -> Dataset:
        # Evenly spread times, and pairs of opposite noise, lower the variance of the fit.
        source = np.flatnonzero(is_chosen).repeat(2 * n_pairs)
        time = _TIMES[np.arange(len(source)) // 2 % (len(_TIMES) - 1)]
        noise = np.outer(rng.normal(size=len(source) // 2), [1, -1]).ravel()
        mixed = np.cos(time) * scores[source] + np.sin(time) * noise
        velocity = np.cos(time) * noise - np.sin(time) * scores[source]
        by_copy = None if labels.weight is None else labels.weight[source]
        table = _features(flow, mixed, time, known[:, source])
        return Dataset(table, Labels(velocity[None], by_copy))

    # Rows are held out before they are copied, so that no copy validates another.
    for fold in replace(splitter, rows=np.sort(rows)).folds(1, _HELD_OUT, context.seed + 1):
        sets = [noisy_copies(~np.isin(rows, fold.test)), noisy_copies(np.isin(rows, fold.test))]
        fitted = fit_single(
            replace(context, loss=Squared()), sets, Config.of(**_VELOCITY_SETTINGS), None
        )
        flow = replace(flow, velocity=fitted.ensemble)
    return flow


def transport(
    flow: Flow,
    predictor: Predictor,
    noise: Floats,
    margin: Floats,
    table: Table,
    n_jobs: int | None,
) -> Floats:
    """The targets to which the flow carries normal noise, which is (draws, rows)."""
    targets = np.empty(noise.shape)
    known = np.vstack([margin, table.cells(flow.columns).T])
    size = _CHUNK_ROWS // len(noise)
    for chunk in (slice(start, start + size) for start in range(0, table.n_rows, size)):
        scores, rows = noise[:, chunk].ravel(), np.tile(known[:, chunk], len(noise))
        previous, previous_step = None, 1.0
        for time, next_time in pairwise(_TIMES):
            velocity = flow.velocity.starting_margins(len(scores), None, None)
            step = next_time - time
            predictor.add_to(velocity, _features(flow, scores, time, rows), n_jobs)
            # Adams-Bashforth is of second order, like Heun's method, at half of its cost.
            change = 0.0 if previous is None else (velocity - previous) * step / previous_step
            scores = scores + step * (velocity + change / 2)[0]
            previous, previous_step = velocity, step
        targets[:, chunk] = _targets(flow, scores, rows).reshape(len(noise), -1)
    return targets
