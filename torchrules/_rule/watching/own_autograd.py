"""Watch a derivative that differentiates code by itself, for what that code would not see as `forward` did.

A tensor that `forward` cached is a constant the second time, and one tensor that was passed twice is two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.ops import Op, OpKind
from torchrules._rule.record import Record
from torchrules._structures.arguments import is_part_of_an_argument
from torchrules._torch import eager, functorch


class OwnAutograd:
    """Raises if one run of a derivative differentiates through a cached tensor, or with repeated inputs."""

    def __init__(self, call: Record, method: Method, given: Sequence[Any]) -> None:
        self._call, self._method = call, method
        self._depth, self._was_dual = functorch.depth(), eager.in_dual_level()
        own = {id(functorch.raw(tensor)) for tensor in given if tensor is not None}
        #: By id, each cached tensor or copy of one, which is held, with the cached one.
        self._cached = {id(each): (each, each) for each in call.outcome.effects.cached if id(each) not in own}
        #: A cached tensor that was read with grad mode on, which is a fault only if autograd is then run.
        self._recorded: Tensor | None = None

    def see(self, op: Op, operands: list[Tensor], result: Any) -> None:
        """Take note of an op that has run."""
        if op.kind is OpKind.AUTOGRAD:
            is_engine = op.name == "backward" or (op.name == "grad" and len(operands) > 1)
            if is_engine and (self._call.ties or self._recorded is not None):
                raise self._refusal(self._recorded)
            return
        if self._call.ties and operands and self._is_transforming():
            raise self._refusal(None)
        for tensor in operands if op.name not in ("detach", "data") else ():
            if (entry := self._cached.get(id(functorch.raw(tensor)))) is None:
                continue
            cached, is_dual = entry[1], op.name.endswith("make_dual")
            # Whoever differentiates by that very tensor has its derivative in hand.
            is_variable = is_dual or (tensor.requires_grad and tensor.is_leaf)
            if is_variable and not is_part_of_an_argument(cached):
                continue
            if is_dual or op.name == "clone":
                self._cached[id(functorch.raw(result))] = functorch.raw(result), cached
            elif self._is_transforming():
                raise self._refusal(cached)
            elif torch.is_grad_enabled():
                self._recorded = cached

    def _is_transforming(self) -> bool:
        """Whether the method has opened a transform that differentiates."""
        opened = functorch.stack()[self._depth :]
        is_dual = eager.in_dual_level() and not self._was_dual
        return is_dual or any(transform.key() != functorch.VMAP for transform in opened)

    def _refusal(self, cached: Tensor | None) -> RuleError:
        call = self._call
        if cached is None:
            paths, (again, first) = call.input_paths(), next(iter(call.ties.items()))
            return call.definition.error(
                self._method,
                f"differentiates by itself, which takes `{paths[first]}` and `{paths[again]}` for two tensors, "
                "but they are one and the rule's code compares with `is`.",
                "Say by an option that they are the same, or pass a clone as one of them.",
            )
        slots = (slot for each in call.outcome.effects.edited.values() for slot in each.parts())
        names = (
            f"`{layout.name}{path}`"
            for layout, sources in (slot.rest for slot in slots if slot.kind == "edited")
            for path, source in zip(layout.paths, sources)
            if source is cached
        )
        return call.definition.error(
            self._method,
            f"differentiates code that reads {next(names, 'a tensor')}, which forward computed from its inputs "
            "and cached, so it would count as a constant.",
            "Fill the cache before you apply the rule, or do not cache it. If it is a constant, detach it.",
        )
