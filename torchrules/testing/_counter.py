"""Finds the rules that are defined, and counts their runs even in compiled code, where their Python does not run.

A `Rule` counts its compiled runs by itself. A plain `Function` is given counting methods while compiled code is called.
"""

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchrules import _events
from torchrules._events import Mode
from torchrules._interop.from_function import as_written
from torchrules._torch.autograd_graph import runs_compiled_graph
from torchrules._torch.effects import define_effect, define_factor
from torchrules._torch.probes import active_transforms
from torchrules._torch.whole_functions import is_allowed_in_graph
from torchrules.diagnostics._record.inventory.rule_book import subclasses_of
from torchrules.diagnostics._record.patches import listener
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.patches.functions import is_torchs_own, is_written
from torchrules.diagnostics._record.patches.listener import Ending, TracedStack

_Callable = Callable[..., Any]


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


def _plain_functions(base: type = torch.autograd.Function) -> list[type]:
    return [each for each in subclasses_of(base) if is_written(each) and not is_torchs_own(each)]


class _CountingMethods:
    """Wraps a `Function`'s `forward` and `backward` while it is held, so that Dynamo compiles an op that counts.

    Dynamo's guards notice the wrappers, so it compiles a second graph and keeps the usual one for later.
    """

    def __init__(self, function: type) -> None:
        #: How many traces of `apply` are under way. Any other way into `forward` is not a run of the rule.
        self.applying = 0
        self._function = weakref.ref(function)
        self._key = len(_by_key)
        self._holders = 0
        self._own: dict[str, Any] = {}
        _by_key.append(self)

    @property
    def in_place(self) -> bool:
        return bool(self._own)

    def hold(self) -> None:
        self._holders += 1
        function = self._function()
        if self._holders > 1 or function is None:
            return
        methods = {name: _unwrapped(getattr(function, name)) for name in _WRAPPERS}
        if all(map(inspect.isfunction, methods.values())):
            self._own = {name: vars(function).get(name) for name in methods}
            for name, method in methods.items():
                setattr(function, name, staticmethod(_wrap(name, method, self._key)))

    def release(self) -> None:
        self._holders -= 1
        function = self._function()
        if self._holders or function is None:
            return
        for name, own in self._own.items():
            if own is None:
                delattr(function, name)
            else:
                setattr(function, name, own)
        self._own = {}

    def ran(self, mode: Mode) -> None:
        """Count one compiled run, in each counter that wants this `Function`."""
        function = self._function()
        for counter in listener.listeners:
            if function is not None and isinstance(counter, ExactCounter) and counter.wants(function):
                counter.ran(function, mode)


_by_key: list[_CountingMethods] = []
_serials = itertools.count(1)
_forward_ran = define_effect("forward_ran", "int key, str mode", lambda key, mode: _by_key[key].ran(mode))
_backward_ran = define_factor("backward_ran", "int key, int serial", lambda key, _: _by_key[key].ran("vjp"))


def _forward_modes(key: int) -> tuple[Mode, ...]:
    if not _by_key[key].applying:
        return ()
    return ("forward", "vmap") if "Vmap" in active_transforms().values() else ("forward",)


def _backward_serial(key: int) -> int:
    """A new number for each traced run, so that two on one cotangent are not merged; 0 if it is no run."""
    return next(_serials) if _by_key[key].applying else 0


def _counting_forward(method: _Callable, key: int) -> _Callable:
    modes = torch.compiler.assume_constant_result(_forward_modes)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            for mode in modes(key):
                _forward_ran(torch.empty(0), key, mode)
        return method(*args, **kwargs)

    return forward


def _counting_backward(method: _Callable, key: int) -> _Callable:
    next_serial = torch.compiler.assume_constant_result(_backward_serial)

    def backward(ctx: Any, *cotangents: Any) -> Any:
        gradients = method(ctx, *cotangents)
        serial = next_serial(key) if torch.compiler.is_compiling() else 0
        given = [each for each in cotangents if isinstance(each, torch.Tensor) and each.dtype != torch.bool]
        if not serial or not given:
            return gradients
        # It depends on every cotangent, so that it cannot be moved into the forward graph.
        one = _backward_ran(sum([each.detach().sum().cpu() for each in given]), key, serial)
        if isinstance(gradients, torch.Tensor):
            return gradients * one
        if gradients is None:
            return None
        return tuple([each * one if isinstance(each, torch.Tensor) else each for each in gradients])

    return backward


_WRAPPERS = {"forward": _counting_forward, "backward": _counting_backward}


@functools.cache  # The same wrapper each time, so that the second graph is compiled once.
def _wrap(name: str, method: _Callable, key: int) -> _Callable:
    wrapper = functools.wraps(method)(_WRAPPERS[name](method, key))
    vars(wrapper)["counts_runs_of"] = method
    return wrapper


def _unwrapped(method: Any) -> Any:
    """The method without our wrapper, which a subclass inherits while its base is wrapped."""
    return getattr(method, "counts_runs_of", method)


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
_methods: weakref.WeakKeyDictionary[type, _CountingMethods] = weakref.WeakKeyDictionary()


def _methods_of(function: type) -> _CountingMethods:
    return _methods.get(function) or _methods.setdefault(function, _CountingMethods(function))
