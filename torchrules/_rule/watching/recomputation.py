"""Refuse a checkpoint's recomputation of a `forward` that is not the call which its first run made.

Fingerprints take a pass over the tensors, so only a `forward` that may change state leaves them. Each leaves its
options and settings, and one without fingerprints is tried with those again if they have changed.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.proof import is_immutable
from torchrules._rule.reading.settings import Settings, is_code
from torchrules._rule.reading.slots import CONSTANT_TYPES, Slot, meta_of
from torchrules._rule.reading.symbols import with_values
from torchrules._rule.record import Outcome, Record
from torchrules._rule.watching.checkpoints import Log, is_checkpointed, open_logs, recomputation, recomputing
from torchrules._rule.watching.draws import RandomState
from torchrules._rule.watching.memory import column_sums
from torchrules._rule.watching.overtaken import changed_for_forward
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.second_run import Trial, name_of, refuse_if_different, second_run
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.layout import Branch, Constant
from torchrules._torch import eager, functorch, saved_hooks
from torchrules._torch.compiler import modes_set_aside, tracing
from torchrules._torch.probes import unobserved

Compute = Callable[[Record, Sequence[Tensor]], tuple[list[Tensor], Outcome]]


def other_first_values(call: Record) -> tuple[list[Any], Settings | None] | None:
    """Log the call's constants and settings. If it is a recomputation with others, return the nearest first ones."""
    definition, brought, log = call.definition, call.brought(), recomputation.log
    constants = [value for slot in call.slots if slot.kind != "tensor" for value in _constants_in(slot)]
    settings = definition.settings(definition.reach(brought), brought)
    form, key = (definition, len(constants)), (*map(_identity, constants), settings)
    for each in open_logs():
        each.values.setdefault(form, {})[key] = constants, settings
    firsts = log.values.get(form) if log else None
    if not firsts or key in firsts:
        return None
    return firsts[min(firsts, key=lambda other: sum(map(operator.ne, key, other)))]


