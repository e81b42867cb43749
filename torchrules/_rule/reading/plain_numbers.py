"""Have a dynamic size or number act in a traced method as the plain one does in an eager call."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchrules._rule.reading.packages import is_library, package_of
from torchrules._rule.reading.slots import SYMBOLS
from torchrules._rule.reading.symbols import PLAIN_TYPES, specialised
from torchrules._torch import compiler

_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_isinstance = isinstance


@contextlib.contextmanager
def passing_for_numbers(
    asks_types: bool, tests_flags: bool, is_pure: bool, on_text: Callable[[], None]
) -> Iterator[None]:
    """Have the user's code take a symbolic number for a plain one: in a comparison, to `isinstance`, and as a key.

    Only pure code gets the last, since other code may keep the key. Text is only reported: it is mostly a message,
    which must not tie the graph to one size.
    """
    patches: list[tuple[Any, str, Any]] = [(builtins, "isinstance", isinstance_of_number)] * asks_types
    for cls in PLAIN_TYPES:
        changes: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("__repr__", "__format__"), functools.partial(_reporting, on_text)),
            **({"__hash__": functools.partial(_by_value, "__hash__")} if is_pure else {}),
            **dict.fromkeys(_COMPARISONS, functools.partial(_comparing, tests_flags)),
        }
        if cls is torch.SymBool:  # Torch cannot compare one with `True`.
            changes.update({name: functools.partial(_by_value, name) for name in _COMPARISONS})
        patches += [(cls, name, change(getattr(cls, name))) for name, change in changes.items()]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def isinstance_of_number(value: Any, classes: Any, /) -> bool:
    if _isinstance(value, classes):
        return True
    return (
        type(value) in PLAIN_TYPES
        and _is_called_by_user()
        and _isinstance(PLAIN_TYPES[type(value)](), classes)
    )


def _comparing(gives_bool: bool, compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compared(symbol: Any, other: Any) -> Any:
        if not _is_called_by_user():
            return compare(symbol, other)
        # Torch takes a subclass, such as an `IntEnum`, for no number at all.
        result = compare(symbol, +other if _isinstance(other, (int, float)) else other)
        return specialised(result) if gives_bool and not compiler.unknowns_in([result], SYMBOLS) else result

    return compared


def _by_value(name: str, own: Any) -> Callable[..., Any]:
    def of_value(symbol: Any, *others: Any) -> Any:
        if _is_called_by_user() and not compiler.unknowns_in([symbol, *others], SYMBOLS):
            return getattr(specialised(symbol), name)(*map(specialised, others))
        return own(symbol, *others)

    return of_value


def _reporting(report: Callable[[], None], own: Any) -> Callable[..., Any]:
    def text(symbol: Any, *spec: str) -> Any:
        if not _is_called_by_user():
            return own(symbol, *spec)
        report()
        return repr(symbol)

    return text


def _is_called_by_user() -> bool:
    home = sys._getframe(2).f_globals.get("__name__")
    return not is_library(home) and package_of(home) != "sympy"
