"""The constant tables of the C export, each in the smallest form that holds it exactly."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.formats.packing import as_multiples
from slopewood.formats.tree_layout import RULE, tabulated
from slopewood.model.ensemble import NODE, Ensemble, copy_records
from slopewood.predict.reference import flat_nodes

_RULE = np.dtype([*RULE.descr, ("first", NODE["first"])])
_BOUND = np.dtype([("column", "i8"), ("value", "f8")])
_DIGITS, _ZERO_DIGIT, _PER_LINE = 11, ord("#"), 8  # of a double in base 64, as `unpacked` reads it
_MIN_PACKED = 1000  # doubles; fewer are not worth decoding


def number(value: float) -> str:
    """A double in hexadecimal, because C lets a compiler round a decimal to either neighbour."""
    if not np.isfinite(value):
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}[str(float(value))]
    digits, exponent = float(value).hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{int(exponent)}" if value else "0"


def items(listed: Iterable[object], per_line: int = 16) -> str:
    """An initialiser's items. C has no empty array, so a zero is given in that case."""
    texts = [*map(str, listed)] or ["0"]
    lines = (",".join(texts[i : i + per_line]) for i in range(0, len(texts), per_line))
    return "\n" + ",\n".join(lines) + "\n"


def _integer_type(values: Array) -> str:
    low, high = values.min(initial=0), values.max(initial=0)
    kinds = (np.iinfo(f"{'i' if low < 0 else 'u'}{size}") for size in (1, 2, 4))
    return next((f"{k.dtype}_t" for k in kinds if k.min <= low and high <= k.max), "int64_t")


def _packed(values: Floats) -> str:
    """Doubles as lines of digits in base 64, which are half as long as any exact literals."""
    bits = np.append(values, np.zeros(-len(values) % _PER_LINE)).view(np.uint64)
    digits = bits[:, None] >> np.arange(0, 6 * _DIGITS, 6, dtype=np.uint64) & 63
    lines = (digits + _ZERO_DIGIT).astype(np.uint8).reshape(-1, _PER_LINE * _DIGITS)
    text = b'",\n"'.join(line.tobytes() for line in lines).decode()
    return '\n"' + text.replace("\\", "\\\\").replace("?", "\\?") + '"\n'


def table(name: str, values: Array, may_pack: bool = False) -> str:
    """The definitions of a table, and of the macro `NAME_AT(i)` that reads it."""
    array, shape, read = f"{name}_table", "", "{}[i]"
    if values.dtype.kind == "f" and len(values) and (multiples := as_multiples(values)):
        values, read = multiples[1], f"{{}}[i] * {number(multiples[0][0])}"
    with np.errstate(over="ignore"):
        is_single = np.array_equal(values, values.astype(np.float32))
    if values.dtype.kind != "f":
        kind, text = _integer_type(values), items(values.astype(np.int64).tolist(), 24)
    elif may_pack and len(values) >= _MIN_PACKED and not is_single:
        kind, shape, text = "char", f"[{_PER_LINE * _DIGITS + 1}]", _packed(values)
        read = f"unpacked({{}}[(i) / {_PER_LINE}] + (i) % {_PER_LINE} * {_DIGITS})"
    else:
        kind, text = "float" if is_single else "double", items(map(number, values.tolist()), 5)
    return (
        f"static const {kind} {array}[]{shape} = {{{text}}};\n"
        f"#define {name.upper()}_AT(i) ({read.format(array)})"
    )


def _pooled(lists: Sequence[Array]) -> tuple[Ints, Ints]:
    """The distinct lists end to end, and where each of the lists begins there."""
    pool: list[int] = []
    starts: dict[bytes, int] = {}
    for listed in lists:
        if listed.tobytes() not in starts:
            starts[listed.tobytes()] = len(pool)
            pool += listed.tolist()
    return np.array(pool, np.int64), np.array([starts[x.tobytes()] for x in lists], np.int64)


