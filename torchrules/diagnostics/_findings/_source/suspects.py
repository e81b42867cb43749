"""Guesses from the source alone where a graph was cut, for code that was not traced."""

import ast
import re
from collections.abc import Collection
from typing import TypeGuard

from torchrules.diagnostics._findings._source.attributes import methods_of
from torchrules.diagnostics._findings._source.flow import Flow
from torchrules.diagnostics._findings._source.locations import locate_node
from torchrules.diagnostics._findings._source.syntax import (
    Function,
    attributes_in,
    nodes_in,
    tree_of,
    variables_in,
)
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Site

_CUTTING = frozenset(
    {"detach", "data", "item", "tolist", "numpy", "argmax", "argmin", "long", "int", "tensor"}
)
_NOTE = "the graph is probably cut here"


def cut_after(cls: type, attribute: str) -> Location | None:
    """The first statement that seems to cut what came from `self.attribute`."""
    for code, function in methods_of(cls):
        if function.name != "__init__" and (node := _cut_in(function, attribute)):
            return locate_node(code.co_filename, node, _NOTE)
    return None


def _cut_in(function: Function, attribute: str) -> ast.AST | None:
    """Looks only at the statements that always run."""
    carriers: set[str] = set()

    def carries(node: ast.AST) -> bool:
        return bool(carriers & variables_in(node) or attributes_in(node, attribute))

    for statement in function.body:
        if isinstance(statement, ast.With):
            switch = statement.items[0].context_expr
            if re.search("no_grad|inference_mode", ast.dump(switch)) and carriers & variables_in(statement):
                return switch
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) and carries(statement):
            for node in ast.walk(statement):
                if _looks_like_a_cut(node) and carries(node.value):
                    return node
            carriers |= variables_in(statement, ast.Store)
    return None


def cut_before(
    target: Site, files: Collection[str], innocent: Collection[tuple[str, int]]
) -> Location | None:
    """An expression that would cut a graph, and whose value flows to `target`, outside the innocent lines."""
    for file in sorted(files):
        for node in filter(_looks_like_a_cut, nodes_in(tree_of(file))):
            if (file, node.lineno) not in innocent and Flow([node], [], files).reaches(target):
                return locate_node(file, node, _NOTE)
    return None


def _looks_like_a_cut(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and (node.attr in _CUTTING or isinstance(node.value, ast.Compare))
