"""Compile and export, against plain `backward`."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrules._differences import Tensors
from torchrules.testing._check.flat import func_pull, pull
from torchrules.testing._check.modes.agreement import same_as_backward
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import Failure


def check_compile(point: Point) -> list[Failure]:
    subject = point.subject
    compiled = _compiled(lambda primals: subject.traceable(primals))
    return _twice(point, lambda: pull(compiled, point.primals, point.cotangents))


def check_compile_grad(point: Point) -> list[Failure]:
    subject = point.subject
    compiled = _compiled(lambda primals, cotangents: func_pull(subject.traceable, primals, cotangents))
    return _twice(point, lambda: compiled(point.primals, point.cotangents))


def check_export(point: Point) -> list[Failure]:
    class Applied(torch.nn.Module):
        def forward(self, primals: Tensors) -> list[Tensor]:
            return point.subject.traceable(primals)

    program = torch.export.export(Applied(), ([x.clone() for x in point.primals],), strict=False).module()
    return _twice(point, lambda: pull(program, point.primals, point.cotangents))


def _compiled(function: Any) -> Any:
    """With code of its own, so that checks neither share a cache nor use up its limit."""
    code = function.__code__.replace(co_name=f"check_{id(function)}")
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(copy, fullgraph=True, backend="aot_eager", dynamic=False)


def _twice(point: Point, run: Callable[[], tuple[Tensors, Tensors]]) -> list[Failure]:
    """Tracing may draw random numbers, so a random rule is compared on its second run."""
    run()
    point.subject.state.restore()
    return same_as_backward(point, *run())
