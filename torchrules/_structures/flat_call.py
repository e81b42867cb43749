"""A function of structures, as torch.func needs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchrules._errors import RuleError
from torchrules._structures.arguments import Argument, Result
from torchrules._structures.layout import contains


class FlatCall:
    """`f` as a function of lists of tensors, one list an argument."""

    result: Result
    aux: Result

    def __init__(self, f: Callable[..., Any], arguments: list[Argument], has_aux: bool) -> None:
        self.f = f
        self.arguments = arguments
        self.has_aux = has_aux
        self.avoids_onednn = not (is_dynamo_compiling() or torch.is_grad_enabled()) and any(
            contains(argument.layout.root, torch.nn.LSTM) for argument in arguments
        )

    def primals(self) -> list[list[Tensor]]:
        return [argument.primals() for argument in self.arguments]

    def run(self, primals: list[list[Tensor]]) -> tuple[list[Tensor], tuple[list[Tensor], ...]]:
        """The outputs to differentiate; then the other outputs, and both kinds of tensor in `aux`."""
        args = [argument.around(group) for argument, group in zip(self.arguments, primals)]
        out = self._without_onednn(args) if self.avoids_onednn else self.f(*args)
        aux = None
        if self.has_aux:
            if not isinstance(out, tuple) or len(out) != 2:
                raise RuleError("With has_aux=True the function must return a pair, (output, aux).")
            out, aux = out
        self.result, self.aux = Result(out), Result(aux)
        return self.result.inexact, (self.result.exact, self.aux.inexact, self.aux.exact)

    def _without_onednn(self, args: list[Any]) -> Any:
        """Its LSTM saves nothing for backward if grad mode is off outside the transform, as in a derivative."""
        flags: Any = torch.backends.mkldnn.flags
        with flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            return self.f(*args)
