"""Seeing the ops that reach torch's dispatcher from C++, where no torch function mode sees them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchrules._torch.compiler import below_autograd, modes_set_aside
from torchrules._torch.probes import unobserved

OpOverload = torch._ops.OpOverload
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
    return _has_kernel(op, _COMPOSITE)


def _has_kernel(op: Any, key: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), key)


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
    """Hide ops from every open mode and transform, so that a new dispatch mode sees composites as called."""
    with unobserved(), modes_set_aside(), below_autograd():
        yield


@contextlib.contextmanager
def writes_simulated() -> Iterator[list[torch.Tensor]]:
    """Keep a fake mode from really writing to real tensors, and list what is written to, even through a view."""
    written: list[torch.Tensor] = []
    bases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    mode: Any = active_fake_mode()

    def base_of(tensor: torch.Tensor) -> torch.Tensor:
        return bases.get(id(tensor), (tensor, tensor))[1]

    def faked(tensor: torch.Tensor) -> Any:
        return tensor if mode.is_our_fake(tensor) else mode.from_tensor(tensor, static_shapes=True)

    def handle(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        given = {**dict(zip((each.name for each in op._schema.arguments), args)), **kwargs}
        outs = [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        if outs:
            written.extend(base_of(each) for each in tree_leaves(outs) if each is not None)
            args, kwargs = tree_map_only(torch.Tensor, faked, (args, kwargs))
        result = op(*args, **kwargs)
        bases.update({id(view): (view, base_of(args[0])) for view in tree_leaves(result) if op.is_view})
        return result

    with Dispatched(handle):
        yield written


def constants_spelt_out() -> Dispatched:
    """A mode that makes each real tensor anew from ops, since lowering cannot give a program a constant."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def spelt(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or torch._is_functional_tensor(tensor):
            return tensor
        if id(tensor) not in made:
            with composites_whole():
                values = tensor.flatten().tolist()
            full = functools.partial(torch.full, dtype=tensor.dtype, device=tensor.device)
            flat = torch.cat([full((1,), value) for value in values] or [full((0,), 0)])
            made[id(tensor)] = tensor, flat.reshape(tensor.shape)
        return made[id(tensor)][1]

    def handle(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, spelt, (args, kwargs))
        return args[0] if op is torch.ops.aten.lift_fresh.default else op(*args, **kwargs)

    return Dispatched(handle)


def as_autocast_passes(
    op: Any, args: Any, kwargs: dict[str, Any], device: str, dtype: torch.dtype
) -> tuple[Any, Any, Any] | None:
    """The call that this autocast would make of one on meta tensors, if it has a policy for the op."""
    if not _has_kernel(op, "Autocast" + torch._C._dispatch_key_for_device(device)):
        return None
    calls = []

    def handle(inner: Any, own_args: Any, own_kwargs: dict[str, Any]) -> Any:
        if inner.overloadpacket in (torch.ops.aten.to, torch.ops.aten._to_copy):
            return inner(*own_args, **own_kwargs)
        calls.append((inner, own_args, own_kwargs))
        raise StopIteration

    with composites_whole(), contextlib.suppress(StopIteration):
        empty = tree_map_only(
            torch.Tensor, lambda t: torch.empty(0, dtype=t.dtype, device=device), (args, kwargs)
        )
        with torch.autocast(device, dtype), Dispatched(handle):
            op(*empty[0], **empty[1])
    inner, *arguments = calls[0]
    tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
    return inner, *tree_map_only(torch.Tensor, lambda cast: next(tensors).to(cast.dtype), arguments)
