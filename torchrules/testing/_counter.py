"""Counting runs in compiled code too, where Python runs only once, to be traced.

A `Rule` does that by itself. For a plain `Function`, `forward` and `backward` are wrapped for the length
of each compiled call, so that Dynamo, whose guards notice, compiles them again with an op that counts.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import torch

from torchrules import _events
from torchrules._events import Mode
from torchrules._torch.effects import define_effect, is_allowed_in_graph
from torchrules._torch.probes import active_transforms
from torchrules.diagnostics._model import RuleCounts
from torchrules.diagnostics._record import listener
from torchrules.diagnostics._record.counting import RunCounter
from torchrules.diagnostics._record.function_taps import is_torchs_own, is_written
from torchrules.diagnostics._record.listener import Ending, TracedStack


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

    def totals_by_origin(self) -> dict[tuple[str, str], RuleCounts]:
        """By module and qualified name."""
        return dict(self._by_name)

    def ran(self, rule: type, mode: Mode) -> None:
        super().ran(_as_written(rule), mode)

    def count(self, rule: type, mode: Mode) -> int | None:
        return super().count(_as_written(rule), mode)

    def wants(self, function: type) -> bool:
        return self._of_interest is None or function in map(_as_written, self._of_interest)

    def compiled(self) -> Ending:
        functions = list(filter(self.wants, _plain_functions()))
        for function in filter(is_allowed_in_graph, functions):
            self._lose_count(function)  # Dynamo neither traces nor guards its methods.
        with _lock:
            wrapped = list(map(_Wrapping.of, functions))
            for wrapping in wrapped:
                wrapping.hold()

        def finish(*_: object) -> None:
            with _lock:
                for wrapping in wrapped:
                    wrapping.release()

        return finish

    def function_traced(self, function: type, stack: TracedStack) -> Any:
        wrapping = _wrappings.get(function)
        if wrapping is None or not wrapping.counts or not self.wants(function):
            return super().function_traced(function, stack)
        wrapping.applying += 1
        return lambda *_: setattr(wrapping, "applying", wrapping.applying - 1)


class _Wrapping:
    """The counting methods of one `Function`. They are made once, so that graphs are compiled once."""

    def __init__(self, function: type) -> None:
        #: How many traces of `apply` are under way. Any other way into `forward` is not a run of the rule.
        self.applying = 0
        self._function = weakref.ref(function)
        self._key = len(_by_key)
        self._holders = 0
        self._own: dict[str, Any] = {}
        _by_key.append(self)

    @staticmethod
    def of(function: type) -> "_Wrapping":
        return _wrappings.get(function) or _wrappings.setdefault(function, _Wrapping(function))

    @property
    def counts(self) -> bool:
        return bool(self._own)

    def hold(self) -> None:
        self._holders += 1
        function = self._function()
        if self._holders > 1 or function is None:
            return
        methods = {name: inspect.unwrap(getattr(function, name), stop=_is_users) for name in _MODES}
        if all(map(inspect.isfunction, methods.values())):
            self._own = {name: vars(function).get(name) for name in methods}
            for name, method in methods.items():
                setattr(function, name, staticmethod(_counting(method, self._key, _MODES[name])))

    def release(self) -> None:
        self._holders -= 1
        function = self._function()
        if self._holders or function is None:
            return
        for name, own in self._own.items():
            delattr(function, name) if own is None else setattr(function, name, own)
        self._own = {}

    def ran(self, mode: Mode) -> None:
        function = self._function()
        for counter in listener.listeners:
            if isinstance(counter, ExactCounter) and function is not None and counter.wants(function):
                counter.ran(function, mode)


_MODES: dict[str, Mode] = {"forward": "forward", "backward": "vjp"}
_lock = threading.RLock()
_wrappings: weakref.WeakKeyDictionary[type, _Wrapping] = weakref.WeakKeyDictionary()
_by_key: list[_Wrapping] = []
_ran = define_effect("function_ran", "int key, str mode", lambda key, mode: _by_key[key].ran(mode))


def _modes_to_count(key: int, mode: Mode) -> tuple[Mode, ...]:
    """Dynamo calls this for real as it traces."""
    if not _by_key[key].applying:
        return ()
    return (mode, "vmap") if mode == "forward" and "Vmap" in active_transforms().values() else (mode,)


def _as_written(rule: type) -> type:
    """A `Function` and the rule that `from_function` made of it are one rule to their author."""
    original = vars(rule).get("original")
    return original if isinstance(original, type) and issubclass(original, torch.autograd.Function) else rule


def _is_users(method: Any) -> bool:
    """Not one of our wrappers, which a subclass inherits while its base is wrapped."""
    return not hasattr(method, "counts_runs")


@functools.cache
def _counting(method: Callable[..., Any], key: int, mode: Mode) -> Callable[..., Any]:
    modes_to_count = torch.compiler.assume_constant_result(_modes_to_count)

    @functools.wraps(method)
    def counting(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            for counted in modes_to_count(key, mode):
                _ran(torch.empty(0), key, counted)
        return method(*args, **kwargs)

    vars(counting)["counts_runs"] = True
    return counting


def _plain_functions(base: type = torch.autograd.Function) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for function in subclasses:
        if is_written(function) and not is_torchs_own(function):
            yield function
        yield from _plain_functions(function)
