"""How much use the trees make of each column."""

import numpy as np

from slopewood.arrays import Floats, Records
from slopewood.errors import ParameterError
from slopewood.explain.explainer import Explainer
from slopewood.model.model import Model
from slopewood.model.profile import N_DECILES, Profile

KINDS = ("gain", "cover", "count")
# The shares of rows that a column's lowest value, its deciles and its highest stand for.
_SHARES = np.array([0.005, *[0.11] * N_DECILES, 0.005])


def _variances(terms: Records, columns: Records, profile: Profile | None) -> Floats:
    """Roughly each term's variance in training: from deciles, or else as if even over its clamp."""
    ends = np.where(np.isfinite(terms["high"] - terms["low"]), [terms["low"], terms["high"]], 0.0)
    points = np.linspace(ends[0], ends[1], len(_SHARES), axis=1)
    if profile is not None:
        is_listed = np.isin(columns, profile.spans["column"])
        at = np.searchsorted(profile.spans["column"], columns[is_listed])
        points[is_listed, 0] = profile.spans["low"][at]
        points[is_listed, 1:-1] = profile.deciles[at] if len(profile.deciles) else 0.0
        points[is_listed, -1] = profile.spans["high"][at]
    points = np.where(np.isnan(points), terms["centre"][:, None], points).clip(*ends[:, :, None])
    points *= terms["slope"][:, None]
    return (points - (points @ _SHARES)[:, None]) ** 2 @ _SHARES


def importance(model: Model, kind: str) -> Floats:
    """For each column, the total over its splits of their gain, their cover, or 1.

    A line through all rows counts as one split at the root for each of its columns.
    """
    if not isinstance(kind, str) or kind not in KINDS:
        raise ParameterError(f"kind must be 'gain', 'cover' or 'count'; got {kind!r}.")
    inputs = Explainer.of(model).inputs
    ensemble, is_line = inputs.ensemble, inputs.ensemble.is_line
    tests = ensemble.nodes[ensemble.nodes["left"] > 0]
    terms = ensemble.only(is_line).terms
    terms = terms[terms["slope"] != 0]
    roots = ensemble.nodes["hess_sum"][ensemble.starts[:-1, 0][~is_line]]
    cover = roots.mean() if len(roots) else 1.0
    if kind == "gain":
        # Steps of rate r report 1 / (2r - r²) times what they gain; a line is put on that scale.
        rate = np.clip(ensemble.rates[~is_line].mean(), 1e-3, 1) if len(roots) else 1.0
        variances = _variances(terms, inputs.used[terms["column"]], model.schema.profile)
        amounts = np.append(tests["gain"], variances * cover / (rate * (2 - rate)))
    elif kind == "cover":
        amounts = np.append(tests["hess_sum"], np.full(len(terms), cover))
    else:
        amounts = np.ones(len(tests) + len(terms))
    earned = np.bincount(np.append(tests["column"], terms["column"]), amounts, len(inputs.used))
    totals = np.zeros(model.schema.n_columns)
    totals[inputs.sources] = inputs.credited(earned.astype(np.float64))
    return totals
