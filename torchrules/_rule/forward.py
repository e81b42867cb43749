"""Run the user's `forward`, and read what it returned."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule import in_place
from torchrules._rule.autocast import Precision, state_for
from torchrules._rule.markers import Kept
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.mistakes import check_residuals
from torchrules._rule.reading.places import Change, Elements, places_within
from torchrules._rule.reading.proof import Does, is_immutable
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.slots import (
    Slot,
    describe,
    layout_holds_real_numbers,
    take,
    take_each,
)
from torchrules._rule.record import NO_EFFECTS, ONE_TENSOR, Outcome, Record
from torchrules._rule.watching.checkpoints import is_checkpointed, join_effects
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._rule.watching.memory import aliases, is_same_memory
from torchrules._rule.watching.overtaken import settings_for
from torchrules._rule.watching.recomputation import compare_fingerprints, in_checkpoint
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.stored import guard_stored, guard_survivors
from torchrules._structures.classes import reaches_tensors
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.kinds import may_share_memory
from torchrules._structures.layout import Constant
from torchrules._structures.tree import named_parts
from torchrules._torch.compiler import assigned_attributes, tracing
from torchrules._torch.functorch import outlived_its_transform
from torchrules._torch.saved_hooks import is_checkpointing
from torchrules._words import listing


def compute(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
    """The tensors that `forward` gives for these, and how they fit together."""
    return (
        in_checkpoint(_compute, call, inputs)
        if is_checkpointed() and not tracing()
        else _compute(call, inputs)
    )


def _compute(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
    run, returned = invoke(call, call.definition.forward, inputs)
    results, outcome = examine(run, returned)
    if not (maybe_stored := run.maybe_stored):
        return results, outcome
    # Once the library has let go of these, only the code that stored them keeps them alive.
    ids = {id(each()) for each in maybe_stored}
    results = [each.detach() if id(each) in ids else each for each in results]
    del run, returned
    return results, guard_survivors(call, maybe_stored, inputs, outcome)


def invoke(call: Record, method: Method, inputs: Sequence[Tensor], *leading: Any) -> tuple[MethodRun, Any]:
    """Run a method that takes `forward`'s arguments after `leading`."""
    is_closed = call.runs_bare(method) and (not call.autocast or call.has_known_precision(inputs))
    kind = MethodRun if is_closed and not call.saved_state() else ForwardWatcher
    run = kind(call, method, inputs, range(len(inputs)), call.tracked)
    run.values = [run.argument(slot, run.given) for slot in call.slots]
    args, kwargs = call.arguments_for(method, list(run.values))
    if not call.writable:
        return run, run.run(call.autocast, [*leading, *args], kwargs)
    with in_place.layouts_kept(run):
        return run, run.run(call.autocast, [*leading, *args], kwargs)


def examine(run: MethodRun, returned: Any) -> tuple[list[Tensor], Outcome]:
    """The tensors in what `forward` returned, with all that was seen of the run."""
    call = run.call
    results, outcome = split(call, returned, run.method, run.reaches)
    if outcome.residuals or call.writable:
        outcome = _with_inputs_found(run, results, outcome)
    if outcome.residuals and not call.has_plain_arguments:
        outcome = _with_arguments_found(run, returned, outcome)
    if not isinstance(run, ForwardWatcher):
        if call.autocast:
            outcome = outcome._replace(precision=Precision(state_for(call.autocast, [*run.given, *results])))
        left_torch, plain = run.method.proof().does is Does.NUMBERS, None
    else:
        if attributes := _attributes_of(run, results, outcome.out.stop):
            outcome = outcome._replace(attributes=attributes)
        own = {at: results[at] for at, _ in (*outcome.changed, *outcome.kept_inputs)}
        outputs = results[: outcome.out.stop]  # `finish` may put copies in their place.
        if call.definition.keeps_noise:
            noise = (at for at in range(outcome.out.stop, len(results)) if run.is_constant(results[at]))
            outcome = outcome._replace(noise=tuple(noise))
        results = [own.get(at, result) for at, result in enumerate(run.finish(results))]
        if call.maybe_stale:
            call.unlinked = [index for index in call.maybe_stale if not run.has_read(index)]
        if idle := run.idle_parameters():
            outcome = outcome._replace(idle=idle)
        if unread := run.unread_state():
            outcome = outcome._replace(unread=unread)
        if varied := run.varied_state():
            outcome = outcome._replace(varied=varied)
        effects, leaves_numbers = run.effects([results[at] for at, _ in attributes])
        left_torch = run.left_torch
        plain = "a Python or NumPy value that forward left outside its results" if leaves_numbers else None
        precision = run.precision(results)
        if effects is not NO_EFFECTS or run.communicates or any(precision):
            outcome = outcome._replace(precision=precision, communicates=run.communicates, effects=effects)
    compare_fingerprints(run, results)
    if settings := settings_for(run, outcome):
        outcome = outcome._replace(settings=settings)
    if isinstance(run, ForwardWatcher) and (
        (has_left := effects.side_doors or effects.cached) or run.structures
    ):
        moving = [each for at, each in enumerate(outputs) if is_inexact(each) and at not in outcome.constants]
        guard_stored(run, [each for each in moving if run.index_of(each) is None], effects)
        if has_left and is_checkpointed() and not tracing():
            join_effects(call.definition, effects)
    if call.definition.consumes or run.took_data:
        _separate_residuals(run, results, outcome)
    plain = (left_torch and plain_residual(call, outcome)) or plain
    # Both runs of a checkpoint must save as many tensors, though only the first may fill a cache.
    may_differ = (
        isinstance(run, ForwardWatcher) and call.differentiated and is_checkpointing() and not tracing()
    )
    if plain or outcome.effects.side_doors or may_differ or outcome.varied:
        return [*results, new_ticket(0)], outcome._replace(plain=plain, has_ticket=True)
    return results, outcome