def in_checkpoint(compute: Compute, call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
    """`compute`, made to raise if it is a recomputation whose results depend on a value that has changed."""
    values, log = other_first_values(call), recomputation.log
    if not (values and log):
        return compute(call, inputs)
    what, first = _as_first_made(call, *values)
    if what is None or _kind_of(call) in (form[:2] for form in log.calls):  # Fingerprints check those.
        found = compute(call, inputs)
    else:
        found = _tried(compute, call, first, inputs, what)
    if not saved_hooks.is_checkpointing() and (name := _changed_for_derivative(first, call)):
        raise _changed_since_first_run(call, name)
    return found


def _tried(
    compute: Compute, call: Record, first: Record, inputs: Sequence[Tensor], what: str
) -> tuple[list[Tensor], Outcome]:
    """What `compute` gives for the call, if it gives the same output for the call as it was `first` made."""
    refusal = functools.partial(_changed_since_first_run, call, what)
    with modes_set_aside():
        copies = [each.clone() if at in call.writable else each for at, each in enumerate(inputs)]
        draws = RandomState(call.definition.reach(call.brought()))
    results, outcome = compute(call, inputs)
    count = outcome.out.stop
    with recomputing(Log()), modes_set_aside():
        others: Any = None if outcome.communicates else second_run(lambda: compute(first, copies)[0], draws)
        if not others or list(map(meta_of, others[:count])) != list(map(meta_of, results[:count])):
            raise refusal()
        refuse_if_different(results[:count], others, refusal)
    return results, outcome


def _kind_of(call: Record) -> tuple[Any, ...]:
    """The rule and its bare constants. Only calls that share those have their fingerprints compared."""
    return call.definition, tuple(
        s.rest for s in call.slots if s.kind == "constant" and type(s.rest) in CONSTANT_TYPES
    )


def _changed_for_derivative(first: Record, call: Record) -> str | None:
    """A changed value that the derivative may read. A reentrant checkpoint differentiates the second call."""
    definition, brought = call.definition, call.brought()
    reach = definition.reach_of_derivatives(definition.reach(brought), brought)
    for name, old, new in zip(definition.arguments, first.slots, call.slots):
        for (_, then), (key, now) in zip(_named_constants(old), _named_constants(new)):
            if name in definition.requested and _identity(then) != _identity(now) and reach.may_load(key):
                return f"`{name}`"
    return None


def _named_constants(slot: Slot) -> list[tuple[str | None, Any]]:
    """The constants in a value, each with its name if it is an attribute or has a key."""
    found = [(None, part.rest) for part in slot.parts() if part.kind == "constant"]
    for node in (node for node in slot.nodes() if isinstance(node, Branch)):
        pairs = ((key, child) for key, child in zip(node.keys, node.children) if isinstance(child, Constant))
        found += [
            (name if step in ("attribute", "field", "item") else None, c.value) for (step, name), c in pairs
        ]
    return [(name, value) for name, value in found if _is_compared(value)]


def _is_compared(value: Any) -> bool:
    return is_immutable(value) or is_code(value)


def _identity(constant: Any) -> Any:
    """What tells one constant from another. A lambda is made anew in each run."""
    if isinstance(constant, torch.finfo):  # It has no hash.
        return constant.dtype
    return constant.__code__ if inspect.isfunction(constant) else constant


def _constants_in(slot: Slot) -> list[Any]:
    found: list[Any] = []
    with_values(slot, lambda value: found.append(value) or value)  # type: ignore[func-returns-value]
    return list(filter(_is_compared, found))


def _as_first_made(
    call: Record, constants: list[Any], settings: Settings | None
) -> tuple[str | None, Record]:
    """The name of a value that has changed, if there is one; and the call with the values that it first had."""
    changes, remaining = changed_for_forward(call, settings) if settings else [], iter(constants)
    slots = [with_values(slot, lambda v: next(remaining) if _is_compared(v) else v) for slot in call.slots]
    names = [name_of("", change.place, key) for key, change in changes] + [
        f"`{name}`"
        for name, old, new in zip(call.definition.arguments, slots, call.slots)
        if list(map(_identity, _constants_in(old))) != list(map(_identity, _constants_in(new)))
    ]
    trial = Trial([change for _, change in changes])
    return min(names, default=None), call.replace(slots=slots, leaves=(), originals={}, comparison=trial)


def _changed_since_first_run(call: Record, what: str) -> RuleError:
    return call.definition.error(
        call.definition.forward,
        f"depends on {what}, which has changed between a checkpoint's first run and its recomputation.",
        "Pass that value to the checkpoint as an argument, or make the change after the backward pass.",
    )


def compare_fingerprints(run: MethodRun, results: Sequence[Tensor]) -> None:
    """Raise if a `forward` that changed state in a checkpoint's first run now gives other results for those inputs."""
    earlier = recomputation.log.calls if recomputation.log else {}
    if not (earlier or run.changes_state) or functorch.depth() or tracing():
        return
    logs = open_logs() if run.changes_state and is_checkpointed() else []
    if not (earlier or logs):
        return
    call = run.call
    bare = [slot.start for each in call.slots for slot in each.parts() if slot.kind == "tensor"]
    given = [run.tensors[at] for at in bare if at not in call.writable]
    # A reentrant checkpoint's derivative gets the state of the second run.
    asked = [s for name, s in zip(call.definition.arguments, call.slots) if name in call.definition.requested]
    state = [run.given[s.start] for s in asked if s.kind == "tensor" and s.start in call.state]
    results = results if saved_hooks.is_checkpointing() else [*results, *state]
    weights = [id(each) for each in call.leaves if isinstance(each, torch.nn.Parameter)]
    form = *_kind_of(call), *weights, *map(meta_of, (*given, *results))
    with unobserved(), modes_set_aside():
        prints = _fingerprint(given), _fingerprint(results)
        if form in earlier and len(prints[1]):
            eps = max((torch.finfo(each.dtype).eps for each in results if is_inexact(each)), default=0)
            inputs, outputs = (
                _are_close(torch.stack(firsts), own, eps**0.5)
                for firsts, own in zip(zip(*earlier[form]), prints)
            )
            inputs = inputs.to(outputs.device)
            fault = inputs.any() & ~(inputs & outputs).any()
            refuse_if_any("recomputation", fault, functools.partial(_advanced_by_first_run, run), [])
    for log in logs:
        log.calls.setdefault(form, []).append(prints)


def _fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    parts = []
    for tensor in (each for each in tensors if eager.has_storage(each) and each.layout is torch.strided):
        flat = tensor.detach().reshape(-1)
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
        parts.append(column_sums(flat, torch.float32))
    return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.zeros(0)


def _are_close(rows: Tensor, row: Tensor, tolerance: float) -> Tensor:
    return ~((rows - row).abs().sum(1) > tolerance * (rows.abs().sum(1) + row.abs().sum()))


def _advanced_by_first_run(run: MethodRun) -> RuleError:
    return run.call.definition.error(
        run.method,
        "gave other results when a checkpoint ran it again, since it reads state that its first run changed, "
        "or draws what cannot be replayed.",
        "Update that state, or draw a seed, outside the checkpoint, and pass the rule the value that it should use.",
    )
