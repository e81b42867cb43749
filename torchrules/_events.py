"""How rules tell the doctor and the assertions what they do, without knowing of either."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal

Mode = Literal["forward", "vjp", "jvp", "vmap"]


class Observer:
    """Override what you need. Any thread may call these. Rules pay nothing while nobody observes."""

    #: Whether compiled graphs should be given ops that call `ran`. That recompiles them.
    counts_compiled = False
    #: Whether `call` is wanted just now. That takes rules off their fastest route.
    surrounds = False

    def call(self, rule: type, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Surround an uncompiled `rule.apply(*args, **kwargs)`, which `run()` carries out."""
        return run()

    def ran(self, rule: type, mode: Mode) -> None:
        """One run, in the direction the user asked for. Probes and transpositions are not runs."""

    def traced(self, rule: type) -> None:
        """The rule went into a compiled or exported graph, where only `counts_compiled` sees it run."""


#: Replaced, never mutated, so that other threads can iterate over it.
observers: tuple[Observer, ...] = ()
#: A plain bool, so that compiled code is guarded on it.
counting_compiled = False
#: Every concrete rule that is still alive.
defined: weakref.WeakSet[type] = weakref.WeakSet()

_lock = threading.Lock()


def generated_for(rule: type | None) -> dict[str, Any]:
    """The members by which an `autograd.Function` of ours is told from the user's own."""
    return {"rule": rule, "_generated_by_torchrules": True}


def is_generated(function: type) -> bool:
    return getattr(function, "_generated_by_torchrules", False) is True


def rule_of(cls: type) -> type:
    """The rule, for a Function that was generated for one. Any other class stands for itself."""
    return (getattr(cls, "rule", None) if is_generated(cls) else None) or cls


def subscribe(observer: Observer) -> None:
    with _lock:
        _publish((*observers, observer))


def unsubscribe(observer: Observer) -> None:
    with _lock:
        _publish(tuple(other for other in observers if other is not observer))


def _publish(current: tuple[Observer, ...]) -> None:
    global observers, counting_compiled
    observers = current
    counting_compiled = any(observer.counts_compiled for observer in current)
