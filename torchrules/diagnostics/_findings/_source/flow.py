"""Follows a value through Python and NumPy, where no op is seen, by reading the user's source.

Tagging the numbers themselves would change how they promote and print. This is by name and ignores
order, so it errs towards a link: it serves to choose the cause of a symptom that was observed.
"""

import ast
import functools
import itertools
import re
from collections.abc import Iterable

from torchrules.diagnostics._findings._source.syntax import (
    Function,
    ancestors,
    expression_at,
    function_around,
    last_name,
    locate_node,
    parameters_of,
    parent_of,
    tree_of,
)
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Site

_STORING_METHODS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "put", "update", "setdefault"}
)
_CONVERSIONS = re.compile(r"from_numpy|from_dlpack|\w*Tensor")
_SHAPE_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device"})


class Flow:
    """Everything in some files that may hold a value."""

    def __init__(
        self, expressions: Iterable[ast.AST | None], sites: list[Site], files: Iterable[str]
    ) -> None:
        """`sites` is where the first expression ran, then the calls that it ran inside."""
        #: Expressions, and variables as (scope, name), ("attribute", name) or ("result", function name).
        self._holders: set[object] = set(expressions)
        self._callers = {
            inner.code.co_name: expression_at(outer) for inner, outer in itertools.pairwise(sites)
        }
        self._files = {tree: file for file in files if (tree := tree_of(file))}
        nodes = [node for tree in self._files for node in ast.walk(tree)]
        self._functions: dict[str, list[Function]] = {}
        for node in nodes:
            if isinstance(node, Function):
                self._functions.setdefault(node.name, []).append(node)
        size = 0  # Each round may find holders that an earlier statement uses.
        while size != len(self._holders):
            size = len(self._holders)
            for node in nodes:
                self._spread(node)

    @functools.cached_property
    def conversion(self) -> Location | None:
        """The call that makes a tensor of the value, if there is just one."""
        calls = [
            locate_node(file, node)
            for tree, file in self._files.items()
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
            and _CONVERSIONS.fullmatch(last_name(node.func))
            and any(map(self._holds, node.args))
        ]
        return calls[0] if len(calls) == 1 else None

    def reaches(self, site: Site) -> bool:
        node = expression_at(site)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            node = parent_of(node)  # What is stored is on the other side of the assignment.
        return node is not None and self._holds(node)

    def _holds(self, expression: ast.AST) -> bool:
        nodes = [expression]
        for node in nodes:
            if (
                isinstance(node, ast.Attribute)
                and node.attr in _SHAPE_ATTRIBUTES
                and node not in self._holders
            ):
                continue
            if node in self._holders or _holder_named_by(node) in self._holders:
                return True
            nodes += ast.iter_child_nodes(node)
        return False

    def _spread(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            self._assign(node.target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.Return | ast.Yield) and node.value and self._holds(node.value):
            function = function_around(node)
            if function is not None:
                self._holders |= {("result", function.name), self._callers.get(function.name)}
        elif isinstance(node, ast.Call):
            self._call(node)

    def _assign(self, target: ast.AST, value: ast.AST) -> None:
        targets, values = _elements(target), _elements(value)
        if targets and len(targets) == len(values):
            for each_target, each_value in zip(targets, values):
                self._assign(each_target, each_value)
        elif self._holds(value):
            self._store(target)

    def _store(self, target: ast.AST) -> None:
        if isinstance(target, ast.Name):
            self._holders.add(_variable(target, target.id))
        elif isinstance(target, ast.Attribute):
            self._holders.add(("attribute", target.attr))
        elif isinstance(target, ast.Subscript | ast.Starred):
            self._store(target.value)
        elif isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
            self._store(target.func.value)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._store(element)

    def _call(self, call: ast.Call) -> None:
        positions = [position for position, argument in enumerate(call.args) if self._holds(argument)]
        keywords = [keyword.arg for keyword in call.keywords if self._holds(keyword.value)]
        if positions and isinstance(call.func, ast.Attribute) and call.func.attr in _STORING_METHODS:
            self._store(call.func.value)
        for keyword in call.keywords:
            if positions and keyword.arg == "out":
                self._store(keyword.value)
        for function in self._functions.get(last_name(call.func), ()):
            names = [name for name in parameters_of(function) if name not in ("self", "cls")]
            given = [*(names[position] for position in positions if position < len(names)), *keywords]
            self._holders.update((function, name) for name in given)


def _holder_named_by(node: ast.AST) -> object:
    if isinstance(node, ast.Name):
        return _variable(node, node.id)
    if isinstance(node, ast.Attribute):
        return "attribute", node.attr
    return ("result", last_name(node.func)) if isinstance(node, ast.Call) else node


def _elements(node: ast.AST) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else []


def _variable(node: ast.AST, name: str) -> tuple[ast.AST | None, str]:
    """The function whose local it is, or `None` for a global, with its name."""
    scopes = (each for each in ancestors(node) if isinstance(each, Function))
    return next((scope for scope in scopes if name in _bound_in(scope)), None), name


@functools.lru_cache(maxsize=4096)
def _bound_in(function: Function) -> frozenset[str]:
    bound, outer = set(), set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer.update(node.names)
    return frozenset(bound - outer)
