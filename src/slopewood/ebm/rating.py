"""The rating table: every cell of an additive model, as one row of a table."""

from itertools import product
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.ebm.terms import Shape, intercept
from slopewood.model.model import Link, Model

_INTERCEPT = "(intercept)"


def _term_columns(shape: Shape, outputs: list[str]) -> dict[str, Any]:
    """A term's rows. The last axis, of its cells or of the outputs, changes fastest."""
    names = "label", "second_label"
    cells = product(*(axis.labels for axis in shape.axes), outputs)
    *labels, by_output = zip(*cells, strict=True)
    amounts = {"rows": shape.n_rows, "exposure": shape.exposure}
    estimates = {"value": shape.values, "lower": shape.lower, "upper": shape.upper}
    return {
        "term": [shape.name] * len(by_output),
        **dict(zip(names, labels, strict=False)),
        "output": by_output,
        **{name: a.repeat(len(outputs)) for name, a in amounts.items() if a is not None},
        **{name: a.ravel() for name, a in estimates.items() if a is not None},
    }


def _intercept_columns(values: Floats, shapes: list[Shape], outputs: list[str]) -> dict[str, Any]:
    totals = {"rows": shapes[0].n_rows, "exposure": shapes[0].exposure} if shapes else {}
    return {
        "term": [_INTERCEPT] * len(outputs),
        "label": ["all"] * len(outputs),
        "output": outputs,
        **{name: a.sum().repeat(len(outputs)) for name, a in totals.items() if a is not None},
        "value": values,
    }


def rating_columns(model: Model, shapes: list[Shape], outputs: list[str]) -> dict[str, Any]:
    """The table's columns: the intercept, and then each term. Those that are empty are left out."""
    parts = [_intercept_columns(intercept(model), shapes, outputs)]
    parts += [_term_columns(shape, outputs) for shape in shapes]
    present = set[str]().union(*parts) - ({"output"} if len(outputs) == 1 else set())

    def joined(name: str, blank: Any) -> Array:
        return np.concatenate([part.get(name, [blank] * len(part["term"])) for part in parts])

    texts = [name for name in ("term", "label", "second_label", "output") if name in present]
    numbers = [name for name in ("rows", "exposure", "value", "lower", "upper") if name in present]
    table: dict[str, Any] = {name: joined(name, "").tolist() for name in texts}
    table |= {name: joined(name, np.nan) for name in numbers}
    if model.link is Link.LOG:
        for name, suffix in {"value": "", "lower": "_lower", "upper": "_upper"}.items():
            if name in present:
                table[f"relativity{suffix}"] = np.exp(table[name])
    return table
