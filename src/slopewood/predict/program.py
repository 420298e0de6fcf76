"""An ensemble rewritten as tests on bytes, for the block kernel.

For a block of rows, each column is first turned into *strips* of one byte a row. A numeric column
has two for each 254 thresholds: its bins with missing values lowest, and with them highest. A
categorical column has one for each eight categories, with a bit for each.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slopewood.arrays import Array, Floats, Ints, Records
from slopewood.data.search import MOST_EDGES, ladders
from slopewood.model.ensemble import Ensemble
from slopewood.predict.flat import flat_nodes
from slopewood.predict.layout import Layout, lay_out
from slopewood.predict.slopes import Slopes, compile_slopes

BLOCK = 256
FUSED = 4  # trees that share a pass over the margins, each with a strip for its leaves
_MOST_PLACES = 2**24
# What a row costs in nanoseconds: a pair of strips, a test or mask, and a step on the raw cells.
_PAIR_COST, _TEST_COST, _WALK_COST = 0.5, 0.01, 1.0
_LIST_FACTOR = 2  # on every step, if any test is categorical

TEST = np.dtype(
    [
        ("strip", "i4"),  # for categories, the first of `n_masks` entries in `masks`
        ("n_masks", "i4"),
        ("cut", "u1"),  # bins from this one up go right
        ("left", "u1"),
        ("right", "u1"),
    ],
    align=True,
)
# Adding a row's byte to `turn` carries into the next place, which is above the low byte.
STEP = np.dtype([("first_byte", "u4"), ("turn", "u4")])


class Program(NamedTuple):
    """Strips to compute, and the trees as `Layout` has them."""

    numeric: Ints  # the column of each pair of strips
    ladders: Array
    categorical: Ints  # (columns, 3): column, first strip, stop strip
    masks: Ints  # (entries, 2): a strip, and its bits that go right
    trees: Records
    tests: Records
    steps: Records  # by place, if any tree has steps
    values: Floats  # by place, and then a zero
    n_strips: int  # those of the columns; the leaves' and the marks' follow
    n_marks: int


def _run_starts(*keys: Array) -> Array:
    """Which elements differ from the one before in any key."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def _numeric_tests(nodes: Records, chosen: Array, tests: Records) -> tuple[Ints, list[Floats]]:
    """Fill in the chosen tests; return the column and edges of each pair of strips."""
    order = chosen[np.lexsort((nodes["threshold"][chosen], nodes["column"][chosen]))]
    column, threshold = nodes["column"][order], nodes["threshold"][order]
    is_new, new_column = _run_starts(column, threshold), _run_starts(column)
    distinct = np.cumsum(is_new) - 1
    rank = (distinct - np.maximum.accumulate(np.where(new_column, distinct, 0))) % (MOST_EDGES - 1)
    opens_pair = is_new & (rank == 0)
    missing_right = ~nodes["missing_left"][order]
    tests["strip"][order] = 2 * (np.cumsum(opens_pair) - 1) + missing_right
    tests["cut"][order] = rank + 2 - missing_right
    edges = np.insert(threshold[is_new], distinct[opens_pair], -np.inf)
    bounds = distinct[opens_pair] + np.arange(opens_pair.sum())
    return column[opens_pair].astype(np.int64), np.split(edges, bounds)[1:]


