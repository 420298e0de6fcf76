"""Trees as tables of lists, which DuckDB joins to the rows and walks one level at a time.

DuckDB takes several milliseconds to plan the CASE of one tree. Here the trees are data, so the plan
is small whatever the model. A row's features are in the list `xs`. Lists count from 1.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Records
from slopewood.formats.sql.dialects import ROW, CommonTables
from slopewood.model.ensemble import Ensemble
from slopewood.predict.lockstep import tree_depths
from slopewood.predict.reference import flat_nodes, linear_intercepts, tree_of_nodes

# All trees of a table take as many steps as its deepest, so these bounds divide them by depth.
_DEPTHS = (2, 4, 6, 9, 13, 20, 64)
_MAX_TERMS = 32  # each nests an expression, as each level does, and DuckDB allows 1,000
_MAX_CODE = 4096  # a categorical split takes a character for each code up to its highest
_MAX_CANCELLATION = 2.0**16  # folding centres into intercepts may cost this factor in precision
# The forms of a feature in `xs`. DuckDB ranks NaN above all numbers.
_MISSING_RIGHT, _MISSING_LEFT, _IS_PRESENT, _CODE = range(4)
_FORMS = (
    "coalesce(x{}, CAST('NaN' AS DOUBLE))",
    "coalesce(x{}, CAST('-Infinity' AS DOUBLE))",
    "CAST(x{} IS NOT NULL AS DOUBLE)",
    "coalesce(x{}, -1)",
)
_COMPARISON = "CAST(xs[node.place] >= node.threshold AS BIGINT)"
_MEMBERSHIP = "get_bit(bits, CAST(node.first_bit + least(xs[node.place], node.threshold) AS INT))"


def _depths(ensemble: Ensemble) -> Ints:
    return tree_depths(flat_nodes(ensemble)["left"], ensemble.starts[:-1, 0])


def suit_tables(ensemble: Ensemble) -> Array:
    """Which trees `sums_from_tables` can take."""
    nodes, trees = ensemble.nodes, np.arange(ensemble.n_trees)
    is_suited = ~ensemble.is_line & (_depths(ensemble) <= _DEPTHS[-1])
    is_suited[tree_of_nodes(ensemble)[(nodes["left"] == 0) & (nodes["size"] > _MAX_TERMS)]] = False
    is_suited[trees.repeat(np.diff(ensemble.starts[:, 1]))[ensemble.categories > _MAX_CODE]] = False
    return is_suited


def _column(cells: Iterable[str], sql_type: str) -> str:
    """A column of a table. One long string is read much faster than a constant for each tree."""
    return f"CAST(unnest(string_split('{'|'.join(cells)}', '|')) AS {sql_type})"


def _lists(values: Array, starts: Ints) -> str:
    """A column with a list for each tree."""
    distinct, inverse = np.unique(values, return_inverse=True)
    texts = np.array([repr(x).removesuffix(".0") for x in distinct.tolist()], object)[inverse]
    cells = (f"\n[{','.join(texts[start:stop])}]" for start, stop in pairwise(starts.tolist()))
    return _column(cells, "DOUBLE[]" if values.dtype.kind == "f" else "BIGINT[]")


def _category_bits(trees: Ensemble, nodes: Records) -> tuple[str, Ints, Ints]:
    """A column of bit strings, and for each node its bit for code 0 and its first unlisted code.

    A categorical split has a bit for missing values, one for each code up to its highest, and one
    for all higher codes. A set bit sends the row right.
    """
    sizes, firsts = nodes["size"] * (nodes["left"] > 0), nodes["first"]
    limits = trees.categories[(firsts + sizes - 1) * (sizes > 0)] + 1
    starts = np.append(0, np.cumsum((limits + 2) * (sizes > 0)))
    bits = np.zeros(starts[-1], np.uint8)
    listed = np.arange(sizes.sum()) + (firsts - sizes.cumsum() + sizes).repeat(sizes)
    bits[starts[:-1].repeat(sizes) + 1 + trees.categories[listed]] = 1
    bits[starts[:-1][(sizes > 0) & ~nodes["missing_left"]]] = 1
    text, bounds = (bits + ord("0")).tobytes().decode(), starts[trees.starts[:, 0]]
    cells = (text[start:stop] or "0" for start, stop in pairwise(bounds.tolist()))
    first_bits = (starts[:-1] - bounds[tree_of_nodes(trees)] + 1) * (sizes > 0)
    return _column(cells, "BIT"), first_bits, limits


class _TreeTable:
    """A table with a row for each tree, and the steps that take a row through those trees."""

    def __init__(self, trees: Ensemble) -> None:
        self._trees = trees
        self.columns: dict[str, str] = {}
        self.steps = ["*, nodes[1] AS node"]
        self._places: dict[int, int] = {}
        self._add_splits()
        self.output = self._add_leaves()

    @property
    def xs(self) -> str:
        """The list of a row's features. Its first value fails the comparison of a leaf."""
        keys = (divmod(key, len(_FORMS)) for key in self._places)
        return f"[-1e0{''.join(f', {_FORMS[form].format(feature)}' for feature, form in keys)}]"

    def _place(self, features: Ints, forms: Ints | int) -> Ints:
        keys, inverse = np.unique(len(_FORMS) * features + forms, return_inverse=True)
        places = [self._places.setdefault(key, len(self._places) + 2) for key in keys.tolist()]
        return np.array(places, np.int64)[inverse]

    def _add_splits(self) -> None:
        """A leaf is its own child, so a row that has reached one stays there."""
        trees, nodes, starts = self._trees, flat_nodes(self._trees), self._trees.starts[:, 0]
        is_split, is_left = nodes["left"] > 0, nodes["missing_left"]
        is_categorical, is_lowest = nodes["size"] > 0, is_left & (nodes["threshold"] == -np.inf)
        forms = np.select([is_categorical, is_lowest, is_left], [_CODE, _IS_PRESENT, _MISSING_LEFT])
        places = np.ones(len(nodes), np.int64)
        places[is_split] = self._place(nodes["column"][is_split], forms[is_split])
        children = np.where(is_split, nodes["left"], np.arange(len(nodes)))
        fields = {
            "place": places,
            "threshold": np.where(is_split & ~is_lowest, nodes["threshold"], 1.0),
            "child": children - starts[tree_of_nodes(trees)] + 1,
        }
        goes_right = _COMPARISON
        if len(trees.categories):
            self.columns["bits"], fields["first_bit"], limits = _category_bits(trees, nodes)
            fields["threshold"] = np.where(fields["first_bit"], limits, fields["threshold"])
            goes_right = f"CASE node.first_bit WHEN 0 THEN {_COMPARISON} ELSE {_MEMBERSHIP} END"
        types = ", ".join(f"{x} {'DOUBLE' if x == 'threshold' else 'BIGINT'}" for x in fields)
        lists = ", ".join(_lists(values, starts) for values in fields.values())
        self.columns["nodes"] = f"CAST(list_zip({lists}) AS STRUCT({types})[])"
        descent = f"* REPLACE (nodes[node.child + {goes_right}] AS node)"
        self.steps += [*[descent] * _depths(trees).max(), "*, node.child AS leaf"]

    def _add_leaves(self) -> str:
        """Return the expression for a tree's output."""
        nodes, terms, starts = self._trees.nodes, self._trees.terms, self._trees.starts
        is_leaf = nodes["left"] == 0
        self.columns["constants"] = _lists(np.where(is_leaf, nodes["value"], 0), starts[:, 0])
        if not len(terms):
            return "constants[leaf]"
        sizes, intercepts = nodes["size"] * is_leaf, np.where(is_leaf, linear_intercepts(nodes), 0)
        by_term = {"slopes": terms["slope"], "lows": terms["low"], "highs": -terms["high"]}
        by_term["places"] = self._place(terms["column"], _MISSING_RIGHT)
        # This is minus the clamped value. Unlike `least`, `greatest` lets NaN through.
        moved = "greatest(highs[{0}], -greatest(lows[{0}], xs[places[{0}]]))"
        products = terms["slope"] * terms["centre"]
        if abs(products).max() <= _MAX_CANCELLATION * abs(nodes["value"][is_leaf]).mean():
            intercepts -= np.bincount(np.arange(len(nodes)).repeat(sizes), products, len(nodes))
        else:
            by_term["centres"], moved = terms["centre"], f"({moved} + centres[{{0}}])"
        by_node = {"intercepts": intercepts, "firsts": nodes["first"] * is_leaf, "sizes": sizes}
        self.columns |= {name: _lists(values, starts[:, 0]) for name, values in by_node.items()}
        self.columns |= {name: _lists(values, starts[:, 2]) for name, values in by_term.items()}
        total = "0"
        for count in range(sizes.max(), 0, -1):
            term = f"slopes[{{0}}] * {moved}".format(f"first + {count}")
            total = f"CASE WHEN size < {count} THEN 0 ELSE {term}\n+ {total} END"
        self.steps.append("*, firsts[leaf] AS first, sizes[leaf] AS size")
        self.steps.append(f"*, intercepts[leaf] - {total} AS total")
        return "CASE WHEN isfinite(total) THEN total ELSE constants[leaf] END"


