"""How much each column moves the margin, and how much use the trees make of it."""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.errors import ParameterError
from slopewood.explain.background import N_ROWS, shuffled
from slopewood.explain.explainer import Explainer
from slopewood.explain.tree_shap_plan import Inputs
from slopewood.model.schema import N_DECILES, Profile, Schema

KINDS = ("effect", "gain", "cover", "count")
_SWAPPED_ROWS = 4
# The shares of rows that a column's lowest value, its deciles and its highest stand for.
_SHARES = np.array([0.005, *[0.11] * N_DECILES, 0.005])


def _typical_terms(terms: Records, columns: Ints, profile: Profile | None) -> Floats:
    """Each term at its column's deciles and ends, or without those, evenly across its clamp."""
    is_clamped = np.isfinite(terms["high"] - terms["low"])
    low, high = (np.where(is_clamped, terms[end], 0.0)[:, None] for end in ("low", "high"))
    points = low + (high - low) * np.linspace(0, 1, len(_SHARES))
    if profile is not None:
        is_listed = np.isin(columns, profile.spans["column"])
        at = np.searchsorted(profile.spans["column"], columns[is_listed])
        points[is_listed, 0] = profile.spans["low"][at]
        points[is_listed, 1:-1] = profile.deciles[at] if len(profile.deciles) else 0.0
        points[is_listed, -1] = profile.spans["high"][at]
    shifts = np.nan_to_num(points.clip(low, high) - terms["centre"][:, None])
    return terms["slope"][:, None] * shifts


def _line_parts(inputs: Inputs, profile: Profile | None) -> tuple[Ints, Floats]:
    """Each output's inputs that its line slopes on, and roughly the variance that each adds."""
    lines = inputs.ensemble.only(inputs.ensemble.is_line)
    n_inputs = max(len(inputs.used), 1)
    keys = np.arange(lines.n_trees).repeat(lines.nodes["size"]) * n_inputs + lines.terms["column"]
    terms = lines.terms[lines.terms["slope"] != 0]
    keys, which = np.unique(keys[lines.terms["slope"] != 0], return_inverse=True)
    curves = np.zeros((len(keys), len(_SHARES)))
    np.add.at(curves, which, _typical_terms(terms, inputs.used[terms["column"]], profile))
    return keys % n_inputs, (curves - (curves @ _SHARES)[:, None]) ** 2 @ _SHARES


def _source_shares(explainer: Explainer) -> list[Floats]:
    """For each input, how far each of its columns moves its rank, as shares that sum to 1."""
    inputs = explainer.inputs
    shares = [np.ones(1)] * len(inputs.used)
    if not inputs.combines_columns:
        return shares
    rows = explainer.synthetic_rows[shuffled(N_ROWS, 0)]
    mixed = explainer.coalitions.mixed_inputs(rows, rows[:_SWAPPED_ROWS])
    for index, places in enumerate(inputs.places):
        if len(places) > 1:
            # The last lane has a row's own value, and these have one column swapped for another's.
            values = mixed[:, :, index, -1 - np.append(0, 2 ** np.arange(len(places)))]
            ranks = np.searchsorted(np.sort(values[0, :, 0]), values)
            moves = np.abs(ranks[:, :, 1:] - ranks[:, :, :1]).sum(axis=(0, 1))
            shares[index] = (
                moves / moves.sum() if moves.any() else np.ones(len(places)) / len(places)
            )
    return shares


def _has_deciles(schema: Schema) -> bool:
    return schema.profile is not None and len(schema.profile.deciles) > 0


def default_kind(explainer: Explainer) -> str:
    """Gain belongs to the trees' inputs, so it misleads when those are not the table's columns."""
    inputs = explainer.inputs
    has_derived = len(inputs.direct) < len(inputs.used)
    return "effect" if has_derived and _has_deciles(explainer.schema) else "gain"


def importance(explainer: Explainer, kind: str | None, n_jobs: int | None) -> Floats:
    """One of `KINDS` for each column."""
    kind = default_kind(explainer) if kind is None else kind
    if not isinstance(kind, str) or kind not in KINDS:
        raise ParameterError(f"kind must be 'effect', 'gain', 'cover' or 'count'; got {kind!r}.")
    inputs = explainer.inputs
    totals = np.zeros(explainer.schema.n_columns)
    if kind == "effect":
        if not _has_deciles(explainer.schema):
            raise ParameterError(
                "kind='effect' needs the deciles of the training data, which an imported model or "
                "a fit of a sparse table lacks; use explain(X).importance()."
            )
        totals[inputs.sources] = explainer.effects(n_jobs)
        return totals
    by_input = _split_totals(inputs, explainer.schema.profile, kind)
    for total, places, shares in zip(
        by_input, inputs.places, _source_shares(explainer), strict=True
    ):
        totals[inputs.sources[places]] += total * shares
    return totals


def _split_totals(inputs: Inputs, profile: Profile | None, kind: str) -> Array:
    """For each input, the total over its splits of their gain, their cover, or 1.

    A line through all rows counts as one split at the root for each of its columns.
    """
    ensemble = inputs.ensemble
    is_tree = ~inputs.ensemble.is_line
    tests = ensemble.nodes[ensemble.nodes["left"] > 0]
    sloped, variances = _line_parts(inputs, profile)
    roots = ensemble.nodes["hess_sum"][ensemble.starts[:-1, 0][is_tree]]
    cover = roots.mean() if len(roots) else 1.0
    if kind == "gain":
        # Steps of rate r report 1 / (2r - r²) times what they gain; a line is put on that scale.
        rate = np.clip(ensemble.rates[is_tree].mean(), 1e-3, 1) if len(roots) else 1.0
        amounts = np.append(tests["gain"], variances * cover / (rate * (2 - rate)))
    elif kind == "cover":
        amounts = np.append(tests["hess_sum"], np.full(len(sloped), cover))
    else:
        amounts = np.ones(len(tests) + len(sloped))
    return np.bincount(np.append(tests["column"], sloped), amounts, len(inputs.used))
