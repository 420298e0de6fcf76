"""Writes parameters.md from the parameters' declarations.

python docs/reference.py
"""

from collections.abc import Iterable, Iterator
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from slopewood.params import tasks
from slopewood.params.declare import describe_allowed
from slopewood.params.peers import RENAMED, REPLACED
from slopewood.params.shared import Params

OWN = {
    "BoostRegressor": tasks.RegressorParams,
    "BoostClassifier": tasks.ClassifierParams,
    "BoostRanker": tasks.RankerParams,
    "BoostSurvival": tasks.SurvivalParams,
}


def table(declared: Iterable[Field[Any]]) -> Iterator[str]:
    yield "\n| Name | Default | Values | Meaning |\n|---|---|---|---|"
    for own in declared:
        values = describe_allowed(own.metadata["allowed"])
        yield f"| `{own.name}` | `{own.default!r}` | {values} | {own.metadata['meaning']} |"


def lines() -> Iterator[str]:
    yield "# Parameters\n\n`python docs/reference.py` writes this page from the declarations."
    yield "A column is given by its name or its position.\n\n## Shared"
    yield from table(fields(Params))
    for name, kind in OWN.items():
        yield f"\n## {name}"
        yield from table(own for own in fields(kind) if own not in fields(Params))
    yield "\n## Names in XGBoost and LightGBM\n"
    yield "Passing one of these raises an error that names ours. Shared names are not listed.\n"
    yield "| Theirs | Ours |\n|---|---|"
    for ours, theirs in (*((f"`{a}`", b) for a, b in RENAMED.items()), *REPLACED.items()):
        yield f"| {', '.join(f'`{name}`' for name in theirs.split())} | {ours} |"


if __name__ == "__main__":
    Path(__file__).with_name("parameters.md").write_text("\n".join(lines()) + "\n", "utf-8")
