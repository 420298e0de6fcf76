"""The lesson's functions as text, to show on the page and to copy as a script."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Function = Callable[..., Any]

IMPORTS = "import numpy as np\n\nimport slopewood as sw"
COLUMN_WIDTH = 68
TYPED_SIGNATURE = re.compile(r"def \w+\([^()]*\) -> .*:$", re.MULTILINE)


def source_of(function: Function) -> str:
    """A function's code for a student to read: no decorator, and no types on its parameters."""
    source = inspect.getsource(function).rstrip()
    source = source[source.index("def ") :]
    definition = ast.parse(source).body[0]
    signature = TYPED_SIGNATURE.match(source)
    if not (signature and isinstance(definition, ast.FunctionDef)):
        return source
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    opening = f"def {definition.name}("
    header = f"{opening}{ast.unparse(definition.args)}):"
    wrapped = textwrap.fill(header, COLUMN_WIDTH, subsequent_indent=" " * len(opening))
    return wrapped + source[signature.end() :]


def call_text(name: str, positional: str, keywords: Mapping[str, Any]) -> str:
    """A call with one keyword to a line. `repr` keeps every value a literal."""
    lines = [positional, *(f"{key}={value!r}" for key, value in keywords.items())]
    return f"{name}(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def script(functions: list[Function], body: list[str]) -> str:
    """A program that stands alone: imports, `functions` and the helpers they call, then `body`."""
    sources: dict[str, str] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop(0)
        if function.__name__ not in sources:
            sources[function.__name__] = source_of(function)
            waiting += _helpers(function, sources[function.__name__])
    return "\n\n\n".join([IMPORTS, *sources.values(), "\n".join(body)]) + "\n"


def _helpers(function: Function, source: str) -> Iterator[Function]:
    """Functions of the same notebook that `function` names, a student's own among them."""
    for node in ast.walk(ast.parse(source)):
        found = function.__globals__.get(node.id) if isinstance(node, ast.Name) else None
        if inspect.isfunction(found) and found.__globals__ is function.__globals__:
            yield found