def _categorical_tests(
    nodes: Records, chosen: Array, codes: Array, first_strip: int, tests: Records
) -> tuple[Ints, Ints]:
    """Fill in the chosen tests; return `categorical` and `masks`. Bit 0 is for missing values."""
    sends_missing = chosen[~nodes["missing_left"][chosen]]
    owner = np.concatenate([sends_missing, np.repeat(chosen, nodes["size"][chosen])])
    order = np.argsort(owner, kind="stable")
    owner, bit = owner[order], np.append(np.zeros(len(sends_missing), np.int64), codes + 1)[order]
    columns, column_rank = np.unique(nodes["column"][owner], return_inverse=True)
    n_strips = np.zeros(len(columns), np.int64)
    np.maximum.at(n_strips, column_rank, bit // 8 + 1)
    stops = first_strip + np.cumsum(n_strips)
    strip = (stops - n_strips)[column_rank] + bit // 8
    firsts = np.flatnonzero(_run_starts(owner, strip))
    masks = np.column_stack([strip[firsts], np.bitwise_or.reduceat(1 << bit % 8, firsts)])
    tests["strip"][chosen] = np.searchsorted(owner[firsts], chosen)
    tests["cut"][chosen] = 1
    tests["n_masks"][chosen] = np.bincount(owner[firsts])[chosen]
    return np.column_stack([columns, stops - n_strips, stops]), masks


def _steps(layout: Layout, nodes: Records, tests: Records, first_mark: int) -> Records:
    """Each place's step. A leaf stays where it is."""
    trees, places = layout.trees, layout.places
    if not trees["n_steps"].any():
        return np.zeros(0, STEP)
    owners = trees.repeat(trees["stop_test"] - trees["first_test"])
    marks = np.arange(len(owners)) - owners["first_mark"]
    strips, cuts = tests["strip"].copy(), tests["cut"].astype(np.int64)
    marked = layout.tests["node"][marks >= 0]
    strips[marked] = first_mark + marks[marks >= 0]
    sizes = trees["stop_place"] - trees["first_place"]
    # A tree's list ends with its nodes in order.
    shifts = (sizes - 1 - places[trees["stop_place"] - 1]).repeat(sizes)
    own = np.arange(len(places)) - trees["first_place"].repeat(sizes)
    lefts = nodes["left"][places]
    steps = np.zeros(len(places), STEP)
    steps["first_byte"] = strips[places] * BLOCK
    steps["turn"] = np.where(lefts, 256 * (lefts + shifts + 1) - cuts[places], 256 * own)
    return steps


def compile_program(
    ensemble: Ensemble, dtype: DTypeLike, is_sparse: bool = False
) -> tuple[Program, Slopes | None] | None:
    """The program for cells of one float type, with its linear leaves; None if walks are faster."""
    nodes = flat_nodes(ensemble)
    layout = lay_out(ensemble, nodes)
    trees = layout.trees
    tests = np.zeros(len(nodes), TEST)
    inner = np.flatnonzero(nodes["left"])
    has_list = nodes["size"][inner] > 0
    numeric, edges = _numeric_tests(nodes, inner[~has_list], tests)
    n_strips = 2 * len(numeric)
    categorical, masks = np.zeros((0, 3), np.int64), np.zeros((0, 2), np.int64)
    if has_list.any():
        codes = ensemble.categories
        categorical, masks = _categorical_tests(nodes, inner[has_list], codes, n_strips, tests)
        n_strips = int(categorical[-1, 2])
    made = tests[layout.tests["node"]]
    made["left"], made["right"] = layout.tests["left"], layout.tests["right"]
    cost = _TEST_COST * (len(made) + len(masks)) + _PAIR_COST * len(numeric) * (not is_sparse)
    walk_cost = _WALK_COST * trees["depth"].sum() * (_LIST_FACTOR if has_list.any() else 1)
    if cost > walk_cost or len(layout.places) > _MOST_PLACES:
        return None
    is_leaf = nodes["left"][layout.places] == 0
    leaves = {
        name: np.where(is_leaf, nodes[name][layout.places], 0)
        for name in ("value", "intercept", "first", "size")
    } | {"is_leaf": is_leaf}
    program = Program(
        numeric,
        ladders(edges, dtype),
        categorical,
        masks,
        trees,
        made,
        _steps(layout, nodes, tests, n_strips + FUSED),
        np.append(leaves["value"], 0.0),
        n_strips,
        int((trees["stop_test"] - trees["first_mark"]).max()),
    )
    terms = ensemble.terms
    return program, compile_slopes(leaves, trees["first_place"], terms) if len(terms) else None
