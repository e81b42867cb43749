"""From running code to its syntax tree."""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import executing

from torchrules.diagnostics._record.facts import Site
from torchrules.diagnostics._sources import lines_of

Function = ast.FunctionDef | ast.AsyncFunctionDef


#: Python compiles expressions that nest deeper than its usual recursion limit lets a visitor go.
_DEEPEST_SYNTAX = 10_000


class _Source(executing.Source):
    """A file as it was when its code was loaded."""

    @classmethod
    def for_filename(cls, filename: Any, module_globals: Any = None, use_cache: bool = True) -> "_Source":
        return _parsed(str(filename), tuple(lines_of(str(filename))))


@functools.lru_cache(maxsize=512)
def _parsed(file: str, lines: tuple[str, ...]) -> _Source:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEEPEST_SYNTAX))
    try:
        return _Source(file, lines)
    finally:
        sys.setrecursionlimit(limit)


def tree_of(file: str) -> ast.AST | None:
    """The parsed file. Each of its nodes has a `parent`."""
    tree: ast.AST | None = _Source.for_filename(file).tree
    return tree


def expression_at(site: Site) -> ast.AST | None:
    """The expression that was running, or failing that its statement."""
    source = _Source.for_filename(site.code.co_filename)
    if source.tree is None:
        return None
    node: ast.AST | None = None
    if site.offset >= 0:
        frame: Any = SimpleNamespace(f_code=site.code, f_lasti=site.offset, f_lineno=site.line, f_globals={})
        node = _Source.executing(frame).node
    return node or next(iter(source.statements_at_line(site.line)), None)


def definition_of(code: CodeType) -> Function | None:
    for node in nodes_in(tree_of(code.co_filename)):
        if isinstance(node, Function) and _first_line(node) == code.co_firstlineno:
            return node
    return None


def _first_line(function: Function) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def nodes_in(node: ast.AST | None) -> Iterable[ast.AST]:
    """The node and all beneath it; nothing where the source could not be read."""
    return ast.walk(node) if node else ()


def attributes_in(node: ast.AST | None, name: str) -> list[ast.Attribute]:
    """Each `something.name`."""
    return [each for each in nodes_in(node) if isinstance(each, ast.Attribute) and each.attr == name]


def variables_in(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> set[str]:
    """With `ast.Load`, only those that are read; with `ast.Store`, those that are assigned."""
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }


def returns_in(function: Function | None) -> list[ast.Return]:
    return [node for node in nodes_in(function) if isinstance(node, ast.Return)]


def parameters_of(function: Function) -> list[str]:
    return [each.arg for each in function.args.args]


def last_name(node: ast.AST) -> str:
    """`b` for both `b` and `a.b`, and empty for any other expression."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def parent_of(node: ast.AST | None) -> ast.AST | None:
    return getattr(node, "parent", None)


def ancestors(node: ast.AST | None) -> Iterator[ast.AST]:
    while (node := parent_of(node)) is not None:
        yield node


def function_around(node: ast.AST) -> Function | None:
    return next((each for each in ancestors(node) if isinstance(each, Function)), None)
