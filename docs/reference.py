"""Writes parameters.md from the parameters' declarations, and reference.md from the docstrings.

python docs/reference.py
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import Field, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import slopewood as sw
from slopewood.config.declaration import describe_allowed
from slopewood.config.names import RENAMED, REPLACED
from slopewood.config.parameters import EnsembleParams
from slopewood.estimators.base import params_of
from slopewood.estimators.classes import KINDS
from slopewood.estimators.generators import TABLE_KINDS

SECTION = re.compile(r"^(\w+)\n-+\n", re.MULTILINE)
ENTRY = re.compile(r"^(\S.*?)(?: : (.*))?$((?:\n    .*)*)", re.MULTILINE)
UNDOCUMENTED = {"model_"}  # its class is internal, and may change


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(declared: Iterable[Field[Any]]) -> Iterator[str]:
    yield "\n| Name | Default | Values | Meaning |\n|---|---|---|---|"
    for field in declared:
        values = describe_allowed(field.metadata["allowed"])
        yield f"| `{field.name}` | `{field.default!r}` | {values} | {field.metadata['meaning']} |"


def parameter_lines() -> Iterator[str]:
    yield "# Parameters\n\nThese are the hyperparameters of the estimators. The shared ones come"
    yield "first, and then those that each estimator adds or changes. If you know a parameter from"
    yield "XGBoost or LightGBM, [look up its name](#names-in-xgboost-and-lightgbm).\n"
    yield "Give a column by its name or its position. Methods are in the [reference](reference.md)."
    yield "`python docs/reference.py` generates this page from the declarations.\n\n## Shared"
    shared = fields(EnsembleParams)
    yield from table(shared)
    for name, kind in {**KINDS, **TABLE_KINDS}.items():
        yield f"\n## {name}"
        declared = fields(params_of(kind()))
        yield from table(field for field in declared if field not in shared)
        taken = {field.name for field in declared}
        kept = [field.name for field in shared if field in declared]
        lacked = [field.name for field in shared if field.name not in taken]
        if not kept:
            continue
        if len(lacked) > len(kept):
            yield f"\nOf the other shared parameters, it takes only {quoted(kept)}."
        elif lacked:
            yield f"\nIt does not take {quoted(lacked)}."
    yield "\n## Names in XGBoost and LightGBM\n"
    yield "If you pass one of these names, the error tells you what to use in its place. Names that"
    yield "are the same in slopewood are not listed.\n"
    yield "| In XGBoost, LightGBM or scikit-learn | In slopewood |\n|---|---|"
    for ours, theirs in (*((f"`{a}`", b) for a, b in RENAMED.items()), *REPLACED.items()):
        yield f"| {quoted(theirs.split())} | {ours} |"


def call(name: str, function: Any) -> str:
    """How it is called, without `self` or types."""
    arguments = inspect.signature(function).parameters.values()
    bare = [arg.replace(annotation=arg.empty) for arg in arguments if arg.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def prose(documented: Any, skipped: Iterable[str] = ()) -> Iterator[str]:
    """A NumPy-style docstring as Markdown, without its examples."""
    summary, *rest = SECTION.split(inspect.cleandoc(documented.__doc__))
    yield f"\n{summary.strip()}"
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title not in ("Examples", *skipped):
            yield ""
            for name, kind, meaning in ENTRY.findall(body):
                lead = f"{title} " if title in ("Returns", "Raises") else ""
                entry = f"- {lead}`{name}`" + (f" ({kind})" if kind else "")
                yield ": ".join(filter(None, [entry, " ".join(meaning.split())]))


def members(kind: type) -> dict[str, Any]:
    """The public methods and properties that slopewood itself gives a class."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("slopewood."):
            for name in vars(base):
                member = getattr(base, name, None)
                is_public = name[0] != "_" and name not in UNDOCUMENTED
                if is_public and (is_our_function(member) or is_property(member)):
                    found[name] = member
    return dict(sorted(found.items()))


