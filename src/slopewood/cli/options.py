"""Groups of flags, declared once as dataclasses and shared by commands."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from slopewood.tables.options import flag_of

Command = Callable[..., int | None]


def parameter(name: str, kind: Any, default: Any, *flags: str, **details: Any) -> inspect.Parameter:
    """A flag as Typer reads it from a signature."""
    annotation = Annotated[kind, typer.Option(*flags, **details)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


@dataclass(frozen=True)
class Group:
    """Flags, and the function that gathers the ones that were given into one argument."""

    parameters: Sequence[inspect.Parameter]
    gather: Callable[..., Any]

    @classmethod
    def of(cls, kind: Any, section: str) -> "Group":
        """The flags of a dataclass's fields."""
        flags = [_from_field(declared, section) for declared in fields(kind) if declared.metadata]
        return cls(flags, kind)


def _from_field(declared: Field[Any], section: str) -> inspect.Parameter:
    kind: Any = declared.type
    default = declared.default
    meaning = declared.metadata["meaning"]
    if default == ():
        kind = list[kind.__args__[0]] | None
        default = None
        meaning += " Repeatable."
    details = {"help": meaning, "metavar": declared.metadata["metavar"], "rich_help_panel": section}
    return parameter(declared.name, kind, default, flag_of(declared.name), **details)


def with_groups(command: Command, groups: dict[str, Group]) -> Command:
    """A command in which each argument that is named after a group is replaced by its flags."""
    declared = inspect.signature(command).parameters
    own = {name: groups[name] for name in declared if name in groups}

    @functools.wraps(command)
    def expanded(**values: Any) -> int | None:
        for name, group in own.items():
            given = {flag.name: values.pop(flag.name) for flag in group.parameters}
            values[name] = group.gather(**{k: v for k, v in given.items() if v is not None})
        return command(**values)

    flags = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in declared
        for flag in (own[name].parameters if name in own else [declared[name]])
    ]
    expanded.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    expanded.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return expanded


class Sectioned(TyperCommand):
    """Plain help in sections. Rich's panels would make the help half as slow again."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for own in self.get_params(ctx):
            title = getattr(own, "rich_help_panel", None) or f"{own.param_type_name.title()}s"
            if record := own.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=28)
