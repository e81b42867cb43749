"""Where a class sets an attribute, and whether it ever reads it."""

import ast
import functools
import re
from types import CodeType
from typing import TypeGuard

from torchrules.diagnostics._findings._shared.source import Function, ancestors, definition_of, locate_node
from torchrules.diagnostics._model import Location


@functools.lru_cache(maxsize=256)
def _methods(cls: type) -> list[tuple[CodeType, Function]]:
    members = (
        getattr(member, "fget", member)
        for base in cls.__mro__
        if not base.__module__.startswith("torch.")
        for member in vars(base).values()
    )
    codes = (getattr(getattr(member, "__wrapped__", member), "__code__", None) for member in members)
    return [
        (code, function) for code in codes if isinstance(code, CodeType) and (function := definition_of(code))
    ]


def looks_like_a_cut(node: ast.AST) -> TypeGuard[ast.Attribute]:
    cutting = ("detach", "data", "item", "tolist", "numpy", "argmax", "argmin", "long", "int", "tensor")
    return isinstance(node, ast.Attribute) and (node.attr in cutting or isinstance(node.value, ast.Compare))


def cut_after(cls: type, name: str) -> Location | None:
    """The first statement that seems to cut what came from `self.name`, among those that a method always runs."""
    note = "the graph is probably cut here"
    for code, function in _methods(cls):
        carriers: set[str] = set()

        def carries(node: ast.AST, carriers: set[str] = carriers) -> bool:
            return any(
                getattr(each, "id", None) in carriers or getattr(each, "attr", None) == name
                for each in ast.walk(node)
            )

        for statement in () if _is_setup(function) else function.body:
            if isinstance(statement, ast.With):
                switch = statement.items[0].context_expr
                names = {each.id for each in ast.walk(statement) if isinstance(each, ast.Name)}
                if re.search("no_grad|inference_mode", ast.dump(switch)) and names & carriers:
                    return locate_node(code.co_filename, switch, note)
            elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) and carries(statement):
                for node in ast.walk(statement):
                    if looks_like_a_cut(node) and carries(node.value):
                        return locate_node(code.co_filename, node, note)
                carriers.update(
                    each.id
                    for each in ast.walk(statement)
                    if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
                )
    return None


def _is_setup(function: Function) -> bool:
    return "init" in function.name or "reset" in function.name


def attribute_uses(cls: type, name: str) -> tuple[Location | None, bool]:
    """The line that sets `self.name`, and whether code outside the constructor could use it."""
    made, used = None, False
    for code, function in _methods(cls):
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute) and node.attr == name:
                if isinstance(node.ctx, ast.Store):
                    made = made or locate_node(
                        code.co_filename, next(ancestors(node)), "it is made here and never used"
                    )
                else:
                    used = used or not _is_setup(function)
            elif isinstance(node, ast.Name) and node.id == "getattr":
                used = True
    return made, used
