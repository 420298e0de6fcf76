"""From a step that holds the margins m0, m1 and so on to a query's results."""

import warnings

from slopewood.formats.inputs import class_labels
from slopewood.formats.sql.dialects import Dialect, chain
from slopewood.formats.sql.steps import Steps
from slopewood.model.model import Link, Model

PREFIX = "sw_"


def _exp(power: str) -> str:
    """PostgreSQL raises an error where the result would round to 0 or to infinity."""
    return (
        f"CASE WHEN {power} < -700 THEN 0 WHEN {power} > 700 THEN exp(700e0) ELSE exp({power}) END"
    )


def _first_largest(margins: list[str], results: list[str]) -> str:
    """The earliest margin that no later one exceeds is the earliest of the largest."""
    whens = (
        f"WHEN {chain(' AND ', [f'{own} >= {later}' for later in margins[k + 1 :]] or ['1 = 1'])} "
        f"THEN {results[k]}"
        for k, own in enumerate(margins)
    )
    return f"CASE {' '.join(whens)} END"


def _sort_levels(query: Steps, margins: list[str], n_levels: int) -> list[str]:
    """Rank each target's levels, and then pick them by rank."""
    groups = [margins[k : k + n_levels] for k in range(0, len(margins), n_levels)]
    ranks = {}
    picks = []
    for group in groups:
        for k, own in enumerate(group):
            before = [f"{x} <= {own}" for x in group[:k]] + [f"{x} < {own}" for x in group[k + 1 :]]
            ranks[f"r{own}"] = chain(" + ", [f"CAST({test} AS INTEGER)" for test in before])
            picks.append(f"CASE {k} {' '.join(f'WHEN r{x} THEN {x}' for x in group)} END")
    query.assign("ranks", ranks)
    return picks


def _linked(query: Steps, model: Model, margins: list[str]) -> list[str]:
    if model.n_levels > 1:
        margins = _sort_levels(query, margins, model.n_levels)
    if model.link is Link.SOFTMAX:
        query.assign("largest", {"largest": _first_largest(margins, margins)})
        query.assign("powers", {f"e{own}": _exp(f"{own} - largest") for own in margins})
        query.assign("total", {"total": chain(" + ", [f"e{own}" for own in margins])})
        return [f"e{own} / total" for own in margins]
    if model.link is Link.LOGIT:
        is_binary = model.classes is not None and len(margins) == 1
        powers = ["m0", "-m0"] if is_binary else [f"-({own})" for own in margins]
        return [f"1 / (1 + {_exp(power)})" for power in powers]
    if model.link is Link.IDENTITY:
        return margins
    return [_exp(own) + " - 1" * (model.link is Link.LOG_1P) for own in margins]


def named(stem: str, values: list[str]) -> dict[str, str]:
    """Values by their columns' names, which are numbered if there are several."""
    if len(values) == 1:
        return {stem: values[0]}
    return {f"{stem}_{k}": value for k, value in enumerate(values)}


def distinct_names(names: list[str], model: Model, dialect: Dialect) -> list[str]:
    """The results' names, with a prefix on any that a column of the training table has."""
    roles = (name for role in model.roles.values() for name in role)
    taken = {dialect.folded(name) for name in (*(model.schema.names or ()), *roles)}
    distinct = []
    for wanted in names:
        name = wanted
        while dialect.folded(name) in taken:
            name = f"{PREFIX}{name}"
        if name != wanted:
            warnings.warn(
                f"the table has a column {wanted!r}, so the query names that result {name!r}.",
                UserWarning,
                stacklevel=5,
            )
        taken.add(dialect.folded(name))
        distinct.append(name)
    return distinct


def result_columns(query: Steps, model: Model, dialect: Dialect) -> dict[str, str]:
    """The predictions and probabilities, by their columns' names."""
    margins = query.columns[1:]
    if model.classes is None:
        return named("prediction", _linked(query, model, margins))
    names = class_labels(model)
    labels = [*map(dialect.literal, names)]
    if len(labels) > 2:
        results = {"prediction": _first_largest(margins, labels)}
    else:
        chosen = [f"CASE WHEN {own} > 0 THEN {labels[1]} ELSE {labels[0]} END" for own in margins]
        results = named("prediction", chosen)
    if model.link is Link.IDENTITY:
        return results
    is_distinct = len({dialect.folded(f"probability_{name}") for name in names}) == len(names)
    n_columns = len(margins) if len(results) > 1 else len(names)
    suffixes = names if is_distinct and len(results) == 1 else range(n_columns)
    chances = zip(suffixes, _linked(query, model, margins), strict=True)
    return results | {f"probability_{suffix}": chance for suffix, chance in chances}
