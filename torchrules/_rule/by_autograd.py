"""A rule with `derivative = "autograd"`: plain torch code, whose runs can still be counted."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchrules import _events
from torchrules._rule.forward import constants_in
from torchrules._rule.markers import Kept
from torchrules._rule.primitives.announce import announce, announced
from torchrules._rule.primitives.dispatch import bind
from torchrules._rule.primitives.primitive import Primitive, Seeds
from torchrules._rule.reading.definition import Definition, Needs
from torchrules._rule.reading.slots import take
from torchrules._torch import eager, functorch
from torchrules._torch.probes import active_transforms, transform_levels, unbatched, unobserved
from torchrules._torch.replays import backward_pass


def run_forward(definition: Definition, values: Sequence[Any]) -> Any:
    """The output of a `forward` that autograd differentiates, with its constants detached. Dynamo traces this."""
    given = []
    for name, value in zip(definition.arguments, values):
        if name in definition.nondifferentiable or (
            name in definition.mutates and name in definition.options
        ):
            tensors: list[Tensor] = []
            slot = take(value, name, tensors)
            value = slot.build([tensor.detach() for tensor in tensors])
        given.append(value)
    out = plain_forward(definition, given, definition.all_needs)
    if not definition.constant_outputs:
        return out
    outputs: list[Tensor] = []
    slot = take(out, "out", outputs, ties=False)
    constants = constants_in(definition, slot)
    return slot.build([each.detach() if at in constants else each for at, each in enumerate(outputs)])


def plain_forward(definition: Definition, values: list[Any], needs: Needs) -> Any:
    """The output of `forward`, called as any function would be."""
    args, kwargs = definition.spread(values)
    kwargs = {**kwargs, "needs": needs} if definition.forward.takes_needs else kwargs
    returned = definition.forward.function(*args, **kwargs)
    return returned.out if isinstance(returned, Kept) else returned


def count_runs(rule: type, outputs: list[Tensor]) -> None:
    """Announce an eager run, and each backward pass through it. The outputs may be views, so they stay as they are."""
    passes: set[int] = set()

    def reached(cotangents: Any) -> None:
        if (current := backward_pass()) not in passes:
            passes.add(current)
            announce(rule, "vjp")

    announce(rule, "forward")
    with unobserved():
        if any(map(functorch.is_batched_anywhere, outputs)):
            announce(rule, "vmap")
        if eager.in_dual_level() and any(map(_has_tangent, outputs)):
            announce(rule, "jvp")
        for node in {layer.grad_fn for output in outputs for layer in functorch.layers(output)}:
            if node is not None:
                node.register_prehook(reached)


def _has_tangent(output: Tensor) -> bool:
    outer = [active_transforms().get(level) for level in transform_levels(unbatched(output))[1:]]
    return "Jvp" in outer or eager.split_dual(unbatched(output))[1] is not None


class _Counted(Primitive):
    """The identity, announced as the rule. It counts the runs of a compiled graph, which has no hooks."""

    def __init__(self, rule: type, attach: Callable[..., Any], count: int) -> None:
        self.rule, self.name, self.attach, self.output_count = rule, rule.__name__, attach, count

    def run(self, mode: _events.Mode, work: Callable[[], Seeds]) -> Seeds:
        return announced(self.rule, mode, work, lambda: self.output_count)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(inputs)

    def vjp(self, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
        return cotangents

    def jvp(self, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
        return tangents


def counted(rule: type, attach: Callable[..., Any], outputs: list[Tensor]) -> list[Tensor]:
    """The outputs, passed through an identity that announces each run of the rule."""
    # An output that needs no gradient must not be given one.
    kinds = {output.requires_grad for output in outputs}
    chosen = [at for at, output in enumerate(outputs) if output.requires_grad or len(kinds) == 1]
    found = (
        dict(zip(chosen, bind(_Counted(rule, attach, len(chosen)), [outputs[at] for at in chosen])))
        if chosen
        else {}
    )
    return [found.get(at, output) for at, output in enumerate(outputs)]