def sums_from_tables(query: CommonTables, ensemble: Ensemble, trees: Ints) -> Iterator[str]:
    """SELECTs of each row's sums over some trees. Their tables are added to the query."""
    has_terms = np.diff(ensemble.starts[:, 2]) > 0
    groups = (2 * np.searchsorted(_DEPTHS, _depths(ensemble)) + has_terms)[trees]
    sums = (f"CASE output WHEN {k} THEN margin ELSE 0 END" for k in range(ensemble.n_outputs))
    by_output = ", ".join(sums)
    for group in np.unique(groups):
        chosen = trees[groups == group]
        table = _TreeTable(ensemble.regrouped(chosen, chosen))
        outputs = _column(map(str, chosen % ensemble.n_outputs), "INTEGER")
        listed = "".join(f",\n{value} AS {name}" for name, value in table.columns.items())
        name = query.table(f"SELECT {outputs} AS output{listed}")
        source = f"(SELECT {ROW}, {table.xs} AS xs FROM {query.last}), {name}"
        for step in table.steps:
            source = f"(SELECT {step} FROM\n{source})"
        totals = f"SELECT {ROW}, output, sum({table.output}) AS margin FROM\n{source} GROUP BY ALL"
        yield f"SELECT {ROW}, NULL, {by_output} FROM (\n{totals})"
