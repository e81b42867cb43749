"""A `ctx` that serves many runs of backward, one for each row of a Jacobian, though backward may use it up."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrules._rule.reading.ops import tensors_in
from torchrules._structures.classes import classify
from torchrules._torch.function_context import Context


class ReusableContext:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._was_used = False
        held = [tensor for tensor in tensors_in(vars(ctx).values()) if tensor.requires_grad]
        self._holds_graph = not all(tensor.is_leaf for tensor in held)
        #: A backward that calls `.backward()` and reads their `.grad` must find it empty each time.
        self._accumulators = [t for t in held if type(t) is Tensor and t.is_leaf and t.grad is None]

    def fresh(self) -> Context:
        for tensor in self._accumulators:
            tensor.grad = None
        ctx = copy.copy(self._ctx)
        for name, value in list(vars(ctx).items()):
            # The first run gets the containers themselves, since one may be the caller's own, such as a log.
            gets_original = not self._was_used and not isinstance(value, (Tensor, tuple))
            vars(self._ctx if gets_original else ctx)[name] = _spare(value)
        self._was_used = True
        return ctx

    def keeping_graphs(self) -> contextlib.AbstractContextManager[Any]:
        """Around backward, which may differentiate a graph that forward built and left on the `ctx`."""
        return _RetainingGraphs() if self._holds_graph else contextlib.nullcontext()


def _spare(value: Any) -> Any:
    """A copy of the tensors and arrays in `value`, and of the containers that hold them."""
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_spare, value))
    if type(value) is dict:
        return {key: _spare(item) for key, item in value.items()}
    return value.copy() if classify(type(value)) == "array" else value


class _RetainingGraphs(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            kwargs = {**kwargs, "retain_graph": True}
        return func(*args, **kwargs)