def _with_arguments_found(run: MethodRun, kept: Kept, outcome: Outcome) -> Outcome:
    """The outcome, with what a derivative can reach of the arguments through a residual, and only as a copy."""
    residuals = [(name, slot) for name, slot in outcome.residuals if slot.kind == "structure"]
    if not any(slot.indices or run.call.traced for _, slot in residuals):
        return outcome
    given = [(s.rest, value) for s, value in zip(run.call.slots, run.values) if s.kind == "structure"]
    parts = {path: part for each in given for path, part in named_parts(*each).items()}
    ids = set(map(id, parts.values()))
    borrowed = tuple(name for name, slot in residuals if slot.indices and id(kept.residuals[name]) in ids)
    copies = [(path, part) for path, part in parts.items() if run.call.traced and not reaches_tensors(part)]
    return outcome._replace(borrowed=borrowed, copies=tuple(copies))


def _attributes_of(
    run: MethodRun, results: list[Tensor], outputs: int
) -> tuple[tuple[int, dict[str, Any]], ...]:
    """What `forward` has assigned to those of its results that are no argument. The first few are `outputs`."""
    found = []
    for at, result in enumerate(results):
        if vars(result) and run.index_of(result) is None and (names := assigned_attributes(result)):
            if at < outputs and (run.call.traced or tracing()):
                raise Untraceable(
                    f"{run.call.name}.forward sets the attribute `{min(names)}` of its output, which a graph does "
                    "not keep.\nReturn that value beside the tensor, or set it outside the rule."
                )
            found.append((at, {name: vars(result)[name] for name in names}))
    return tuple(found)


def _with_inputs_found(run: MethodRun, results: list[Tensor], outcome: Outcome) -> Outcome:
    """The outcome, with the outputs and residuals that are inputs."""
    changed = changed_inputs(run, results[: outcome.out.stop])
    run.accept_changes(overwritten := [index for _, index in changed])
    spared = [slot for name, slot in outcome.residuals if name not in run.call.definition.consumes]
    found = [(at, run.index_of(results[at])) for slot in spared for at in slot.indices]
    if run.call.definition.is_surrogate:
        # An input that is the output too has two histories, which then differ.
        outputs = set(map(id, results[: outcome.out.stop]))
        found = [(at, index) for at, index in found if id(results[at]) not in outputs]
    kept = tuple((at, index) for at, index in found if index is not None and index not in overwritten)
    return outcome._replace(kept_inputs=kept, changed=changed)


def _separate_residuals(run: MethodRun, results: list[Tensor], outcome: Outcome) -> None:
    """Give memory of its own to each residual that is to be overwritten, or whose changes torch may not count."""
    inputs = dict(outcome.kept_inputs)
    for name, slot in outcome.residuals:
        is_exposed = run.took_data or name in run.call.definition.consumes
        for at in (at for at in slot.indices if is_exposed and at not in inputs):
            if any(aliases(results[at], other) for other in (*run.given, *results[:at], *results[at + 1 :])):
                results[at] = results[at].clone()


