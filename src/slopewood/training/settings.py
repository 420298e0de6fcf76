"""The numeric parameters, as the growth rules take them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from slopewood.errors import ParameterError
from slopewood.growth.frontier import Policy
from slopewood.growth.sampling import Draw
from slopewood.growth.split import Rules
from slopewood.losses.base import Loss, Pointwise, Truth
from slopewood.params.declare import Interval
from slopewood.params.shared import Params
from slopewood.training.examples import Examples

MOST_SYMMETRIC_DEPTH = 16
_USUAL_DEPTH = 6
_USUAL_LEAVES = 31


def _tree_limits(params: Params) -> tuple[int | None, int | None]:
    is_leafwise, is_symmetric = params.growth == "leafwise", params.growth == "symmetric"
    depth, leaves = params.max_depth, params.max_leaves
    if isinstance(leaves, str):
        leaves = _USUAL_LEAVES if is_leafwise else None
    if isinstance(depth, str):
        # The default depth must not keep a tree from reaching the leaves that were asked for.
        if leaves is None and not is_leafwise:
            depth = _USUAL_DEPTH
        else:
            depth = MOST_SYMMETRIC_DEPTH if is_symmetric else None
    if is_symmetric and params.max_depth == "auto" and (leaves or 0) > 2**MOST_SYMMETRIC_DEPTH:
        raise ParameterError(
            f"growth='symmetric' needs a max_leaves of at most {2**MOST_SYMMETRIC_DEPTH}; "
            f"got {leaves}."
        )
    if is_symmetric and (depth is None or depth > MOST_SYMMETRIC_DEPTH):
        raise ParameterError(
            f"growth='symmetric' needs a max_depth of at most {MOST_SYMMETRIC_DEPTH}; got {depth}."
        )
    return depth, leaves


def policy_of(params: Params, n_rows: int) -> Policy:
    """The limits on a tree's shape, no larger than the rows can fill."""
    depth, leaves = _tree_limits(params)
    depth = int(depth or n_rows)
    least_rows = int(params.min_samples_leaf)
    possible = min(max(n_rows // least_rows, 1), 2 ** min(depth, 31))
    # Without a limit that binds, the order of splits cannot matter, and whole levels are faster.
    one_at_a_time = params.growth == "leafwise" and leaves is not None and leaves < possible
    leaves = min(possible, int(leaves or possible))
    return Policy(depth, leaves, least_rows, bool(one_at_a_time), params.growth == "symmetric")


def has_unit_hessians(loss: Loss, truth: Truth) -> bool:
    """Whether every row's Hessian is 1, or else 0."""
    is_even = truth.weight is None or bool(((truth.weight == 0) | (truth.weight == 1)).all())
    return isinstance(loss, Pointwise) and loss.counts_rows and not truth.shard.any(not is_even)


def rules_of(params: Params, loss: Loss, truth: Truth) -> Rules:
    """The penalties and least sizes."""
    least_hess, least_count = float(params.min_child_weight), float(params.min_samples_leaf)
    if has_unit_hessians(loss, truth) and params.sampling != "gradient":
        least_hess = max(least_hess, least_count)
        least_count = 0.0
    penalties = float(params.reg_lambda), float(params.reg_alpha)
    return Rules(*penalties, least_hess, least_count * (least_count > 1), float(params.min_gain))


def draw_of(params: Params, train: Examples) -> Draw:
    """How rows are sampled."""
    truth = train.truth
    groups = truth.shard.numbers
    if params.sampling == "group":
        if truth.group is None:
            raise ParameterError("sampling='group' needs fit's group.")
        groups = truth.shard.first_numbers(truth.group)
    share = float(params.subsample)
    shares = None if train.shares is None else share * train.shares
    return Draw(share, 0, shares, groups, params.sampling == "gradient")


def rate_of(learning_rate: Any) -> Callable[[int], float]:
    """The learning rate by round."""
    if not callable(learning_rate):
        return lambda _: float(learning_rate)

    def checked(round_: int) -> float:
        if (rate := learning_rate(round_)) not in Interval(above=0):
            raise ParameterError(
                f"learning_rate must give a number above 0; got {rate!r} in round {round_}."
            )
        return float(rate)

    return checked


def seed_of(random_state: int | np.random.RandomState | None) -> int:
    """One integer for all of a fit's random streams."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return int(np.random.default_rng().integers(2**63) if random_state is None else random_state)
