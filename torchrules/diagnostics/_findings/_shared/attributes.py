"""Where a class sets an attribute, and whether it ever reads it."""

import ast
import functools
from types import CodeType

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


def attribute_uses(cls: type, name: str) -> tuple[Location | None, bool]:
    """The line that sets `self.name`, and whether code outside the constructor could use it."""
    made, used = None, False
    for code, function in _methods(cls):
        is_setup = "init" in function.name or "reset" in function.name
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute) and node.attr == name:
                if isinstance(node.ctx, ast.Store):
                    made = made or locate_node(
                        code.co_filename, next(ancestors(node)), "it is made here and never used"
                    )
                else:
                    used = used or not is_setup
            elif isinstance(node, ast.Name) and node.id == "getattr":
                used = True
    return made, used
