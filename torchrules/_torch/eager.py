"""What a rule needs of eager autograd and cannot get from its public interface."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from torchrules._torch.compiler import dispatch_modes
from torchrules._torch.functorch import (
    GRAD,
    JVP,
    AtLevelOf,
    grad_was_enabled,
    is_batched,
    is_legacy_batched,
    layers,
    level_of,
    requires_grad_anywhere,
    stack,
    tangents_were_enabled,
    under_legacy_vmap,
    unwrap,
)

_C: Any = torch._C
#: The class of a handle on the one engine, by which Dynamo knows it. No tool has patched our own.
Engine: Any = _C._ImperativeEngine
_engine = Engine()

#: The module behind `torch.func`'s derivatives.
FUNC_MODULE: Any = eager_transforms
shares_storage = _C._is_alias_of
#: The same for all that share memory. It is quicker than `shares_storage`, but raises for a tensor that has none.
storage_id = _C._storage_id
_any_autocast = _C._is_any_autocast_enabled
_assert_async = torch._assert_async
#: CUDA takes no longer message.
_MOST_ASSERTED_BYTES = 254


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail on the device when it gets there, with the start of the message, and read nothing back."""
    _assert_async(condition, message.encode()[:_MOST_ASSERTED_BYTES].decode(errors="ignore"))


def any_autocast_with_mps() -> bool:
    """Whether autocast is on for any device, MPS included, which torch's own test leaves out."""
    return _any_autocast() or torch.is_autocast_enabled("mps")


autocast_active = any_autocast_with_mps if torch.backends.mps.is_built() else _any_autocast
function_mode_active = _C._is_torch_function_mode_enabled
#: False where no tensor subclass is offered an op, as inside the default `__torch_function__`.
subclasses_dispatch = _C._is_torch_function_enabled
#: A block in which they are.
subclasses_dispatching = _C._EnableTorchFunction
#: It hands out a tensor's memory, and no mode sees it.
to_dlpack = _C._to_dlpack
jit_tracing = _C._is_tracing
tangents_enabled = _C._is_fwd_grad_enabled
set_tangents_enabled = _C._set_fwd_grad_enabled
#: The same for a block.
tangents_set_to = forward_ad._set_fwd_grad_enabled

#: False for any transform's wrapper, live or dead, and for a sparse tensor.
has_storage = _C._has_storage
#: For generated code, where a call would cost too much.
VERSION, IS_VIEW, IN_DUAL_LEVEL = "{}._version", "{}._base is not None", "forward_ad._current_level >= 0"
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
#: Unlike the public class of this name, it costs no Python.
set_grad_enabled = _C._set_grad_enabled

#: The base of `autograd.Function`, which acts at the innermost level only and knows nothing of torch.func.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction


def node_maker(name: str, members: dict[str, Any]) -> Callable[..., Any]:
    """The `apply` of a new Function, with no Python of torch's around its forward or its backward."""
    function: Any = type(name, (SingleLevelFunction,), members)
    node = function._backward_cls
    backward = function.backward

    def key_for_compiled_autograd(ctx: Any) -> tuple[int]:
        if function.backward is backward:  # Dynamo must not trace it, since it checks real tensors.
            function.backward = staticmethod(torch.compiler.disable(backward))
        return (ctx._autograd_function_id,)

    # With a slot for what the fast path records, most nodes never need a `__dict__`.
    own = {"__slots__": ("facts",), "__module__": node.__module__, "apply": backward}
    own["_compiled_autograd_key"] = key_for_compiled_autograd
    function._backward_cls = type(node.__name__, (node,), own)
    return vars(_C._FunctionBase)["apply"].__get__(None, function)  # type: ignore[no-any-return]


