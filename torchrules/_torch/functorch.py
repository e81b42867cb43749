"""The stack of torch.func transforms, and the wrappers that tie a tensor to one level of it.

`autograd.Function` reaches this stack through a layer that makes a class and walks several pytrees
on every call. Going to the stack directly is what makes a rule cheap under torch.func.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch as _c

from torchrules._torch.saved_hooks import hide_hooks

T = TypeVar("T")

_C: Any = _c  # Its stubs lack half of these names.

VMAP = _C.TransformType.Vmap
GRAD = _C.TransformType.Grad
JVP = _C.TransformType.Jvp

#: The innermost transform, or None. It has `key()` and `level()`.
innermost = _C.peek_interpreter_stack
#: Whether there is one, as `autograd.Function` asks.
is_transforming = torch._C._are_functorch_transforms_active
depth = _C.get_dynamic_layer_stack_depth
step_out = _C.pop_dynamic_layer_stack
step_in = _C.push_dynamic_layer_stack

#: -1 for a plain tensor, -2 for a wrapper whose transform has ended.
level_of = _C.maybe_get_level
unwrap = _C.get_unwrapped
unwrap_if_dead = _C.unwrap_if_dead
is_batched = _C.is_batchedtensor
is_legacy_batched = _C.is_legacy_batchedtensor

_DEEPEST_LEGACY = 8

#: (tensor, level) -> (tensor, batch dimension or None)
unbatch = _C._unwrap_batched
#: (tensor, batch dimension, level)
batch = _C._add_batch_dim
#: (size, randomness) -> level
enter_vmap = _C._vmap_increment_nesting
exit_vmap = _C._vmap_decrement_nesting

#: (tensor, level), for both directions of differentiation.
track = _C._wrap_for_grad
untrack = _C._unwrap_for_grad

_RANDOMNESS = {
    _C.RandomnessType.Error: "error",
    _C.RandomnessType.Same: "same",
    _C.RandomnessType.Different: "different",
}


def vmap_settings(transform: Any) -> tuple[int, str]:
    """The batch size and the `randomness=` of a vmap."""
    vmap = _C.CVmapInterpreterPtr(transform)
    return vmap.batchSize(), _RANDOMNESS[vmap.randomness()]


def grad_was_enabled(transform: Any) -> bool:
    """Whether grad mode was on outside a reverse-mode transform."""
    return bool(_C.CGradInterpreterPtr(transform).prevGradMode())


def attach_at_level(attach: Callable[..., T], *args: Any) -> T:
    """Make a graph node at the innermost level alone, which torch otherwise forbids."""
    allowed = _C.get_single_level_autograd_function_allowed()
    _C.set_single_level_autograd_function_allowed(True)
    try:
        return attach(*args)
    finally:
        _C.set_single_level_autograd_function_allowed(allowed)


def tangents_were_enabled(transform: Any) -> bool:
    """Whether forward mode was on outside a forward-mode transform."""
    return bool(_C.CJvpInterpreterPtr(transform).prevFwdGradMode())


def stack() -> list[Any]:
    """The open transforms, outermost first."""
    return _C.get_interpreter_stack() or []


def open_vmaps() -> list[tuple[int, str]]:
    """The level and the `randomness=` of each."""
    return [(each.level(), vmap_settings(each)[1]) for each in stack() if each.key() == VMAP]


def inside_jvp() -> bool:
    return JVP in [transform.key() for transform in stack()]


def raw(tensor: Tensor) -> Tensor:
    """The plain tensor under every wrapper."""
    while level_of(tensor) != -1:
        tensor = unwrap(tensor)
    return tensor


def without_dead_wrappers(tensor: Tensor) -> Tensor:
    """The tensor under the wrappers of transforms that have ended. Torch removes one, and fails if more are left."""
    while level_of(tensor) == -2:
        tensor = unwrap(tensor)
    return tensor


def layers(tensor: Tensor) -> list[Tensor]:
    """The tensor, then what each wrapper holds."""
    found = [tensor]
    while level_of(found[-1]) != -1:
        found.append(unwrap(found[-1]))
    return found


def is_batched_anywhere(tensor: Tensor) -> bool:
    return any(map(is_batched, layers(tensor)))


def batch_levels(tensor: Tensor) -> set[int]:
    return {level_of(layer) for layer in layers(tensor) if is_batched(layer)}


def requires_grad_anywhere(tensor: Tensor) -> bool:
    """Whether autograd, or any reverse-mode transform still running, tracks the tensor."""
    while (level := level_of(tensor)) != -1:
        if level > 0 and tensor.requires_grad:
            return True
        tensor = unwrap(tensor)
    return under_legacy_vmap(tensor).requires_grad


def escaped_its_vmap(tensor: Tensor) -> bool:
    """Whether it is batched for a vmap that has ended, so that any op on it fails."""
    if level_of(tensor) == -1:
        return False
    sizes = {each.level(): vmap_settings(each)[0] for each in stack() if each.key() == VMAP}
    return any(sizes.get(level_of(each)) != _batch_size(each) for each in layers(tensor) if is_batched(each))


def _batch_size(batched: Tensor) -> int:
    return unwrap(batched).shape[_C.maybe_get_bdim(batched)]  # type: ignore[no-any-return]


def outlived_its_transform(tensor: Tensor) -> bool:
    """Whether it belongs to the graph of a finished `torch.func.vjp`, as the tensors in a pullback do."""
    return bool(level_of(tensor) == -2 and tensor.requires_grad)


def unbatch_legacy(
    tensors: Sequence[Tensor],
) -> tuple[list[Tensor], list[int | None], Callable[[Tensor], Tensor]]:
    """Undo the older vmap, which `is_grads_batched` and `vectorize=True` still use, and say how to redo it."""
    # A device's thread is not told the level, so there the tensors must show it.
    level = _legacy_depth() or max(
        (_legacy_level(tensor) for tensor in tensors if is_legacy_batched(tensor)), default=0
    )
    dims = [0 if is_legacy_batched(tensor) else None for tensor in tensors]
    bare = [t if dim is None else torch._remove_batch_dim(t, level, 1, 0) for t, dim in zip(tensors, dims)]
    return bare, dims, lambda result: torch._add_batch_dim(result, 0, level)


def _legacy_depth() -> int:
    """How many of the older vmaps are open on this thread."""
    depth = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    return depth


def _legacy_level(tensor: Tensor) -> int:
    """The tensor's innermost legacy level. Removing one that it lacks leaves it batched, with a new dimension."""
    removed = {level: torch._remove_batch_dim(tensor, level, 1, 0) for level in range(1, _DEEPEST_LEGACY)}
    return max(
        (level for level, each in removed.items() if not is_legacy_batched(each) or len(each) != 1), default=1
    )


