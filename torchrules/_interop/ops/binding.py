"""From the arguments of one of torch's ops to those of the rule that replaces it.

A plan is worked out from the types of the arguments alone, and is made of literals. So it is cached,
and Dynamo need not trace the working.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchrules._interop.ops.spellings import Spelling, spellings_of
from torchrules._signatures import signature as signature_of
from torchrules._torch import function_context, op_schemas
from torchrules._torch.op_schemas import REQUIRED, Parameter

#: Where a value is: ("args", index), ("rest", first index), ("kwargs", name) or ("default", value).
Source = tuple[str, Any]
#: The op's default for a parameter, in a tuple that is empty if it has none.
Default = tuple[Any, ...]
#: One parameter of a call: its name, its source, whether it is keyword-only, and its default.
Bound = tuple[str, Source, bool, Default]
#: The rule's inputs; its options, by name; and the arguments that it does not take.
Plan = tuple[tuple[Source, ...], tuple[tuple[str, Source], ...], tuple[tuple[str, Source, Default], ...]]
Signature = tuple[Parameter, ...]
Types = tuple[type, ...]
KeywordTypes = tuple[tuple[str, type], ...]

#: Parameters that say how to call the op, and not what it computes.
PLUMBING = ("inplace", "_stacklevel")
#: Other names that torch or NumPy give a parameter, with the usual one.
_USUAL_NAMES = {
    **{"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim", "train": "training"},
    **{"self": "input", "x": "input", "a": "input", "x1": "input", "x2": "other", "indices": "input"},
}


@functools.lru_cache(maxsize=1024)
def read_call(op: Any, func: Any, types: Types, keywords: KeywordTypes) -> tuple[Bound, ...] | None:
    """The parameters of a call of `func`, in `op`'s order; or `None` if no signature fits it."""
    spelling = spellings_of(op)[func]
    # Python lets a number stand for a tensor in arithmetic, but `x.max(1)` means a dimension.
    for numbers, signature in itertools.product((False, True), _signatures(func, spelling, len(types))):
        sources = _bind(signature, spelling, types, keywords, numbers)
        if sources is not None:
            return tuple(
                (
                    p.name,
                    sources.get(p.name, ("default", p.default)),
                    p.keyword_only,
                    () if p.default is REQUIRED else (p.default,),
                )
                for p in _in_order_of(op, signature)
                if p.name not in PLUMBING
            )
    return None


@functools.lru_cache(maxsize=1024)
def plan_call(rule: Any, op: Any, func: Any, types: Types, keywords: KeywordTypes) -> Plan:
    taken = signature_of(rule.forward).parameters.values()
    free_inputs = [p for p in taken if p.kind < p.VAR_POSITIONAL]
    own_options = {_usual(p.name): p for p in taken if p.kind is p.KEYWORD_ONLY}
    kinds = {p.kind for p in taken}
    inputs: list[Source] = []
    options, left = [], []
    room = _most_arguments(rule)
    skipped: list[Source] = []  # `*args` takes a later argument only after these.
    for name, source, keyword_only, default in read_call(op, func, types, keywords) or ():
        given = source[0] != "default"
        if free_inputs and (given or not keyword_only or _asks_for(free_inputs[0], name)):
            inputs.append(source)
            free_inputs.pop(0)
        elif option := own_options.get(_usual(name)):
            # An op's `None` means "not given", and then the rule's own default is the better one.
            if given or source[1] is not None or option.default is REQUIRED:
                options.append((option.name, source))
        elif inspect.Parameter.VAR_POSITIONAL in kinds and not keyword_only and len(inputs + skipped) < room:
            inputs, skipped = ([*inputs, *skipped, source], []) if given else (inputs, [*skipped, source])
        elif given and inspect.Parameter.VAR_KEYWORD in kinds:
            options.append((name, source))
        elif given:
            left.append((name, source, default))
    return tuple(inputs), tuple(options), tuple(left)


@functools.lru_cache(maxsize=1024)
def never_none(op: Any, func: Any, types: Types, keywords: KeywordTypes) -> tuple[Source, ...]:
    """Where a call has the arguments for which no overload of the op itself takes `None`.

    An `op` in Python that has parameters of its own gets such a call as it is.
    """
    operator = spellings_of(op)[func].operator
    taken = [p for each in (op_schemas.signatures(operator) if operator else ()) for p in each]
    names = {p.name for p in taken} - {p.name for p in taken if p.default is None}
    if not {p.name for p in _own_parameters(op)} <= {*PLUMBING, *(p.name for p in taken)}:
        return ()
    return tuple(source for name, source, _, _ in read_call(op, func, types, keywords) or () if name in names)


@functools.lru_cache(maxsize=1024)
def meaning_none(op: Any, func: Any, types: Types, keywords: KeywordTypes) -> tuple[tuple[Source, Any], ...]:
    """Where a call may have a default, such as an index of -1, for which `op` takes `None`; each with that default."""
    names = {p.name for p in _own_parameters(op) if p.default is None}
    bound = read_call(op, func, types, keywords) or ()
    return tuple(
        (source, default[0])
        for name, source, _, default in bound
        if name in names and default not in ((), (None,))
    )


@functools.lru_cache(maxsize=1024)
def recoded(op: Any, func: Any, types: Types, keywords: KeywordTypes) -> Source | None:
    """Where a call has its `reduction`, if that is not in the form that `op` takes."""
    sources = {name: source for name, source, _, _ in read_call(op, func, types, keywords) or ()}
    return sources.get("reduction") if inspect.isfunction(op) != inspect.isfunction(func) else None