def gradients_of(output: Tensor, cotangent: Tensor, leaves: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """`autograd.grad` without its checks, for a cotangent that is known to fit."""
    return _engine.run_backward((output,), (cotangent,), False, False, leaves, True, False)  # type: ignore[no-any-return]


def after_backward_pass(action: Callable[[], object]) -> None:
    """Call `action` once the backward pass that is running is over, even if it fails and so runs no callback."""

    def held_by_the_pass() -> None:
        return None

    weakref.finalize(held_by_the_pass, action)
    _engine.queue_callback(held_by_the_pass)


def versions(tensors: Iterable[Tensor | None]) -> list[int]:
    """The count of changes in place to each tensor. An inference tensor keeps none, and gives 0."""
    counts = []
    for tensor in tensors:
        while tensor is not None and level_of(tensor) != -1:
            tensor = unwrap(tensor)
        if tensor is not None and is_legacy_batched(tensor):
            tensor = under_legacy_vmap(tensor)
        counts.append(0 if tensor is None or tensor.is_inference() else tensor._version)
    return counts


def version(tensor: Tensor) -> int:
    return versions([tensor])[0]


def dense(tensor: Tensor) -> Tensor:
    """`to_dense`, which torch 2.16 cannot do for a batched tensor that is dense already."""
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


#: Makes each of two Python objects stand for the tensor that the other did.
swap_contents = _C._swap_tensor_impl


def moved_out_of(tensor: Tensor) -> Tensor:
    """A new Python object for this very tensor. The old one is left empty."""
    swap_contents(tensor, moved := torch.empty(0, device="cpu"))
    return moved


def count_change(tensor: Tensor) -> None:
    """Have torch count a change in place that it did not see."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


#: False only inside a backward pass that frees what was saved.
graph_is_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


#: True in a backward pass that fills every `.grad`, and false in one that was given its `inputs`.
fills_every_grad: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def fills_absent_gradient(frame: FrameType) -> bool:
    """Whether zeros that this frame makes stand for a gradient that `torch.func` did not get."""
    return frame.f_globals is vars(eager_transforms)


def grad_mode_block(frame: FrameType | None) -> tuple[object, bool] | None:
    """The context manager that is setting grad mode in this frame, if one is, and whether it is being entered."""
    found = None
    while frame is not None and frame.f_globals is vars(torch.autograd.grad_mode):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            found = frame.f_locals["self"], frame.f_code.co_name == "__enter__"
        frame = frame.f_back
    return found


def hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """The tables of hooks that autograd calls with a leaf's gradient. It reads them each time."""
    return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_dual_level() -> bool:
    """Whether a dual level is open, even one that Python has not been told of. Torch shows that only by failing."""
    try:
        _C._exit_dual_level(level=_C._enter_dual_level())
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def dual_level_restored() -> Iterator[None]:
    """Tell Python of the dual level that a compiled graph has opened in C++ alone."""
    before = forward_ad._current_level
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = before


@contextlib.contextmanager
def dual_level_shared() -> Iterator[None]:
    """Have `torch.func.jvp` use the dual level that is open, since it cannot open a second."""
    is_open = in_dual_level()
    eager_transforms.JVP_NESTING += is_open
    try:
        yield
    finally:
        eager_transforms.JVP_NESTING -= is_open


def split_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """`forward_ad.unpack_dual`, which leaves a tensor without a tangent as it is."""
    # These have none, and torch may assert if asked.
    if torch.is_inference_mode_enabled() or (tensor.is_inference() and level_of(tensor) == -1):
        return tensor, None
    if tensor.layout not in (torch.strided, torch.jagged):
        return tensor, None
    primal, tangent = torch._unpack_dual(tensor, 0)
    return (tensor, None) if tangent is None else (primal, tangent)


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    return torch._make_dual(primal, tangent, 0)


def tangent_levels(tensor: Tensor) -> list[int]:
    """The levels at which forward mode tracks the tensor, even those that have been stepped out of."""
    if not in_dual_level():
        return []
    found = []
    with tangents_set_to(True):
        for layer in layers(tensor):
            if is_batched(layer) or level_of(layer) == -2 or is_legacy_batched(layer):
                continue
            # A wrapper can be asked only under a stack that reaches its level.
            with AtLevelOf(layer):
                if split_dual(layer)[1] is not None:
                    found.append(max(level_of(layer), 0))
    return found


def is_recording(level: int, is_forward: bool) -> bool:
    """Whether an op that runs now is recorded at this level, 0 being plain autograd, in this direction."""
    if is_forward:
        inner = [each for each in stack() if each.level() > level and each.key() == JVP]
        return bool(tangents_enabled()) and all(map(tangents_were_enabled, inner))
    inner = [each for each in stack() if each.level() > level and each.key() == GRAD]
    return torch.is_grad_enabled() and all(map(grad_was_enabled, inner))


def is_tracked(tensor: Tensor, grad_enabled: bool = True) -> bool:
    """Whether the tensor is being differentiated, in either direction and at any level."""
    return (grad_enabled and requires_grad_anywhere(tensor)) or bool(tangent_levels(tensor))


def only_claims_history(tensor: Tensor) -> bool:
    """Whether it is a view that was made with grad mode off, which says that it requires grad and is not followed."""
    return tensor.is_leaf and level_of(tensor) == -1 and view_base(tensor) is not None


def is_zero_placeholder(tensor: Tensor) -> bool:
    """Whether it stands for zeros and has no memory."""
    return tensor._is_zerotensor()


def plain(tensor: Tensor) -> Tensor:
    """The tensor detached, with real memory that holds its values, as NumPy and raw kernels expect."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().resolve_conj().resolve_neg()


def copy_on_write(tensor: Tensor, owner: Tensor) -> Tensor:
    """A copy of a tensor that lives in the memory of `owner`.

    Whichever is written to first moves to a new address. So the copy is made at once wherever something may know the
    old one: NumPy, another process, a parameter's optimizer, or a device's streams and graphs. Torch cannot
    `resize_` such memory, but refuses that anyway for a tensor that requires grad.
    """
    is_plain = type(tensor) is Tensor and tensor.is_cpu and has_storage(tensor) and not dispatch_modes()
    is_parameter = any(isinstance(each, torch.nn.Parameter) for each in (owner, view_base(owner)))
    if not is_plain or is_parameter or not owner.requires_grad:
        return tensor.clone()
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared() or tensor.is_nested or _may_overlap(tensor):
        return tensor.clone()
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Its memory comes from another allocator.
        return tensor.clone()


def _may_overlap(tensor: Tensor) -> bool:
    """Whether two of its elements may have one address, so that it could not be changed in place."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