def any_legacy_batched(tensors: Sequence[Tensor | None]) -> bool:
    return any(each is not None and is_legacy_batched(each) for each in tensors)


def under_legacy_vmap(tensor: Tensor) -> Tensor:
    """The tensor that knows its history, which the older vmap's wrapper does not."""
    return unbatch_legacy([tensor])[0][0] if is_legacy_batched(tensor) else tensor


class Outside:
    """A block that runs outside every transform."""

    def __enter__(self) -> "Outside":
        self._layers = [step_out() for _ in range(depth())]
        return self

    def climb(self) -> Iterator[tuple[int, Any]]:
        """Step into the transforms again one by one, giving each one's level and kind. Plain autograd comes first."""
        yield 0, None
        while self._layers:
            step_in(self._layers.pop())
            yield innermost().level(), innermost().key()

    def __exit__(self, *error: object) -> None:
        for layer in reversed(self._layers):
            step_in(layer)


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """A block in which each vmap that forbids draws, the older one too, gives all its examples the same."""
    legacy = _legacy_depth()
    for _ in range(legacy):
        torch._C._vmapmode_decrement_nesting()
    layers = [(each, step_out()) for each in reversed(stack())][::-1]
    try:
        with contextlib.ExitStack() as inside:
            for transform, layer in layers:
                if transform.key() == VMAP and (settings := vmap_settings(transform))[1] == "error":
                    enter_vmap(settings[0], "same")
                    inside.callback(exit_vmap)
                else:
                    step_in(layer)
                    inside.callback(step_out)
            yield
    finally:
        for _, layer in layers:
            step_in(layer)
        for _ in range(legacy):
            torch._C._vmapmode_increment_nesting()


class AtLevelOf:
    """A stack whose innermost transform is at the level of a tensor's wrapper, so that ops accept it.

    Transforms that have been stepped out of are stood in for.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._wrappers = {level_of(layer): layer for layer in layers(tensor)}
        self._top = max(level_of(tensor), 0)

    def __enter__(self) -> None:
        self._inner = [step_out() for _ in range(depth() - self._top)]
        self._is_vmap = []
        for level in range(depth() + 1, self._top + 1):
            wrapper = self._wrappers.get(level)
            self._is_vmap.append(wrapper is None or is_batched(wrapper))
            if not self._is_vmap[-1]:
                _C._jvp_increment_nesting()
            else:
                enter_vmap(1 if wrapper is None else _batch_size(wrapper), "error")

    def __exit__(self, *error: object) -> None:
        for is_vmap in reversed(self._is_vmap):
            exit_vmap() if is_vmap else _C._jvp_decrement_nesting()
        for layer in reversed(self._inner):
            step_in(layer)


def is_stifled() -> bool:
    """Whether a transform would give zeros here, as torch 2.10's do in inference mode."""
    if not torch.is_inference_mode_enabled():
        return False
    _C._grad_increment_nesting()
    is_still_on = torch.is_inference_mode_enabled()
    _C._grad_decrement_nesting()
    return is_still_on


def outside_inference_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.inference_mode(False), torch.no_grad():
        return function(*args, **kwargs)


class ReverseLevel:
    """A reverse-mode transform of our own. Unlike `torch.func.vjp`, it works under saved-tensor hooks."""

    def __enter__(self) -> "ReverseLevel":
        self.level: int = _C._grad_increment_nesting()
        self._grad_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        # A checkpoint must not count what is saved at this level.
        self._hooks_hidden = hide_hooks(True)
        return self

    def __exit__(self, *error: object) -> None:
        hide_hooks(self._hooks_hidden)
        torch.set_grad_enabled(self._grad_enabled)
        _C._grad_decrement_nesting()

    def variable(self, value: Tensor) -> Tensor:
        allowed = _C.get_inplace_requires_grad_allowed()
        _C.set_inplace_requires_grad_allowed(True)
        try:
            return track(value, self.level).requires_grad_()  # type: ignore[no-any-return]
        finally:
            _C.set_inplace_requires_grad_allowed(allowed)

    def tracks(self, tensor: Tensor) -> bool:
        """Whether the tensor was computed from this level's variables."""
        while (level := level_of(tensor)) > self.level or level == -2:
            tensor = unwrap(tensor)
        return bool(level == self.level and tensor.requires_grad)
