"""Counting runs in compiled code too, where Python runs only once, to be traced.

A `Rule` does that by itself. A plain `Function` is given counting methods while compiled code is called.
"""

import inspect
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch

from torchrules import _events
from torchrules._events import Mode
from torchrules._torch.compiled_backward import runs_compiled_graph
from torchrules._torch.effects import is_allowed_in_graph
from torchrules.diagnostics._model import RuleCounts
from torchrules.diagnostics._record import listener
from torchrules.diagnostics._record.counting import RunCounter
from torchrules.diagnostics._record.function_taps import is_torchs_own, is_written
from torchrules.diagnostics._record.listener import Ending, TracedStack
from torchrules.testing._counting_methods import CountingMethods


def is_rule(value: object) -> TypeGuard[type]:
    return isinstance(value, type) and (
        value in _events.defined or issubclass(value, torch.autograd.Function)
    )


def known_rules() -> list[type]:
    """Every `Rule` and plain `Function` that someone has defined with a derivative, apart from torch's.

    A `Function` is left out if a subclass inherits its derivative, since that makes it a base.
    """

    def derivatives(function: type) -> list[object]:
        return [inspect.getattr_static(function, name) for name in ("backward", "vjp", "jvp")]

    def is_final(function: type) -> bool:
        others = (torch.autograd.Function, *_plain_functions(function))
        return derivatives(function) not in map(derivatives, others)

    return [*_events.defined, *filter(is_final, _plain_functions())]


class ExactCounter(RunCounter):
    """Counts everything in eager code and, in compiled code, `Rule`s and the `Function`s of interest."""

    def __init__(self, of_interest: Sequence[type] | None = None) -> None:
        super().__init__(counts_compiled=True)
        self._of_interest = of_interest
        self._called_compiled = False
        #: A backward graph ran that was made before counting began, so it has no counting op.
        self.missed_compiled_backward = False

    def totals_by_origin(self) -> dict[tuple[str, str], RuleCounts]:
        """By module and qualified name."""
        return dict(self._by_name)

    def ran(self, rule: type, mode: Mode) -> None:
        super().ran(_as_written(rule), mode)

    def count(self, rule: type, mode: Mode) -> int | None:
        return super().count(_as_written(rule), mode)

    def derivative(self, function: type, mode: Mode, node: Any, given: tuple[Any, ...]) -> None:
        if runs_compiled_graph(function) and not self._called_compiled:
            self.missed_compiled_backward = True
        super().derivative(function, mode, node, given)

    def wants(self, function: type) -> bool:
        return self._of_interest is None or function in map(_as_written, self._of_interest)

    def compiled(self) -> Ending:
        self._called_compiled = True
        functions = list(filter(self.wants, _plain_functions()))
        for function in filter(is_allowed_in_graph, functions):
            self._lose_count(function)  # Dynamo neither traces nor guards its methods.
        with _lock:
            wrapped = list(map(_methods_of, functions))
            for methods in wrapped:
                methods.hold()

        def finish(*_: object) -> None:
            with _lock:
                for methods in wrapped:
                    methods.release()

        return finish

    def function_traced(self, function: type, stack: TracedStack) -> Any:
        methods = _methods.get(function)
        if methods is None or not methods.in_place or not self.wants(function):
            return super().function_traced(function, stack)
        methods.applying += 1
        return lambda *_: setattr(methods, "applying", methods.applying - 1)


_lock = threading.RLock()
_methods: weakref.WeakKeyDictionary[type, CountingMethods] = weakref.WeakKeyDictionary()


def _methods_of(function: type) -> CountingMethods:
    return _methods.get(function) or _methods.setdefault(function, CountingMethods(function, _ran_compiled))


def _ran_compiled(function: type, mode: Mode) -> None:
    for counter in listener.listeners:
        if isinstance(counter, ExactCounter) and counter.wants(function):
            counter.ran(function, mode)


def _as_written(rule: type) -> type:
    """A `Function` and the rule that `from_function` made of it are one rule to their author."""
    original = vars(rule).get("original")
    return original if isinstance(original, type) and issubclass(original, torch.autograd.Function) else rule


def _plain_functions(base: type = torch.autograd.Function) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for function in subclasses:
        if is_written(function) and not is_torchs_own(function):
            yield function
        yield from _plain_functions(function)
