"""The lesson's functions as text, to show on the page and to copy as a script."""

import ast
import dis
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from graphlib import TopologicalSorter
from types import CodeType
from typing import Any, NamedTuple

import marimo as mo

Function = Callable[..., Any]

_USUAL_IMPORTS = "import numpy as np\nimport slopewood as sw"
_COLUMN_WIDTH = 68
_TYPED_SIGNATURE = re.compile(r"def \w+\([^()]*\) -> .*:$", re.MULTILINE)
_MARIMO_DECORATOR = re.compile(r"^@app\..*\n", re.MULTILINE)


class _Statement(NamedTuple):
    """A top-level statement, with the global names that it sets or changes, and those it reads."""

    text: str
    sets: set[str]
    reads: set[str]


def source_of(function: Function) -> str:
    """A function's code for a student to read."""
    return _simplified(inspect.getsource(function).rstrip())


def call_text(name: str, positional: str, keywords: Mapping[str, Any]) -> str:
    """A call with one keyword to a line. `repr` keeps every value a literal."""
    lines = [positional, *(f"{key}={value!r}" for key, value in keywords.items())]
    return f"{name}(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def script(functions: list[Function], body: list[str]) -> str:
    """A stand-alone program: `functions`, all that they need from the notebook, and `body`."""
    cells = [_USUAL_IMPORTS, *_notebook_cells(functions[0])]
    statements = [statement for cell in cells for statement in _statements(cell)]
    needed = {"np", *(function.__name__ for function in functions)}
    while True:
        kept = [statement for statement in statements if statement.sets & needed]
        unmet = {name for statement in kept for name in statement.reads} - needed
        if not unmet:
            break
        needed |= unmet
    texts = [statement.text for statement in kept]
    imports = [text for text in texts if text.startswith(("import ", "from "))]
    others = [text for text in texts if text not in imports]
    return "\n\n\n".join(["\n".join(dict.fromkeys(imports)), *others, "\n".join(body)]) + "\n"


def _notebook_cells(function: Function) -> list[str]:
    """The code that defines a function and its globals, in an order in which it can run."""
    if not mo.running_in_notebook():
        return ["".join(inspect.findsource(function)[0])]
    # The saved file can differ from the cells that last ran, and no public API gives their code.
    from marimo._runtime.context import get_context

    graph = get_context().graph
    return [graph.cells[cell].code for cell in TopologicalSorter(graph.parents).static_order()]


@lru_cache(maxsize=256)
def _statements(cell: str) -> list[_Statement]:
    statements = []
    lines = cell.splitlines()
    for node in _top_level(ast.parse(cell)):
        if decorators := getattr(node, "decorator_list", None):
            text = "\n".join(lines[decorators[0].lineno - 1 : node.end_lineno])
        else:
            text = ast.get_source_segment(cell, node) or ""
        text = ast.unparse(node) if node.col_offset else _simplified(text)
        code = compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        sets = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_NAME"}
        statements.append(_Statement(text, sets | {*_changed_names(node)}, {*_read_names(code)}))
    return statements


def _top_level(module: ast.Module) -> Iterator[ast.stmt]:
    """A module's statements, with those of a saved notebook's setup cell among them."""
    for node in module.body:
        if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "app.setup":
            yield from node.body
        else:
            yield node


def _read_names(code: CodeType) -> Iterator[str]:
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            yield op.argval
        elif isinstance(op.argval, CodeType):
            yield from _read_names(op.argval)


def _changed_names(statement: ast.stmt) -> Iterator[str]:
    """The objects that a statement may change in place, as `a[0] = 1` and `a.append(1)` do."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return
    for node in ast.walk(statement):
        match node:
            case (
                ast.Subscript(value=target, ctx=ast.Store())
                | ast.Attribute(value=target, ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)))
            ):
                yield re.split(r"\W", ast.unparse(target))[0]


def _simplified(source: str) -> str:
    """Code without marimo's decorators and, if it is a function, without the types."""
    source = _MARIMO_DECORATOR.sub("", source)
    definition = ast.parse(source).body[0]
    signature = _TYPED_SIGNATURE.match(source)
    if not (signature and isinstance(definition, ast.FunctionDef)):
        return source
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    opening = f"def {definition.name}("
    header = f"{opening}{ast.unparse(definition.args)}):"
    wrapped = textwrap.fill(header, _COLUMN_WIDTH, subsequent_indent=" " * len(opening))
    return wrapped + source[signature.end() :]
