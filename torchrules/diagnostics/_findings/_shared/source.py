"""From a site to its syntax, and to a place in a report."""

import ast
import linecache
import os
from collections.abc import Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import executing

from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Site

Function = ast.FunctionDef | ast.AsyncFunctionDef


def tree_of(file: str) -> ast.AST | None:
    """The parsed file. Each of its nodes has a `parent`."""
    tree: ast.AST | None = executing.Source.for_filename(file).tree
    return tree


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    while (parent := getattr(node, "parent", None)) is not None:
        yield parent
        node = parent


def expression_at(site: Site) -> ast.AST | None:
    """The expression that was running, or failing that its statement."""
    source = executing.Source.for_filename(site.code.co_filename)
    if source.tree is None:
        return None
    node: ast.AST | None = None
    if site.offset >= 0:
        frame: Any = SimpleNamespace(f_code=site.code, f_lasti=site.offset, f_lineno=site.line, f_globals={})
        node = executing.Source.executing(frame).node
    return node or next(iter(source.statements_at_line(site.line)), None)


def definition_of(code: CodeType) -> Function | None:
    tree = tree_of(code.co_filename)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, Function) and _first_line(node) == code.co_firstlineno:
            return node
    return None


def _first_line(function: Function) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def class_around(code: CodeType) -> ast.ClassDef | None:
    function = definition_of(code)
    return (
        next((node for node in ancestors(function) if isinstance(node, ast.ClassDef)), None)
        if function
        else None
    )


def locate(site: Site | None, note: str = "") -> Location | None:
    if site is None:
        return None
    node = expression_at(site)
    if isinstance(node, ast.With):
        node = node.items[0].context_expr
    return locate_node(site.code.co_filename, node, note, site.line)


def locate_node(file: str, node: Any, note: str = "", line: int | None = None) -> Location:
    """Underlines the part of the node that is on one line: its first, unless another is given."""
    line = line or node.lineno
    text = linecache.getline(file, line).rstrip("\r\n")
    location = Location(
        file if file.startswith("<") else os.path.abspath(file), line, note, source=text or None
    )
    if node is not None and text and node.lineno <= line <= node.end_lineno:
        encoded = text.encode()
        start = node.col_offset if node.lineno == line else len(encoded) - len(encoded.lstrip())
        end = node.end_col_offset if node.end_lineno == line else len(encoded.rstrip())
        location.column, location.end_column = (
            len(encoded[:at].decode(errors="ignore")) + 1 for at in (start, end)
        )
        location.end_line = line
    return location


def locate_definition(code: CodeType, note: str = "") -> Location:
    function = definition_of(code)
    return locate_node(code.co_filename, function, note, None if function else code.co_firstlineno)


def locate_class(code: CodeType, note: str = "") -> Location:
    """The `class` line above this method."""
    owner = class_around(code)
    return locate_node(code.co_filename, owner, note) if owner else locate_definition(code, note)


def locate_return(code: CodeType, note: str = "") -> Location:
    function = definition_of(code)
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)] if function else []
    if not returns:
        return locate_definition(code, note)
    return locate_node(code.co_filename, max(returns, key=lambda node: node.lineno), note)
