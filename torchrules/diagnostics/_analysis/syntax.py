"""Finds the syntax tree of running code, and answers simple questions about it."""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import executing

from torchrules.diagnostics._record.stacks import Site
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
    """The expression that was running at the site, or failing that its statement."""
    source = _Source.for_filename(site.code.co_filename)
    if source.tree is None:
        return None
    node: ast.AST | None = None
    if site.offset >= 0:
        frame: Any = SimpleNamespace(f_code=site.code, f_lasti=site.offset, f_lineno=site.line, f_globals={})
        node = _Source.executing(frame).node
    return node or _statement_at(site, source.statements_at_line(site.line))


def _statement_at(site: Site, statements: Iterable[Any]) -> ast.AST | None:
    """Of the statements on the site's line, the one that holds its column; or the first, if that is unknown."""
    ordered = sorted(statements, key=lambda each: (each.lineno, each.col_offset))
    if sys.version_info >= (3, 11) and site.offset >= 0:
        column = list(site.code.co_positions())[site.offset // 2][2] or 0
        started = [each for each in ordered if (each.lineno, each.col_offset) <= (site.line, column)]
        ordered = started[-1:] or ordered
    return next(iter(ordered), None)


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
    """Each `something.name` under the node."""
    return [each for each in nodes_in(node) if isinstance(each, ast.Attribute) and each.attr == name]


def stores_to(node: ast.AST | None, name: str) -> list[ast.Attribute]:
    """Each `something.name` under the node that is assigned to."""
    return [each for each in attributes_in(node, name) if isinstance(each.ctx, ast.Store)]


def variables_in(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> set[str]:
    """The variables under the node: all, those read (`ast.Load`) or those assigned (`ast.Store`)."""
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }


def returns_in(function: Function | None) -> list[ast.Return]:
    return [node for node in nodes_in(function) if isinstance(node, ast.Return)]


def parameters_of(function: Function) -> list[str]:
    return [each.arg for each in function.args.args]


def last_name(node: ast.AST) -> str:
    """The last name in an expression: `b` for both `b` and `a.b`, and empty for any other kind."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def parent_of(node: ast.AST | None) -> ast.AST | None:
    return getattr(node, "parent", None)


def ancestors(node: ast.AST | None) -> Iterator[ast.AST]:
    while (node := parent_of(node)) is not None:
        yield node


def function_around(node: ast.AST) -> Function | None:
    return next((each for each in ancestors(node) if isinstance(each, Function)), None)


@functools.lru_cache(maxsize=256)
def methods_of(cls: type) -> list[tuple[CodeType, Function]]:
    """The methods and properties of a class whose source can be read, apart from torch's own."""
    found = []
    for base in cls.__mro__:
        if base.__module__.startswith("torch."):
            continue
        for member in vars(base).values():
            method = getattr(member, "fget", member)
            code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
            if isinstance(code, CodeType) and (function := definition_of(code)):
                found.append((code, function))
    return found


def is_a_statement(site: Site | None) -> bool:
    """Whether the expression stands alone on its line, so that its value goes nowhere."""
    return site is not None and isinstance(parent_of(expression_at(site)), ast.Expr)


def is_never_loaded(site: Site | None) -> bool:
    """Whether the expression's value goes nowhere, or into a variable that is overwritten or never read."""
    node = expression_at(site) if site else None
    statement = node if isinstance(node, ast.AugAssign) else parent_of(node)
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            block = getattr(parent_of(statement), "body", [])
        case _:
            return isinstance(statement, ast.Expr)
    later = block[block.index(statement) + 1 :] if statement in block else []
    following = next((each for each in later if name in variables_in(each)), None)
    if isinstance(following, ast.Assign) and name not in variables_in(following, ast.Load):
        return True
    scope = function_around(statement) or list(ancestors(statement))[-1]
    own = set(ast.walk(statement))
    return not any(
        isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Load) and each not in own
        for each in ast.walk(scope)
    )
