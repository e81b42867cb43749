"""Catch a tensor that reaches `forward` other than as an input, and would silently get no gradient."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.guards.cuts import LEAVES_TORCH
from torchrules._rule.primitives.watching import Watcher, operands_read, tensors_in
from torchrules._rule.reading.definition import Definition
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import functorch
from torchrules._torch.eager import has_tangent_anywhere


class CaptureWatcher(Watcher):
    def __init__(
        self, definition: Definition, inputs: Sequence[Tensor], forbidden: dict[int, str], grad_enabled: bool
    ) -> None:
        super().__init__()
        self.definition = definition
        #: The ids of options' tensors that were being differentiated before they were detached.
        self.forbidden = forbidden
        self.grad_enabled = grad_enabled
        # Ids are enough: a captured tensor is older than these, so it shares an id with none.
        self.own = set(map(id, inputs))
        self.read: set[int] = set()
        #: The ids of what was computed from captured floating-point tensors.
        self.borrowed: set[int] = set()
        #: Whether floating-point values were turned into Python's or NumPy's.
        self.left_torch = False
        #: The depth at which every wrapper is accounted for. None once forward opens transforms itself.
        self.depth: int | None = functorch.depth()

    def see(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.depth != functorch.depth():
            self.depth = None
        # In code that autograd could follow, `detach` says that a constant is meant.
        on_purpose = name in ("detach", "data") and not self.definition.forward.opaque
        borrows = False
        for tensor in operands_read(name, args, kwargs):
            borrows |= id(tensor) in self.borrowed or (id(tensor) not in self.own and is_inexact(tensor))
            self.read.add(id(tensor))
            self.left_torch |= name in LEAVES_TORCH and is_inexact(tensor)
            if id(tensor) in self.forbidden and not on_purpose:
                raise captured(self.definition, f"`{self.forbidden[id(tensor)]}`, which is part of an option")
            if id(tensor) not in self.own and (bare := self.admit(tensor, on_purpose)) is not tensor:
                args = _replaced(args, tensor, bare)
                kwargs = dict(zip(kwargs, _replaced(tuple(kwargs.values()), tensor, bare)))
        result = func(*args, **kwargs)
        if name == "requires_grad=":
            self.own.add(id(args[0]))
        results = tensors_in((args[0] if name == "__setitem__" else result,))
        self.own.update(map(id, tensors_in((result,))))
        if borrows and not on_purpose:
            self.borrowed.update(map(id, results))
            keeps_history = torch.is_grad_enabled() and name != "tensor" and any(map(is_inexact, results))
            self.definition.hides_captures |= self.grad_enabled and not keeps_history
        return result

    def admit(self, tensor: Tensor, on_purpose: bool) -> Tensor:
        """A tensor from outside as `forward` can use it, if it is a constant."""
        bare = functorch.raw(tensor)
        is_foreign_wrapper = bare is not tensor and self.depth is not None
        if is_foreign_wrapper and functorch.is_batched_anywhere(tensor):
            raise captured(self.definition, f"{_name_of(tensor)}, which vmap has batched")
        suspect = tensor if is_foreign_wrapper else bare
        if not on_purpose and id(suspect) not in self.own and is_tracked(suspect, self.grad_enabled):
            raise captured(self.definition, f"{_name_of(tensor)}, which needs a gradient")
        return bare if is_foreign_wrapper else tensor


def is_tracked(tensor: Tensor, grad_enabled: bool) -> bool:
    return (grad_enabled and functorch.requires_grad_anywhere(tensor)) or has_tangent_anywhere(tensor)


def captured(definition: Definition, what: str) -> RuleError:
    return definition.error(
        definition.forward,
        f"uses {what}, but does not take it as an input.",
        "Make it (or the module or closure that holds it) a positional parameter of forward and return its "
        "gradient, or detach it beforehand if it is a constant.",
    )


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, old, new) for item in value)
    return new if value is old else value


def _name_of(tensor: Tensor) -> str:
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", "torchrules"):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if value is tensor:
                    return f"the captured tensor `{name}`"
            break
        frame = frame.f_back
    return "a captured tensor"
