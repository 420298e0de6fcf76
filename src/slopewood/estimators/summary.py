"""The text of `summary()`: what was fitted and chosen."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from slopewood.automl.features import gains
from slopewood.boosting.early_stopping import EvalHistory
from slopewood.config.declaration import non_default
from slopewood.config.parameters import CommonParams
from slopewood.model.inspect import read_as
from slopewood.model.model import Model
from slopewood.model.schema import ColumnKind

_MAX_LISTED = 8
# The keys of `recipe_` are public, so those that need a plainer word get it here.
_LABELS = {"members": "Candidate", "scale": "Tree scale factor"}


class Summary(str):
    """Text with a line for each of `facts`."""

    facts: dict[str, str]

    @classmethod
    def of(cls, facts: dict[str, str]) -> "Summary":
        """Lay out some facts."""
        width = max(map(len, facts))
        summary = cls("\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items()))
        summary.facts = facts
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left; vertical-align: top">{1}</{0}>'.format
        rows = (
            cell("th", escape(name)) + cell("td", escape(fact)) for name, fact in self.facts.items()
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _listed(items: Sequence[object]) -> str:
    rest = len(items) - _MAX_LISTED
    return ", ".join(map(str, items[:_MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def _shown(value: Any) -> str:
    """A value as text. It may be of any type, as the recipe may come from a file."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={_shown(item)}" for name, item in value.items())
    return f"{value:.5g}" if isinstance(value, float) else str(getattr(value, "__name__", value))


def _columns(model: Model) -> Iterator[tuple[str, str]]:
    schema = model.schema
    names = defaultdict(list)
    for index in schema.encoded:
        names[read_as(schema, index)].append(schema.name(index))
    counts = Counter({reading: len(listed) for reading, listed in names.items()})
    counts[ColumnKind.NUMBERS] += schema.n_columns - len(schema.encoded)
    yield (
        "Columns",
        ", ".join(f"{count} of {kind}" for kind, count in counts.most_common() if count),
    )
    for reading, listed in names.items():
        if reading != ColumnKind.NUMBERS:
            yield f"Read as {reading}", _listed(listed)
    if schema.derived:
        gain = gains(model.ensemble, schema)[schema.n_columns :]
        ranked = schema.n_columns + np.argsort(-gain, kind="stable")
        yield "Derived features", _listed([*map(schema.name, ranked.tolist())])


def summarise(
    name: str,
    model: Model,
    params: CommonParams,
    recipe: Mapping[str, Any],
    scores: Sequence[EvalHistory],
) -> Summary:
    """The summary of a fitted estimator."""
    ensemble = model.ensemble
    facts = {"Model": name}
    leaves = ensemble.nodes["size"][ensemble.nodes["left"] == 0]
    if given := non_default(params):
        facts["Your settings"] = _shown(given)
    if model.classes is not None:
        facts["Classes"] = _listed(model.classes.tolist())
    facts.update(_columns(model))
    facts["Trees"] = (
        f"{ensemble.n_trees:,} in {ensemble.n_rounds:,} rounds, with {len(leaves):,} leaves, "
        f"{np.count_nonzero(leaves):,} of them linear"
    )
    if recipe.get("n_trees") == ensemble.n_trees:  # else the model has been edited since
        for key, value in recipe.items():
            label = _LABELS.get(key) or key.replace("_", " ").capitalize()
            if isinstance(value, list):
                facts |= {
                    f"{label.removesuffix('s')} {i}": _shown(item)
                    for i, item in enumerate(value, 1)
                }
            elif key != "n_trees":
                facts[label] = _shown(value)
    if scores and "Held-out score" not in facts and "Terms" not in facts:
        kept = {metric: by_round[: ensemble.n_rounds] for metric, by_round in scores[-1].items()}
        last = {metric: by_round[-1] for metric, by_round in kept.items() if by_round}
        facts["Held-out score"] = _shown(last)
    return Summary.of(facts)
