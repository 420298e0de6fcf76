"""Feature importance: by mean absolute SHAP value ("effect"), gain, cover or split count."""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.errors import ParameterError
from slopewood.explain.background import N_ROWS, shuffled
from slopewood.explain.explainer import Explainer
from slopewood.explain.leaf_paths import Inputs
from slopewood.model.schema import N_DECILES, Profile, Schema

_KINDS = ("effect", "gain", "cover", "count")
_SWAPPED_ROWS = 4
# The shares of rows that a column's lowest value, its deciles and its highest stand for.
_QUANTILE_WEIGHTS = np.array([0.005, *[0.11] * N_DECILES, 0.005])


def _terms_at_quantiles(terms: Records, columns: Ints, profile: Profile | None) -> Floats:
    """Each term's output at its feature's extremes and deciles, or else across its clamp."""
    is_clamped = np.isfinite(terms["high"] - terms["low"])
    low, high = (np.where(is_clamped, terms[end], 0.0)[:, None] for end in ("low", "high"))
    points = low + (high - low) * np.linspace(0, 1, len(_QUANTILE_WEIGHTS))
    if profile is not None:
        is_listed = np.isin(columns, profile.spans["column"])
        at = np.searchsorted(profile.spans["column"], columns[is_listed])
        points[is_listed, 0] = profile.spans["low"][at]
        points[is_listed, 1:-1] = profile.deciles[at] if len(profile.deciles) else 0.0
        points[is_listed, -1] = profile.spans["high"][at]
    shifts = np.nan_to_num(points.clip(low, high) - terms["centre"][:, None])
    return terms["slope"][:, None] * shifts


def _linear_variances(inputs: Inputs, profile: Profile | None) -> tuple[Ints, Floats]:
    """The inputs of each output's linear model, and roughly the variance that each adds."""
    linear = inputs.ensemble.only(inputs.ensemble.is_line)
    n_inputs = max(len(inputs.used), 1)
    keys = (
        np.arange(linear.n_trees).repeat(linear.nodes["size"]) * n_inputs + linear.terms["column"]
    )
    terms = linear.terms[linear.terms["slope"] != 0]
    keys, inverse = np.unique(keys[linear.terms["slope"] != 0], return_inverse=True)
    curves = np.zeros((len(keys), len(_QUANTILE_WEIGHTS)))
    np.add.at(curves, inverse, _terms_at_quantiles(terms, inputs.used[terms["column"]], profile))
    return keys % n_inputs, (
        curves - (curves @ _QUANTILE_WEIGHTS)[:, None]
    ) ** 2 @ _QUANTILE_WEIGHTS


def _source_shares(explainer: Explainer) -> list[Floats]:
    """For each input, each source column's share of the changes in the input's rank."""
    inputs = explainer.inputs
    shares = [np.ones(1)] * len(inputs.used)
    if not inputs.combines_columns:
        return shares
    rows = explainer.synthetic_rows[shuffled(N_ROWS, 0)]
    mixed = explainer.coalitions.mixed_inputs(rows, rows[:_SWAPPED_ROWS])
    for index, source_indices in enumerate(inputs.source_indices):
        if len(source_indices) > 1:
            # The last lane has the row's value. In the others, one column comes from another row.
            values = mixed[:, :, index, -1 - np.append(0, 2 ** np.arange(len(source_indices)))]
            ranks = np.searchsorted(np.sort(values[0, :, 0]), values)
            rank_changes = np.abs(ranks[:, :, 1:] - ranks[:, :, :1]).sum(axis=(0, 1))
            shares[index] = (
                rank_changes / rank_changes.sum()
                if rank_changes.any()
                else np.ones(len(source_indices)) / len(source_indices)
            )
    return shares


def _has_deciles(schema: Schema) -> bool:
    return schema.profile is not None and len(schema.profile.deciles) > 0


def default_kind(explainer: Explainer) -> str:
    """The kind "effect" if there are derived features, for which gain misleads; else "gain"."""
    inputs = explainer.inputs
    if not explainer.has_covers:
        return "effect" if _has_deciles(explainer.schema) else "count"
    has_derived = len(inputs.direct) < len(inputs.used)
    return "effect" if has_derived and _has_deciles(explainer.schema) else "gain"


def importance(explainer: Explainer, kind: str | None, n_jobs: int | None) -> Floats:
    """Each column's importance of one kind."""
    kind = default_kind(explainer) if kind is None else kind
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ParameterError.of(
            "{kind} must be 'effect', 'gain', 'cover' or 'count'; got {!r}.", kind
        )
    if kind in ("gain", "cover") and not explainer.has_covers:
        raise ParameterError.of(
            "{kind:{!r}} needs the statistics of the splits, which {max_bytes} leaves out; use "
            "explain(X).importance().",
            kind,
        )
    inputs = explainer.inputs
    totals = np.zeros(explainer.schema.n_columns)
    if kind == "effect":
        if not _has_deciles(explainer.schema):
            raise ParameterError.of(
                "{kind:'effect'} needs the deciles of the training data, which an imported model, "
                "a very small one or a fit of a sparse table lacks; use explain(X).importance()."
            )
        totals[inputs.sources] = explainer.effects(n_jobs)
        return totals
    by_input = _split_totals(inputs, explainer.schema.profile, kind)
    for total, source_indices, shares in zip(
        by_input, inputs.source_indices, _source_shares(explainer), strict=True
    ):
        totals[inputs.sources[source_indices]] += total * shares
    return totals


def _split_totals(inputs: Inputs, profile: Profile | None, kind: str) -> Array:
    """For each input, the total over its splits of their gain, their cover, or 1.

    A linear model counts as one split at the root for each of its features.
    """
    ensemble = inputs.ensemble
    is_tree = ~inputs.ensemble.is_line
    splits = ensemble.nodes[ensemble.nodes["left"] > 0]
    linear_inputs, variances = _linear_variances(inputs, profile)
    roots = ensemble.nodes["hess_sum"][ensemble.starts[:-1, 0][is_tree]]
    cover = roots.mean() if len(roots) else 1.0
    if kind == "gain":
        # At a learning rate r, splits report 1 / (2r - r²) times the gain that they achieve. The
        # linear model is put on the same scale.
        rate = np.clip(ensemble.rates[is_tree].mean(), 1e-3, 1) if len(roots) else 1.0
        amounts = np.append(splits["gain"], variances * cover / (rate * (2 - rate)))
    elif kind == "cover":
        amounts = np.append(splits["hess_sum"], np.full(len(linear_inputs), cover))
    else:
        amounts = np.ones(len(splits) + len(linear_inputs))
    return np.bincount(np.append(splits["column"], linear_inputs), amounts, len(inputs.used))
