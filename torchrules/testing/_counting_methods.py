"""A plain `Function`'s `forward` and `backward`, wrapped so that Dynamo compiles an op that counts them.

Dynamo's guards notice the wrappers, so it compiles a second graph and keeps the usual one for later.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchrules._events import Mode
from torchrules._torch.effects import define_effect, define_factor
from torchrules._torch.probes import active_transforms

Method = Callable[..., Any]


class CountingMethods:
    """The wrappers of one `Function`, in place while anyone holds them. Graphs call `on_run`."""

    def __init__(self, function: type, on_run: Callable[[type, Mode], None]) -> None:
        #: How many traces of `apply` are under way. Any other way into `forward` is not a run of the rule.
        self.applying = 0
        self._function = weakref.ref(function)
        self._on_run = on_run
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
        if (function := self._function()) is not None:
            self._on_run(function, mode)


_by_key: list[CountingMethods] = []
_serials = itertools.count(1)
_forward_ran = define_effect("forward_ran", "int key, str mode", lambda key, mode: _by_key[key].ran(mode))
_backward_ran = define_factor("backward_ran", "int key, int serial", lambda key, _: _by_key[key].ran("vjp"))


def _forward_modes(key: int) -> tuple[Mode, ...]:
    if not _by_key[key].applying:
        return ()
    return ("forward", "vmap") if "Vmap" in active_transforms().values() else ("forward",)


def _backward_serial(key: int) -> int:
    """New each time, so that two runs on the same cotangent are not merged; 0 for what is not a run."""
    return next(_serials) if _by_key[key].applying else 0


def _counting_forward(method: Method, key: int) -> Method:
    modes = torch.compiler.assume_constant_result(_forward_modes)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            for mode in modes(key):
                _forward_ran(torch.empty(0), key, mode)
        return method(*args, **kwargs)

    return forward


def _counting_backward(method: Method, key: int) -> Method:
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
def _wrap(name: str, method: Method, key: int) -> Method:
    wrapper = functools.wraps(method)(_WRAPPERS[name](method, key))
    vars(wrapper)["counts_runs_of"] = method
    return wrapper


def _unwrapped(method: Any) -> Any:
    """A subclass inherits our wrapper while its base is wrapped."""
    return getattr(method, "counts_runs_of", method)
