"""Counting runs in compiled code too, where Python runs only once, to be traced.

A `Rule` does that by itself. A plain `Function` is given counting methods while compiled code is called.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from torchrules._events import Mode
from torchrules._interop.from_function import as_written
from torchrules._torch.autograd_graph import runs_compiled_graph
from torchrules._torch.effects import is_allowed_in_graph
from torchrules.diagnostics._record.patches import listener
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.patches.listener import Ending, TracedStack
from torchrules.testing._counting_methods import CountingMethods
from torchrules.testing._defined import plain_functions


class ExactCounter(RunCounter):
    """Counts everything in eager code and, in compiled code, `Rule`s and the `Function`s of interest."""

    def __init__(self, of_interest: Sequence[type] | None = None) -> None:
        super().__init__(counts_compiled=True)
        self._of_interest = of_interest
        self._called_compiled = False
        #: A backward graph ran that was made before counting began, so it has no counting op.
        self.missed_compiled_backward = False

    def ran(self, rule: type, mode: Mode) -> None:
        super().ran(as_written(rule), mode)

    def count(self, rule: type, mode: Mode) -> int | None:
        return super().count(as_written(rule), mode)

    def derivative(self, function: type, mode: Mode, node: Any, given: tuple[Any, ...]) -> None:
        if runs_compiled_graph(function) and not self._called_compiled:
            self.missed_compiled_backward = True
        super().derivative(function, mode, node, given)

    def counters_for(self, function: type) -> None:
        return None

    def wants(self, function: type) -> bool:
        return self._of_interest is None or function in map(as_written, self._of_interest)

    def compiled(self) -> Ending:
        self._called_compiled = True
        functions = list(filter(self.wants, plain_functions()))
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