def _flattened(left: Ints, rule_ids: Ints, may_tabulate: bool) -> tuple[Ints, Ints, Ints, int]:
    """A tree's rules, its children, the node for each of its leaves, and its number of levels.

    A tree with few distinct rules, such as a symmetric one, becomes a decision table. That has no
    children, and a leaf for each combination of its rules' answers. Any other tree has 0 levels.
    """
    is_split = left > 0
    distinct = np.unique(rule_ids[is_split])
    if may_tabulate and len(distinct) and 2 ** len(distinct) <= 2 * len(left):
        answers, levels = np.arange(2 ** len(distinct)), np.searchsorted(distinct, rule_ids)
        nodes = np.zeros_like(answers)
        while (is_open := is_split[nodes]).any():
            nodes = np.where(is_open, left[nodes] + (answers >> levels[nodes] & 1), nodes)
        return distinct, left[:0], nodes, len(distinct)
    codes = np.where(is_split, 2 * is_split.cumsum() - 1, 2 * (~is_split).cumsum() - 2)
    children = codes[np.append(0, left[is_split, None] + [0, 1])]
    return rule_ids[is_split], children, np.flatnonzero(~is_split), 0


def tree_tables(ensemble: Ensemble) -> str:
    """The tables of an ensemble. model.c.in says how they are read."""
    nodes, roots = flat_nodes(ensemble), ensemble.starts[:, 0].tolist()
    is_split = nodes["left"] > 0
    splits = copy_records(nodes[is_split])
    is_listed = splits["size"] > 0
    lists = [
        ensemble.categories[i : i + n] for i, n in splits[["first", "size"]][is_listed].tolist()
    ]
    bitsets = [np.packbits(np.bincount(codes - codes[0]), bitorder="little") for codes in lists]
    splits["threshold"][is_listed] = [codes[0] for codes in lists]
    splits["first"], splits["size"][is_listed] = 0, [*map(len, bitsets)]
    categories, splits["first"][is_listed] = _pooled(bitsets)
    rule_ids = np.zeros(len(nodes), np.int64)
    rules, rule_ids[is_split] = tabulated(splits, _RULE)
    # A decision table repeats leaves, which pays only if they are rounded to short integers.
    may_tabulate = not len(ensemble.terms) and bool(as_multiples(nodes["value"][~is_split]))
    left = ensemble.nodes["left"].astype(np.int64)
    trees = [_flattened(left[a:b], rule_ids[a:b], may_tabulate) for a, b in pairwise(roots)]
    tree_rules, first_rule = _pooled([tree[0] for tree in trees])
    children, first_child = _pooled([tree[1] for tree in trees])
    reached = [root + tree[2] for root, tree in zip(roots, trees, strict=False)]
    leaves = nodes[np.concatenate([left[:0], *reached])]
    plain = {
        "baseline": ensemble.baseline,
        "n_levels": np.array([tree[3] for tree in trees], np.int64),
        "first_rule": first_rule,
        "first_child": first_child,
        "first_leaf": np.cumsum([0, *map(len, reached)]),
        "rule": tree_rules,
        "child": children,
        **{f"rule_{name}": rules[name] for name in _RULE.names or ()},
        "bitset": categories,
    }
    packed = {"value": leaves["value"]}
    if len(terms := ensemble.terms):
        ends = np.zeros((2, len(terms)), _BOUND)
        ends["column"], ends["value"] = terms["column"], [terms["low"], terms["high"]]
        bounds, bound_ids = tabulated(ends.ravel(), _BOUND)
        plain["low"], plain["high"] = bound_ids.reshape(2, -1)
        plain["first_term"] = np.append(0, leaves["size"].cumsum())
        packed["intercept"] = leaves["intercept"]
        packed |= {name: terms[name] for name in ("slope", "centre")}
        packed |= {"bound": bounds["value"], "bound_column": bounds["column"]}
    tables = [table(name, values, name in packed) for name, values in (plain | packed).items()]
    return "\n".join(tables)
