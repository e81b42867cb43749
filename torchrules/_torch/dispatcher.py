"""Seeing the ops that reach torch's dispatcher from C++, where no torch function mode sees them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchrules._torch.compiler import below_autograd
from torchrules._torch.probes import unobserved

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class Dispatched(TorchDispatchMode):
    """Hands each op to `handler(op, args, kwargs)`, which runs it."""

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo to wrap the method above, which takes a second.


def communicates(op: Any) -> bool:
    return getattr(op, "namespace", None) in _COLLECTIVES


def reads_a_number(op: Any) -> bool:
    """Whether it turns its operand into a Python number, as torch does to a tensor that stands for one."""
    return op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)


def lacks_derivative(results: Sequence[torch.Tensor]) -> bool:
    """Whether they come from an op with no formula, to which autograd gives a node that only warns."""
    return any(result.grad_fn is not None and "NotImplemented" in result.grad_fn.name() for result in results)


def is_composite(op: Any) -> bool:
    """Whether it has no derivative of its own, so that autograd sees the ops inside it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), _COMPOSITE)


def inside_of(op: Any) -> Callable[..., Any] | None:
    """The function that an op is made of, if it is a composite or stands in one for a public op."""
    if op is torch.ops.aten._safe_softmax.default:
        return _safe_softmax
    return (lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)) if is_composite(op) else None


def _safe_softmax(scores: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Attention's softmax, in which a row that is all masked gives zeros."""
    masked = scores.isneginf().all(dim, keepdim=True)
    return torch.softmax(scores.masked_fill(masked, 0), dim, dtype).masked_fill(masked, 0)


@contextlib.contextmanager
def composites_whole() -> Iterator[None]:
    """No mode or transform that is open sees an op, and a new dispatch mode sees composites as they are called."""
    from torch.utils._python_dispatch import _disable_current_modes

    with unobserved(), _disable_current_modes(), below_autograd():
        yield
