"""Run the user's `forward`, and check what it did."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.general.invoke import changed_in_place, first_difference, invoke, shielded
from torchrules._rule.guards.captures import CaptureWatcher, captured
from torchrules._rule.guards.cuts import LEAVES_TORCH
from torchrules._rule.guards.plain_values import first_plain
from torchrules._rule.markers import Kept
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.mistakes import check_residuals
from torchrules._rule.reading.slots import Meta, describe, meta_of, take, take_each
from torchrules._rule.record import ONE_TENSOR, Outcome, Record
from torchrules._torch.eager import versions
from torchrules._torch.functorch import outlived_its_transform


def arguments_of(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
    return call.definition.spread([slot.build(inputs) for slot in call.slots])


def compute(
    call: Record, watch: bool, grad_enabled: bool, forbidden: Sequence[int], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Outcome]:
    """`forward` on detached inputs. Without `watch`, only its results can betray a captured tensor."""
    definition = call.definition
    inputs = shielded(definition.forward, inputs)
    args, kwargs = arguments_of(call, inputs)
    before = versions(inputs)
    watcher = None
    if watch:
        banned = {id(inputs[index]): call.input_paths()[index] for index in forbidden}
        watcher = CaptureWatcher(definition, inputs, banned, grad_enabled)
    returned = invoke(call, definition.forward, args, kwargs, watcher)
    if before != (after := versions(inputs)):
        raise _changed_input(call, first_difference(before, after))
    return examine(call, inputs, returned, watcher)


def examine(
    call: Record, inputs: Sequence[Tensor], returned: Any, watcher: CaptureWatcher | None
) -> tuple[list[Tensor], Outcome]:
    """The tensors in what `forward` returned, once they have passed its checks."""
    method = call.definition.forward
    results, outcome = split(call, returned, method)
    if watcher is None:
        for result in results:
            if result.requires_grad:
                _find_capture(call, inputs)
                break
    else:
        if call.leftovers:
            read = watcher.read | set(map(id, results))
            call.unlinked = [index for index in call.leftovers if id(inputs[index]) not in read]
        # A captured tensor that is returned as it is meets no op.
        results = [
            result if id(result) in watcher.own else watcher.admit(result, False) for result in results
        ]
    if outcome is ONE_TENSOR:
        return results, outcome
    if watcher is None:
        left_torch = not (call.is_closed(method) and LEAVES_TORCH.isdisjoint(method.reach.names))
    else:
        left_torch = watcher.left_torch
    return _with_stand_in(call, results, outcome, left_torch or method.opaque)


def _with_stand_in(
    call: Record, results: list[Tensor], outcome: Outcome, left_torch: bool
) -> tuple[list[Tensor], Outcome]:
    """One more residual, through which a higher derivative of Python values must pass, and is refused."""
    name = first_plain(call, outcome)
    if name is None:
        return results, outcome
    call.definition.hands_on_plain_values = True
    if not left_torch:
        return results, outcome
    slot = take(torch.zeros((), device=results[0].device), name, results)
    return results, Outcome(outcome.out, (*outcome.residuals, (name, slot)), name)


def _changed_input(call: Record, index: int) -> RuleError:
    definition, path = call.definition, call.input_paths()[index]
    slot = next(slot for slot in call.slots if index in slot.indices)
    if slot.kind == "structure" and slot.rest.frozen[index - slot.start]:
        return definition.error(
            definition.forward,
            f"changed the buffer `{path}` in place, so its derivative would see another module.",
            "Put that module in eval mode, or for a batch norm set track_running_stats=False.",
        )
    return changed_in_place(definition, definition.forward, path)


def _find_capture(call: Record, inputs: Sequence[Tensor]) -> None:
    """A result requires grad though no input did. Raise, unless `forward` made that history itself."""
    if call.definition.random:
        raise captured(call.definition, "a captured tensor, which needs a gradient")
    compute(call, True, torch.is_grad_enabled(), (), inputs)


def split(call: Record, returned: Any, method: Method) -> tuple[list[Tensor], Outcome]:
    """The output's tensors, then those of the residuals that a derivative asks for."""
    definition = call.definition
    if isinstance(returned, Tensor) and not definition.residuals:
        return [returned], ONE_TENSOR
    out, kept = (returned.out, returned.residuals) if isinstance(returned, Kept) else (returned, {})
    tensors: list[Tensor] = []
    slot = (take_each if type(out) is tuple else take)(out, "out", tensors, ties=False)
    if not tensors:
        raise definition.error(
            method,
            f"returned no tensor: its result is {describe(out)}.",
            "Return a tensor, or a structure of them. torch.as_tensor makes one from an array or a number.",
        )
    if method is definition.forward and (kept or definition.residuals):
        check_residuals(definition, kept)
    wanted = [name for name in definition.residuals if name in kept]
    residuals = tuple((name, take(kept[name], name, tensors)) for name in wanted)
    for name, part in residuals:
        if part.kind == "structure" and any(outlived_its_transform(tensors[at]) for at in part.indices):
            raise definition.error(
                method,
                f"keeps `{name}`, which holds the graph of a pullback. Residuals lose their history.",
                "Call vjp in the derivative instead.",
            )
    return tensors, Outcome(slot, residuals)


