"""One run of a Function's forward on plain tensors, and the derivatives at that point."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._interop.functions.arguments import Arguments
from torchrules._interop.functions.by_hand import among, as_tuple, is_differentiable, run_backward, seed_for
from torchrules._interop.functions.forward_mode import transposed_backward
from torchrules._interop.functions.reusable_context import ReusableContext
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.slots import Meta, meta_of
from torchrules._structures.tree import flatten, rebuild
from torchrules._torch import eager, function_context
from torchrules._torch.function_context import Context


class Run:
    def __init__(self, function: Any, arguments: Arguments) -> None:
        self._function = function
        self._arguments = arguments
        self.ctx = Context(arguments.needs_input_grad())
        #: The positions of the outputs that have no gradient.
        self.constant_outputs: list[int] = []
        #: For each output that is an argument changed in place, that argument's position.
        self.dirty_outputs: dict[int, int] = {}
        #: The outputs that hold no tensor, by position. They go round the rule, whose vmap cannot stack them.
        self.python_outputs: dict[int, Any] = {}

    def forward(self, given: Sequence[Tensor]) -> Any:
        tracked = self._arguments.tracked
        # Changes to a constant, such as running statistics, reach the caller through `.data`.
        leaves = [t.clone().requires_grad_() if need else t.data for t, need in zip(given, tracked)]
        args = self._arguments.around(leaves)
        out = function_context.run_forward(self._function, self.ctx, args)

        self._returns_tuple = isinstance(out, tuple)
        self._inputs = [meta_of(leaf) for leaf in given]
        self._outputs = [meta_of(value) if isinstance(value, Tensor) else None for value in as_tuple(out)]
        self._context = ReusableContext(self.ctx)
        saved = [tensor for tensor in self.ctx.to_save if tensor is not None]
        # `.data` has a count of changes of its own, so the caller's tensor is watched too.
        aliased = [t for t, leaf, need in zip(given, leaves, tracked) if not need and among(leaf, saved)]
        self._versions = [(tensor, eager.version(tensor)) for tensor in (*saved, *aliased)]
        return self._like_out([self._take_output(at, value, args) for at, value in enumerate(as_tuple(out))])

    def vjp(self, grad: Any) -> tuple[Any, ...]:
        with torch.no_grad():
            found = self._pull(list(grad) if self._returns_tuple else [grad])
        return tuple(0 if gradient is None else gradient for gradient in found)

    def jvp(self, tangents: Seeds) -> Any:
        push = self._written_jvp if function_context.overrides(self._function, "jvp") else self._derived_jvp
        return self._like_out([0 if tangent is None else tangent for tangent in push(tangents)])

    def _like_out(self, values: list[Any]) -> Any:
        return tuple(values) if self._returns_tuple else values[0]

    def _take_output(self, at: int, value: Any, args: Sequence[Any]) -> Any:
        """Note what kind of output it is, and give what the rule returns in its place."""
        if not is_differentiable(value, self.ctx):
            self.constant_outputs.append(at)
        if among(value, self.ctx.dirty_tensors):
            self.dirty_outputs[at] = next(position for position, arg in enumerate(args) if arg is value)
        tensors, layout = flatten(value, "out")
        if not tensors:
            self.python_outputs[at] = value
            return None
        # An input is copied, so that changing the output in place does not change what was saved.
        return rebuild(layout, [t.detach().clone() if among(t, args) else t.detach() for t in tensors])

    def _written_jvp(self, tangents: Seeds) -> Seeds:
        ctx = self._context.fresh()
        ctx.to_save = ctx.saved_for_forward
        by_argument = [
            None if number is None else tangents[number] for number in self._arguments.leaf_numbers
        ]
        copies = [None if tangent is None else tangent.clone() for tangent in by_argument]
        with torch.no_grad():
            return as_tuple(self._function.jvp(ctx, *copies))

    def _derived_jvp(self, tangents: Seeds) -> Seeds:
        varying = [None if at in self.constant_outputs else meta for at, meta in enumerate(self._outputs)]
        wanted = [tangent if need else None for tangent, need in zip(tangents, self._arguments.tracked)]
        return transposed_backward(self._function.__name__, self._pull, self._inputs, varying, wanted)

    def _pull(self, cotangents: Sequence[Any]) -> Seeds:
        """The gradient of each leaf."""
        self._refuse_what_backward_would_miss()
        ctx = self._context.fresh()
        seeds = [
            seed_for(ctx, None if at in self.constant_outputs else cotangent, meta)
            for at, (cotangent, meta) in enumerate(zip(cotangents, self._outputs))
        ]
        with self._context.keeping_graphs():
            gradients = run_backward(self._function, ctx, seeds)
        totals: dict[int, Tensor] = {}
        for number, gradient in zip(self._arguments.leaf_numbers, gradients):
            if number is not None and gradient is not None and self._arguments.tracked[number]:
                share = _projected(gradient, self._inputs[number])
                totals[number] = totals[number] + share if number in totals else share
        return [totals.get(number) for number in range(len(self._inputs))]

    def _refuse_what_backward_would_miss(self) -> None:
        name = self._function.__name__
        if any(eager.version(tensor) != version for tensor, version in self._versions):
            raise RuleError(
                f"A tensor that {name}.forward saved for backward was changed in place.\n"
                "Change a clone of it instead."
            )
        if nested := self._arguments.nested_and_tracked():
            raise RuleError(
                f"`{nested[0]}` needs a gradient, but {name} gives none to a tensor inside an argument.\n"
                "Pass it as an argument of its own, or freeze it."
            )


def _projected(gradient: Tensor, like: Meta) -> Tensor:
    if gradient.shape != like.shape:
        gradient = gradient.sum_to_size(like.shape)
    return (gradient if like.dtype.is_complex else gradient.real).to(like.device, like.dtype)