def changed_inputs(run: MethodRun, outputs: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    """Each writable input that is returned, as its position among the outputs and its index."""
    found: dict[int, int] = {}
    for index in (index for index in run.call.writable if index < run.call.input_slots[-1].stop):
        same = [at for at, output in enumerate(outputs) if is_same_memory(output, run.given[index])]
        found.update(dict.fromkeys(same[:1], index))
    return tuple(found.items())


def new_ticket(number: int) -> Tensor:
    return torch.full((), number, dtype=torch.float64, device="cpu")


def split(
    call: Record, returned: Any, method: Method, reaches: Callable[[], list[Reach]] = list
) -> tuple[list[Tensor], Outcome]:
    """Split what `forward` returned into tensors and an outcome: the output first, then the requested residuals."""
    definition = call.definition
    if isinstance(returned, Tensor) and not (definition.residuals or definition.constant_outputs):
        return [returned], ONE_TENSOR
    kept = returned if isinstance(returned, Kept) else Kept(returned, {})
    tensors: list[Tensor] = []
    slot = (take_each if type(kept.out) is tuple else take)(kept.out, "out", tensors, ties=False)
    if not tensors:
        raise definition.error(
            method,
            f"returned no tensor: its result is {describe(kept.out)}.",
            "Return a tensor, or a structure of them. torch.as_tensor makes one from an array or a number.",
        )
    if method is definition.forward and (kept.residuals or definition.residuals):
        check_residuals(definition, kept.residuals)
    wanted = [name for name in definition.residuals if name in kept.residuals]
    untouched = functools.partial(_is_untouched, reaches, list(tensors))
    residuals = tuple(
        (
            name,
            take(
                kept.residuals[name], name, tensors, whole=None if name in definition.consumes else untouched
            ),
        )
        for name in wanted
    )
    for name, part in residuals:
        if part.kind == "structure" and any(outlived_its_transform(tensors[at]) for at in part.indices):
            raise definition.error(
                method,
                f"keeps `{name}`, which holds the graph of a pullback. Residuals lose their history.",
                "Call vjp in the derivative instead.",
            )
    used_up: list[Change] | None = [] if any(part.kind == "structure" for _, part in residuals) else None
    constants = kept.constants or constants_in(definition, slot)
    return tensors, Outcome(slot, residuals, constants=constants, used_up=used_up)


def constants_in(definition: Definition, out: Slot) -> tuple[int, ...]:
    """The positions of the output's tensors that are declared constant. Dynamo traces this."""
    found: list[int] = []
    for path, steps in definition.constant_outputs.items():
        part = out.part(steps)
        if part is None:
            raise definition.error(
                definition.forward,
                f"returned no `{path}`, which is declared nondifferentiable.",
                f"Its tensors are {listing(out.paths('out'))}.",
            )
        found += part
    return tuple(found)


def _is_untouched(reaches: Callable[[], list[Reach]], outputs: list[Tensor], part: Any) -> bool:
    """Whether the derivative gets this very part of a residual, and no copy of it as it is now."""
    if tracing():  # One object would serve every run of the graph.
        return is_immutable(part)
    return not reaches_tensors(part) and not _holds_buffer(reaches, outputs, part)


def _holds_buffer(reaches: Callable[[], list[Reach]], outputs: list[Tensor], part: Any) -> bool:
    """Whether a residual is, or lists, an array that the next `forward`, or the caller, can write over."""
    own = [place.holder for place in places_within(part, frozenset()) if isinstance(place, Elements)]
    others = [place.holder for reach in reaches() for place in reach.arrays] if own else []
    for array in own:
        if any(may_share_memory(array, other) for other in others):
            return True
        while getattr(array, "base", None) is not None:
            array = array.base
        if isinstance(array, Tensor) and any(aliases(array, output) for output in outputs):
            return True
    return False


def plain_residual(call: Record, outcome: Outcome) -> str | None:
    """The first requested value that holds real numbers outside any tensor, in words; or `None`."""

    def is_plain(slot: Slot) -> bool:
        if slot.kind == "constant":
            values = slot.rest if isinstance(slot.rest, tuple) else (slot.rest,)
            is_given = any(slot.rest is own.rest for own in call.slots)
            return not is_given and any(layout_holds_real_numbers(Constant("", value)) for value in values)
        return slot.kind == "structure" and layout_holds_real_numbers(slot.rest.root, has_whole_parts=True)

    asked = [*outcome.residuals, *([("out", outcome.out)] if "out" in call.definition.requested else [])]
    return next(
        (f"a Python or NumPy value in `{name}`" for name, slot in asked if any(map(is_plain, slot.parts()))),
        None,
    )