def predict(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Meta], Outcome]:
    """What an opaque `forward` would return, for a tracer."""
    definition = call.definition
    method = definition.methods.get("output_like")
    if method is None and definition.partials and not definition.residuals:
        tensors = [inputs[index] for index in call.differentiable()] or list(inputs)
        # Only the shape and dtype of this sum are used, and the compiler drops it.
        results, outcome = split(call, functools.reduce(torch.add, tensors) * 1.0, definition.forward)
    elif method is None:
        raise definition.error(
            definition.forward,
            "is opaque, so it cannot be compiled, exported or run without values until its output's shape is known.",
            "Write `output_like`, which takes forward's arguments and returns empty tensors like its output.",
        )
    else:
        results, outcome = split(call, invoke(call, method, *arguments_of(call, inputs)), method)
        missing = missing_residuals(call, outcome)
        if missing:
            raise definition.error(
                method,
                f"says nothing of the residual `{missing[0]}`.",
                f"Return torchrules.keep(out, {missing[0]}=...) from it, as forward does, with empty tensors.",
            )
        results, outcome = _with_stand_in(call, results, outcome, True)
    return [meta_of(result) for result in results], outcome


def missing_residuals(call: Record, outcome: Outcome) -> list[str]:
    definition = call.definition
    return [
        name for name in definition.residuals if name in definition.required - dict(outcome.residuals).keys()
    ]


def check_elementwise(call: Record) -> None:
    """`partials` means something only if each output element has its own inputs."""
    definition, out = call.definition, call.result_metas[0]
    assert definition.partials
    if call.outcome.out.kind != "tensor":
        raise definition.error(
            definition.partials,
            "serves one output tensor, but forward returns a structure.",
            "Write `vjp` instead.",
        )
    if call.input_metas.count(out) == len(call.input_metas):
        return
    varied = [call.input_metas[index] for index in call.differentiable()]
    every = call.input_metas[: call.input_slots[-1].stop]
    if varied and not any(
        is_broadcast(out.shape, [meta.shape for meta in metas]) for metas in (varied, every)
    ):
        shapes = " and ".join(str(tuple(meta.shape)) for meta in varied)
        raise definition.error(
            definition.partials,
            f"is for elementwise functions, but forward turns {shapes} into {tuple(out.shape)}, "
            "which is not the inputs' broadcast shape.",
            "Write `vjp` or `jvp` instead.",
        )
    if out.dtype.is_floating_point and any(meta.dtype.is_complex for meta in varied):
        raise definition.error(
            definition.partials,
            "gives holomorphic derivatives, but forward turns a complex input into a real output.",
            "Write `vjp` or `jvp` instead.",
        )


def is_broadcast(shape: Sequence[int], shapes: Sequence[Sequence[int]]) -> bool:
    if len(shape) != max(map(len, shapes)):
        return False
    for back in range(1, len(shape) + 1):
        sizes = [other[-back] for other in shapes if len(other) >= back]
        if not any(size == shape[-back] for size in sizes) or any(
            s != shape[-back] and s != 1 for s in sizes
        ):
            return False
    return True