def is_our_function(member: Any) -> bool:
    """scikit-learn adds methods for metadata routing to each subclass."""
    return inspect.isfunction(member) and member.__module__.startswith("slopewood.")


def is_property(member: Any) -> bool:
    return isinstance(member, property | cached_property)


def member_lines(owner: str, listed: dict[str, Any]) -> Iterator[str]:
    for name, member in listed.items():
        title = name if is_property(member) else call(name, member)
        yield f"\n**`{owner}.{title}`**"
        yield from prose(member)


def estimator_lines() -> Iterator[str]:
    """What most estimators have alike is described once."""
    by_kind = {name: members(kind) for name, kind in KINDS.items()}
    first, *others = by_kind.values()
    shared = {
        name: member for name, member in first.items() if all(name in rest for rest in others)
    }
    yield "\n## Every estimator\n"
    yield "All estimators have these methods and attributes, as well as scikit-learn's"
    yield "`get_params`, `score` and metadata routing. After `fit`, `evals_result_` holds each"
    yield "validation set's scores by round, and `recipe_` records what the default ensemble chose."
    yield from member_lines("model", shared)
    for name, kind in KINDS.items():
        yield f"\n## {name}"
        yield from prose(kind, ["Parameters"])
        parent = next((base.__name__ for base in kind.__mro__[1:] if base.__name__ in KINDS), None)
        yield f"\nSee its [parameters](parameters.md#{name.lower()})." + (
            f" It has the methods of `{parent}`, and these." if parent else ""
        )
        known = by_kind[parent] if parent else shared
        added = {
            key: member
            for key, member in by_kind[name].items()
            if key not in known or member.__doc__ != known[key].__doc__
        }
        yield from member_lines(name, added)
    for name, kind in TABLE_KINDS.items():
        yield f"\n## {name}"
        yield from prose(kind, ["Parameters"])
        yield f"\nSee its [parameters](parameters.md#{name.lower()}). It has only these methods."
        yield from member_lines(name, members(kind))


def class_lines(kind: type) -> Iterator[str]:
    yield f"\n### {kind.__name__}"
    yield from prose(kind)
    if is_dataclass(kind) and not SECTION.search(inspect.cleandoc(kind.__doc__ or "")):
        yield f"\nFields: {quoted(field.name for field in fields(kind) if field.name[0] != '_')}."
    yield from member_lines(kind.__name__, members(kind))


def reference_lines() -> Iterator[str]:
    public = {name: getattr(sw, name) for name in sw.__all__ if name not in {*KINDS, *TABLE_KINDS}}
    functions = {name: member for name, member in public.items() if inspect.isfunction(member)}
    classes = [member for member in public.values() if inspect.isclass(member)]
    errors = [member for member in classes if issubclass(member, Exception)]
    yield "# Reference\n\nThis page lists every public class, method and function, and"
    yield "[Parameters](parameters.md) lists the hyperparameters. `python docs/reference.py`"
    yield "generates it from the docstrings."
    yield from estimator_lines()
    yield "\n## Functions"
    yield from member_lines("sw", functions)
    yield "\n## Plots"
    yield from prose(sw.plot)
    yield from member_lines("sw.plot", {name: getattr(sw.plot, name) for name in sw.plot.__all__})
    yield "\n## Other classes"
    for kind in classes:
        if kind not in errors:
            yield from class_lines(kind)
    yield "\n## Errors\n\n| Error | Is also | Meaning |\n|---|---|---|"
    for kind in errors:
        standard = ValueError, TypeError, RuntimeError
        bases = quoted(base.__name__ for base in standard if issubclass(kind, base))
        yield f"| `{kind.__name__}` | {bases} | {' '.join(kind.__doc__.split())} |"


def pages() -> dict[str, str]:
    written = {"parameters.md": parameter_lines(), "reference.md": reference_lines()}
    return {name: "\n".join(lines) + "\n" for name, lines in written.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
