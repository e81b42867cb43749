"""A `forward` that runs as Python on plain tensors: an opaque one, or under a compiler one that is not pure."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule import autocast, forward
from torchrules._rule.opaque.run import (
    Batch,
    Task,
    for_each_example,
    run_opaquely,
    unlike_examples,
    unpredicted,
)
from torchrules._rule.opaque.tickets import SideState, Stub, attach_stubs
from torchrules._rule.opaque.trial import foresee_writes, run_trial
from torchrules._rule.primitives.active_override import override_maker
from torchrules._rule.primitives.deferred import keep_in_graph
from torchrules._rule.reading.proof import is_immutable
from torchrules._rule.reading.slots import Meta, Slot, meta_of
from torchrules._rule.reading.symbols import on_the_record, with_values
from torchrules._rule.record import NO_EFFECTS, Outcome, Record
from torchrules._rule.watching.run import MethodRun
from torchrules._structures.kinds import is_array
from torchrules._structures.layout import Branch, Constant, Node
from torchrules._torch import compiler, functorch, saved_hooks


def compute_opaquely(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
    """`forward.compute`, as Python on plain tensors."""
    definition, method = call.definition, call.definition.forward
    elementwise = call.differentiable() if method.elementwise else ()
    expands = not definition.partials or bool(definition.residuals)
    task = Task(
        definition,
        method,
        method.opaque,
        elementwise,
        expands,
        call.random,
        writes=call.writable,
        brought=call.brought() if call.random else (),
    )
    if elementwise and not call.has_plain_arguments and functorch.depth():
        task = task._replace(
            array_rank=max((_rank_of(n) for slot in call.slots for n in slot.nodes()), default=0)
        )
    job = functools.partial(_job, call, task, override_maker() if compiler.tracing() else None)
    results, outcome = run_opaquely(task, job, inputs, functools.partial(_predict, call, inputs))
    if call.writes_outside and compiler.compiling():
        keep_in_graph(results[0])
    return results, outcome


def _rank_of(node: Node) -> int:
    """How many dimensions an array has. Anything else has none."""
    if isinstance(node, Constant):
        return int(node.value.ndim) if is_array(node.value) else 0
    return len(node.context[1]) if isinstance(node, Branch) and node.kind == "array" else 0


def _job(
    call: Record,
    task: Task,
    make_override: Callable[..., Any] | None,
    batches: list[Batch],
    predicted: Outcome | None,
    tensors: list[Tensor],
) -> tuple[list[Tensor], Outcome]:
    definition = call.definition
    # Through a residual, a derivative can find whatever `forward` can.
    also = [definition.reach] * bool(definition.residuals)
    is_open = not call.is_pure(definition.forward) and (also or not call.is_pure(*definition.derivatives))
    side_state = None
    if batches and task.loops and call.differentiated and is_open:
        functions = [
            *(method.function for method in definition.derivatives),
            getattr(definition.rule, "original", None),
        ]
        data = [
            *(original() for original in call.originals.values()),
            *(look[1] for look in call.appearances.values()),
        ]
        side_state = SideState(
            [*functions, *(slot.rest for slot in call.slots if slot.kind == "constant")],
            definition.homes,
            data,
            also,
        )
    stubs: list[Stub] = []

    def example(inputs: list[Tensor]) -> tuple[list[Tensor], Outcome]:
        results, outcome = forward.compute(call, inputs)
        stubs.append(Stub(outcome, side_state))
        return [*results[: len(results) - outcome.has_ticket], forward.new_ticket(stubs[-1].number)], outcome

    # A derivative that was traced without an override cannot follow it into an opaque method.
    with (
        make_override(f"{call.name}.forward" if task.loops else None)
        if make_override
        else contextlib.nullcontext()
    ):
        (*results, ticket), (outcome, *others) = for_each_example(task, example, batches, tensors)
    if not all(_alike(_as_returned(other), _as_returned(outcome)) for other in others):
        raise unlike_examples(task)
    reads_effects = any(
        not call.is_pure(method) or method.proof().rules or method.proof().reads_settings
        for method in definition.derivatives
    )
    reads_effects = reads_effects or any(each.effects.edited for each in (outcome, *others))
    expected = predicted or outcome
    is_uniform = not (definition.is_converted or (side_state and side_state.varies)) and all(
        _alike(_as_read(each, reads_effects), _as_read(expected, reads_effects))
        for each in (outcome, *others)
    )
    kept = tuple(pair for pair in outcome.kept_inputs if all(pair in each.kept_inputs for each in others))
    if predicted is None:
        by_ticket = call.differentiated and not is_uniform
        outcome = outcome._replace(
            by_ticket=by_ticket, has_ticket=outcome.has_ticket or by_ticket, kept_inputs=kept
        )
    elif not _alike(_as_returned(outcome), _as_returned(predicted)) or (
        call.differentiated
        and not ((is_uniform or predicted.by_ticket) and {*predicted.kept_inputs} <= {*kept})
    ):
        raise unpredicted(task, "returned another structure than the compiler was told to expect.")
    else:
        outcome = predicted
    if not outcome.has_ticket:
        return results, outcome
    if not outcome.by_ticket or is_uniform:
        return [*results, torch.zeros_like(ticket)], outcome
    attach_stubs(ticket, stubs)
    with saved_hooks.set_aside() as hooks:
        if predicted is None and (batches or hooks or call.is_transformed):  # The ticket may be copied.
            call.stubs = stubs
    return [*results, ticket], outcome._replace(
        residuals=_tensors_only(outcome), effects=_draws_only(outcome), settings=None
    )


def _as_returned(outcome: Outcome) -> Outcome:
    """The outcome, as far as the caller can tell it from another. A number that was symbolic is like any other."""
    out = with_values(outcome.out, lambda value: value)
    attributes = tuple(each for each in outcome.attributes if each[0] < out.stop)
    return Outcome(out, constants=outcome.constants, changed=outcome.changed, attributes=attributes)


def _as_read(outcome: Outcome, reads_effects: bool) -> tuple[list[int], Outcome]:
    """The outcome, as far as a derivative can tell it from another."""
    rest = outcome._replace(out=_as_returned(outcome).out, has_ticket=False, by_ticket=False, kept_inputs=())
    rest = rest if reads_effects else rest._replace(effects=NO_EFFECTS, settings=None)
    return list(map(id, _objects_in(outcome))), rest


def _objects_in(outcome: Outcome) -> list[Any]:
    """The parts of the residuals that hold no tensor, and that are more than their value."""
    nodes, found = [slot.rest.root for _, slot in outcome.residuals if slot.kind == "structure"], []
    for node in nodes:
        if isinstance(node, Branch) and node.original is None:
            nodes += node.children
        elif isinstance(node, Branch):
            found.append(node)
        elif isinstance(node, Constant) and not is_immutable(node.value):
            found.append(node.value)
    return found


def _tensors_only(outcome: Outcome) -> tuple[tuple[str, Slot], ...]:
    """The residuals without their Python values, which then live only as long as the ticket."""
    return tuple(
        (name, slot if slot.kind == "tensor" else slot._replace(kind="ticketed", rest=None))
        for name, slot in outcome.residuals
    )


def _draws_only(outcome: Outcome) -> Any:
    return type(NO_EFFECTS)(outcome.effects.draws)


def _alike(a: object, b: object) -> bool:
    try:
        return bool(a == b)
    except (ValueError, RuntimeError):  # Arrays have no single truth.
        return False


def _predict(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Meta], Outcome]:
    """What `forward` would return, where there are no values."""
    definition = call.definition
    is_told = definition.forward.opaque and not definition.is_converted
    if is_told:
        foresee_writes(call)
    with functorch.Outside(), compiler.off_the_record():
        blanks = [meta_of(tensor).zeros() for tensor in inputs]
        results, outcome = _as_told(call, blanks) if is_told else run_trial(call, inputs, blanks)
    numbers = [value for slot in call.slots for value in slot.code()]
    outcome = outcome._replace(out=on_the_record(outcome.out, inputs, numbers))
    metas = [meta_of(result) for result in results[: len(results) - outcome.has_ticket]]
    plain = outcome.plain or (forward.plain_residual(call, outcome) if is_told else None)
    if not call.differentiated:
        return metas, _as_returned(outcome)
    has_objects = definition.is_converted or plain or (is_told and call.saved_state()) or _objects_in(outcome)
    if not (call.defers_derivative or has_objects or (is_told and call.autocast)):
        return metas, outcome
    outcome = outcome._replace(
        residuals=_tensors_only(outcome), plain=plain, effects=NO_EFFECTS, settings=None, attributes=()
    )
    return [*metas, Meta((), torch.float64, torch.device("cpu"))], outcome._replace(
        has_ticket=True, by_ticket=True
    )


def _as_told(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
    definition = call.definition
    method = definition.methods.get("output_like")
    if method is None and definition.has_broadcast_output:
        tensors = [inputs[index] for index in call.differentiable()] or list(inputs)
        return forward.split(call, functools.reduce(torch.add, tensors) * 1.0, definition.forward)
    if method is None:
        raise definition.error(
            definition.forward,
            "is opaque, so it cannot be compiled, exported or run without values until its output's shape is known.",
            "Write `output_like`, which takes forward's arguments and returns empty tensors like its output."
            + " For an input that forward changes, return that input." * bool(definition.mutates),
        )
    args, kwargs = call.arguments_for(method, [slot.build(inputs) for slot in call.slots])
    run = MethodRun(call, method, inputs, range(len(inputs)))
    with compiler.like_a_fake_kernel(torch.ops.torchrules.run.default):
        results, outcome = forward.split(call, run.run(call.autocast, args, kwargs), method)
    for name in definition.residuals:
        if name in definition.required and name not in dict(outcome.residuals):
            raise definition.error(
                method,
                f"says nothing of the residual `{name}`.",
                f"Return torchrules.keep(out, {name}=...) from it, as forward does, with empty tensors.",
            )
    return results, outcome._replace(
        changed=forward.changed_inputs(run, results[: outcome.out.stop]),
        precision=autocast.Precision(autocast.state_for(call.autocast, [*inputs, *results])),
    )