def _most_arguments(rule: Any) -> float:
    """How many arguments the Function behind a rule takes, if there is one."""
    if not rule._runner.definition.is_converted:
        return math.inf
    kinds = [p.kind for p in signature_of(rule.original.forward).parameters.values()]
    has_ctx = not function_context.overrides(rule.original, "setup_context")
    return math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(kinds) - has_ctx


def _usual(name: str) -> str:
    return _USUAL_NAMES.get(name, name)


def _asks_for(rule_input: inspect.Parameter, name: str) -> bool:
    return rule_input.name == name or rule_input.default is REQUIRED


def _own_parameters(op: Any) -> Signature:
    """The parameters of an `op` that is written in Python. Any other has none."""
    return _signatures(op, Spelling(None), 0)[0] if inspect.isfunction(op) else ()


def _signatures(func: Callable[..., Any], spelling: Spelling, count: int) -> list[Signature]:
    """The signatures to try: Python's if it has names, else the registry's, else one of `count` plain arguments."""
    if inspect.isfunction(func) and not hasattr(func, "__wrapped__") and not spelling.reflected:
        written = signature_of(op_schemas.alternatives_of(func)[0]).parameters.values()
        if all(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in written):
            return [tuple(map(_from_python, written))]
    # The registry's einsum takes a list of operands, where Python's takes them one by one.
    if spelling.operator is not None and func.__name__ != "einsum":
        return op_schemas.signatures(spelling.operator)
    return [tuple(Parameter(f"argument {index}", "any", REQUIRED, False) for index in range(count))]


def _from_python(written: inspect.Parameter) -> Parameter:
    name = "input" if written.name == "self" else written.name
    return Parameter(name, "any", written.default, written.kind is written.KEYWORD_ONLY)


def _in_order_of(op: Any, signature: Signature) -> Sequence[Parameter]:
    """The parameters in `op`'s order, which another spelling, such as `functional.embedding`, may not share.

    Those of `op` that the spelling lacks keep their places, if they have defaults.
    """
    spelling = spellings_of(op).get(op)
    by_name = {_usual(p.name): p for p in signature}
    owns = _signatures(op, spelling, 0) if spelling else []
    if not owns or signature in owns or len(by_name) < len(signature):
        return signature
    own = max(owns, key=lambda each: (sum(_usual(p.name) in by_name for p in each), -len(each)))
    order = [_usual(p.name) for p in own]
    required = {name for name, p in by_name.items() if p.default is REQUIRED and not p.keyword_only}
    if len(required & set(order)) < 2 or order[0] not in by_name:
        return signature
    ordered = [
        by_name.get(name, p) for name, p in zip(order, own) if name in by_name or p.default is not REQUIRED
    ]
    return [*ordered, *(p for p in signature if p not in ordered)]


def _bind(
    signature: Signature, spelling: Spelling, types: Types, keywords: KeywordTypes, numbers: bool
) -> dict[str, Source] | None:
    """The source of each parameter, or `None` if the call does not fit."""
    given = _bind_positions(signature, spelling, types)
    if given is None:
        return None
    for name, cls in keywords:
        named = [p for p in signature if p.name == name] or [p for p in signature if p.name == _usual(name)]
        if name == "out" and not named and cls is type(None):
            continue
        if not named or named[0] in given:
            return None
        given[named[0]] = ("kwargs", name), cls
    is_complete = all(p in given or p.default is not REQUIRED for p in signature)
    if not is_complete or not all(_accepts(p, cls, numbers) for p, (_, cls) in given.items()):
        return None
    return {p.name: given[p][0] if p in given else ("default", p.default) for p in signature}


def _bind_positions(
    signature: Signature, spelling: Spelling, types: Types
) -> dict[Parameter, tuple[Source, type]] | None:
    slots = [p for p in signature if not p.keyword_only]
    if spelling.reflected:
        slots[:2] = reversed(slots[:2])
    elif spelling.is_method:  # `x.where(condition, y)` is `torch.where(condition, x, y)`.
        slots.sort(key=lambda p: p.name != "input")
    given = {slot: (("args", index), cls) for index, (slot, cls) in enumerate(zip(slots, types))}
    if spelling.is_method and _spreads_a_sequence(slots, types):
        return {**given, slots[1]: (("rest", 1), tuple)}
    return {**given} if len(types) <= len(slots) else None


def _spreads_a_sequence(slots: Sequence[Parameter], types: Types) -> bool:
    """Whether a sequence is given item by item, as in `x.permute(1, 0)` and `x.view(-1)` but not `x.sum(1)`."""
    if len(slots) != 2 or len(types) < 2 or slots[1].takes != "sequence":
        return False
    return len(types) > 2 or (issubclass(types[1], int) and slots[1].name != "dim")


def _accepts(parameter: Parameter, cls: type, numbers: bool) -> bool:
    """Whether a parameter takes this type. With `numbers`, an operand of arithmetic need not be a tensor."""
    is_tensor = hasattr(cls, "__torch_function__")
    if parameter.name == "dtype" and cls in (torch.device, str):  # `x.to("cpu")` means a device.
        return False
    if parameter.takes == "flag":  # `x.std(0)` means a dimension.
        return cls in (bool, type(None)) or numbers
    if parameter.takes != "tensor":
        return not is_tensor or parameter.takes != "sequence"
    is_operand = parameter.name in ("input", "other") and not issubclass(cls, (tuple, list, str))
    return is_tensor or (numbers and is_operand) or (cls is type(None) and parameter.default is None)
