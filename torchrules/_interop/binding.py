"""From the arguments of one of torch's ops to those of the rule that replaces it.

A plan is worked out from the types of the arguments alone, and is made of literals. So it is cached,
and Dynamo need not trace the working.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torchrules._interop.spellings import Spelling, spellings_of
from torchrules._torch import op_schemas
from torchrules._torch.op_schemas import REQUIRED, Parameter

#: Where a value is: ("args", index), ("rest", first index), ("kwargs", name) or ("default", value).
Source = tuple[str, Any]
Named = tuple[tuple[str, Source], ...]

#: Parameters that say how to call the op, and not what it computes.
PLUMBING = ("inplace", "_stacklevel")
_SAME_NAME = {
    **{"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim", "train": "training"},
    **{"self": "input", "x": "input", "a": "input", "x1": "input", "x2": "other", "indices": "input"},
}


def fetch(source: Source, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    place, key = source
    if place == "args":
        return args[key]
    if place == "rest":
        return tuple(args[key:])
    return kwargs[key] if place == "kwargs" else key


@functools.lru_cache(maxsize=1024)
def read_call(
    op: Any, func: Any, types: tuple[type, ...], keywords: tuple[tuple[str, type], ...]
) -> tuple[tuple[str, Source, bool, tuple[Any, ...]], ...] | None:
    """For each parameter in `op`'s order: name, source, whether keyword-only, and default if any."""
    spelling = spellings_of(op)[func]
    # Python lets a number stand for a tensor in arithmetic, but `x.max(1)` means a dimension.
    for numbers, signature in itertools.product((False, True), _signatures(func, spelling, len(types))):
        sources = _bind(signature, spelling, types, keywords, numbers)
        if sources is not None:
            return tuple(
                (p.name, sources[p.name], p.keyword_only, () if p.default is REQUIRED else (p.default,))
                for p in _in_order_of(op, signature)
                if p.name not in PLUMBING
            )
    return None


@functools.lru_cache(maxsize=1024)
def plan_call(
    rule: Any, op: Any, func: Any, types: tuple[type, ...], keywords: tuple[tuple[str, type], ...]
) -> tuple[tuple[Source, ...], Named, tuple[tuple[str, Source, tuple[Any, ...]], ...]]:
    """The rule's inputs, its options, and the arguments that it does not take, with their defaults."""
    taken = inspect.signature(rule.forward).parameters.values()
    free = [p for p in taken if p.kind < p.VAR_POSITIONAL]
    names = {_SAME_NAME.get(p.name, p.name): p.name for p in taken if p.kind is p.KEYWORD_ONLY}
    kinds = {p.kind for p in taken}
    inputs, options, left = [], [], []
    for name, source, keyword_only, default in read_call(op, func, types, keywords) or ():
        given = source[0] != "default"
        wanted = free and (given or not keyword_only or free[0].name == name or free[0].default is REQUIRED)
        if wanted:
            inputs.append(source)
            free.pop(0)
        elif _SAME_NAME.get(name, name) in names:
            option = names[_SAME_NAME.get(name, name)]
            # An op's `None` means "not given", and then the rule's own default is the better one.
            has_default = next(p for p in taken if p.name == option).default is not REQUIRED
            if given or source[1] is not None or not has_default:
                options.append((option, source))
        elif given and inspect.Parameter.VAR_POSITIONAL in kinds and not keyword_only:
            inputs.append(source)
        elif given and inspect.Parameter.VAR_KEYWORD in kinds:
            options.append((name, source))
        elif given:
            left.append((name, source, default))
    return tuple(inputs), tuple(options), tuple(left)


def _signatures(func: Callable[..., Any], spelling: Spelling, count: int) -> list[tuple[Parameter, ...]]:
    if inspect.isfunction(func) and not hasattr(func, "__wrapped__") and not spelling.reflected:
        written = inspect.signature(func).parameters.values()
        if all(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in written):
            rename = {"self": "input"}
            return [
                tuple(
                    Parameter(rename.get(p.name, p.name), "any", p.default, p.kind is p.KEYWORD_ONLY)
                    for p in written
                )
            ]
    if spelling.operator is not None and func.__name__ != "einsum":
        return op_schemas.signatures(spelling.operator)
    return [tuple(Parameter(f"argument {index}", "any", REQUIRED, False) for index in range(count))]


def _in_order_of(op: Any, signature: tuple[Parameter, ...]) -> Sequence[Parameter]:
    """Two spellings may differ in order, as `torch.embedding` and `functional.embedding` do."""
    spelling = spellings_of(op).get(op)
    by_name = {_SAME_NAME.get(p.name, p.name): p for p in signature}
    required = {name for name, p in by_name.items() if p.default is REQUIRED and not p.keyword_only}
    for own in _signatures(op, spelling, 0) if spelling else ():
        order = [_SAME_NAME.get(p.name, p.name) for p in own]
        if len(by_name) == len(signature) and len(required & set(order)) >= 2 and order[0] in by_name:
            first = [by_name[name] for name in order if name in by_name]
            if first[0] is not signature[0] or len(first) == len(order):
                return [*first, *(p for p in signature if p not in first)]
    return signature


def _bind(
    signature: tuple[Parameter, ...],
    spelling: Spelling,
    types: tuple[type, ...],
    keywords: tuple[tuple[str, type], ...],
    numbers: bool,
) -> dict[str, Source] | None:
    slots = [p for p in signature if not p.keyword_only]
    if spelling.reflected:
        slots[:2] = slots[1::-1]
    elif spelling.is_method:  # `x.where(condition, y)` is `torch.where(condition, x, y)`.
        slots.sort(key=lambda p: p.name != "input")
    given: dict[Parameter, tuple[Source, type]] = {
        p: (("args", index), cls) for index, (p, cls) in enumerate(zip(slots, types))
    }
    if spelling.is_method and len(slots) == 2 <= len(types) and slots[1].takes == "sequence":
        if len(types) > 2 or (issubclass(types[1], int) and slots[1].name != "dim"):  # `x.permute(1, 0)`
            given[slots[1]] = ("rest", 1), tuple
    elif len(types) > len(slots):
        return None
    for name, cls in keywords:
        known = _SAME_NAME.get(name, name)
        named = [p for p in signature if p.name == name] or [p for p in signature if p.name == known]
        if name == "out" and not named and cls is type(None):
            continue
        if not named or named[0] in given:
            return None
        given[named[0]] = ("kwargs", name), cls
    if not all(
        _accepts(p, given[p][1], numbers) if p in given else p.default is not REQUIRED for p in signature
    ):
        return None
    return {p.name: given[p][0] if p in given else ("default", p.default) for p in signature}


def _accepts(parameter: Parameter, cls: type, numbers: bool) -> bool:
    is_tensor = hasattr(cls, "__torch_function__")
    if parameter.takes == "tensor":
        is_operand = (
            numbers and parameter.name in ("input", "other") and not issubclass(cls, (tuple, list, str))
        )
        return is_tensor or is_operand or (cls is type(None) and parameter.default is None)
    return not is_tensor or parameter.takes != "sequence"
