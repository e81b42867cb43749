"""One record for each `Rule` and `autograd.Function`, and the search for them in other code."""

import dis
import functools
import types
from typing import Any, TypeGuard

import torch

from torchrules import _events
from torchrules.diagnostics._collections import reached_from
from torchrules.diagnostics._record.facts import RuleFacts, RuleMention, RunFacts
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.sites import code_of, site_at, whose_class, whose_file


def is_rule(value: object) -> TypeGuard[type]:
    """Whether the value is a subclass of `Rule` or of `autograd.Function`."""
    return isinstance(value, type) and (
        value in _events.defined or issubclass(value, torch.autograd.Function)
    )


def subclasses_of(base: type) -> list[type]:
    """The classes that inherit from `base`, directly or not."""
    return reached_from([base], type.__subclasses__)[1:]


class RuleBook:
    def __init__(self, run: RunFacts, counter: RunCounter) -> None:
        self._run = run
        self._counter = counter
        self._forwards: dict[int, tuple[types.CodeType, RuleFacts | None]] = {}

    def of(self, cls: type) -> RuleFacts:
        """The facts of a rule, which all classes of one module and name share."""
        key = cls.__module__, cls.__qualname__
        facts = self._run.rules.get(key)
        if facts is None:
            if (rule := _events.rule_of(cls)) is not cls:
                return self.of(rule)
            facts = self._run.rules[key] = _describe(cls, self._counter)
        return facts

    def with_forward(self, code: types.CodeType) -> RuleFacts | None:
        """The rule whose `forward` has this code, if there is one."""
        known = self._forwards.get(id(code))
        if known is None:
            owner = next((cls for cls in _every_class() if code_of(vars(cls).get("forward")) is code), None)
            known = self._forwards[id(code)] = code, None if owner is None else self.of(owner)
        return known[1]

    def mention(self, function: Any, owner: object, *, in_hook: bool, depth: int = 3) -> RuleMention | None:
        """A line of `function` that names a rule, itself or through the helpers that it names."""
        while isinstance(function, functools.partial):
            function = function.func
        if isinstance(function, types.MethodType):
            function, owner = function.__func__, function.__self__
        elif not isinstance(function, types.FunctionType) and callable(function):
            function, owner = getattr(type(function), "forward", type(function).__call__), function
        if (
            not isinstance(function, types.FunctionType)
            or whose_file(function.__code__.co_filename) == "torch"
        ):
            return None
        for name, line in _names_used(function.__code__):
            named = _resolve(name, function, owner)
            cls: Any = (
                named.__self__ if isinstance(named, types.MethodType | types.BuiltinMethodType) else named
            )
            cls = type(cls) if issubclass(type(cls), torch.autograd.Function) else cls
            site = site_at(function.__code__, line)
            if is_rule(cls):
                rule = self.of(cls)
                if rule.has_custom_derivative:
                    return RuleMention(rule, site, in_hook)
            elif depth and _is_helper(named, function, in_hook):
                inner = self.mention(named, owner, in_hook=in_hook, depth=depth - 1)
                if inner is not None:
                    return RuleMention(inner.rule, site, in_hook)
        return None


def _is_helper(named: Any, function: types.FunctionType, in_hook: bool) -> bool:
    if isinstance(named, torch.nn.Module):
        return in_hook  # A module's children have records of their own.
    return (
        isinstance(named, types.FunctionType | types.MethodType | functools.partial) and named is not function
    )


@functools.lru_cache(maxsize=1024)
def _names_used(code: types.CodeType) -> list[tuple[str, int]]:
    """Each global, closure variable and `.attribute` that the code reads, with its first line."""
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    names: dict[str, int] = {}
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.setdefault(instruction.argval, line)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.setdefault("." + instruction.argval, line)
    return list(names.items())


def _resolve(name: str, function: types.FunctionType, owner: object) -> Any:
    """What a name from `_names_used` stands for, found without running any code."""
    if name.startswith("."):
        namespaces = [getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__)]
        return next((namespace[name[1:]] for namespace in namespaces if name[1:] in namespace), None)
    if name in function.__code__.co_freevars and function.__closure__:
        try:
            return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
        except ValueError:
            return None
    return function.__globals__.get(name)


def _every_class() -> list[type]:
    written = [cls for cls in subclasses_of(torch.autograd.Function) if not _events.is_generated(cls)]
    return [*written, *_events.defined]


def _describe(cls: type, counter: RunCounter) -> RuleFacts:
    """Make the facts of a rule from the members of its class."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base is cls or base.__module__.partition(".")[0] not in ("torch", "torchrules", "builtins"):
            members.update(vars(base))
    methods = {name: code for name, member in members.items() if (code := code_of(member))}
    facts = RuleFacts(cls.__name__, whose_class(cls), cls in _events.defined, methods, counter.totals_of(cls))
    derivatives = ("backward", "vjp", "jvp", "partials")
    facts.has_derivative = any(name in members for name in derivatives)
    facts.is_surrogate = getattr(cls, "surrogate", False) is True
    if forward := methods.get("forward"):
        takes_ctx = not facts.is_rule and "setup_context" not in methods
        first = isinstance(members["forward"], classmethod) + takes_ctx
        facts.arguments = forward.co_varnames[first : forward.co_argcount]
    backward = members.get("backward") or members.get("vjp")
    backward = getattr(backward, "__func__", backward)
    marker = torch.autograd.function.once_differentiable(len).__code__
    while isinstance(backward, types.FunctionType):
        facts.once_differentiable |= backward.__code__ is marker
        backward = getattr(backward, "__wrapped__", None)
    return facts
