"""Call one of the user's methods, and turn what torch says of its misuse into what to do about it."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives import autocast
from torchrules._rule.primitives.watching import Watcher
from torchrules._rule.reading.blame import shown_as_rule_error
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.record import Record
from torchrules._torch import functorch
from torchrules._torch.eager import autocast_active, in_dual_level

T = TypeVar("T", bound=Tensor | None)

_UNTRACEABLE = (
    "Cannot access data pointer",
    "doesn't have storage",
    "Cannot access storage",
    "Can't call numpy() on Tensor that requires grad",
    ".numpy() is not supported for tensor subclasses",
    "data-dependent",
    "DataDependent",
    "DynamicOutputShape",
    "calling .item() on a Tensor",
    "can output dynamic shape",
    "Tensor.requires_grad_()",
)
_IN_PLACE = (
    "more than one element of the written-to tensor",
    "a leaf Variable that requires grad",
    "that would mutate a captured Tensor",
)
_OUT_OF_PLACE = "Use the out-of-place op, or clone the tensor first."


@shown_as_rule_error
class Untraceable(RuleError):
    """A method does what only an opaque one may."""


def invoke(
    call: Record, method: Method, args: Sequence[Any], kwargs: dict[str, Any], watcher: Watcher | None = None
) -> Any:
    """Run the method under the autocast state that `forward` was called in."""
    function = method.function
    if call.autocast or autocast_active():
        function = autocast.under(call.autocast, function)
    try:
        if watcher is None:
            return function(*args, **kwargs)
        with watcher:
            return function(*args, **kwargs)
    except RuntimeError as error:
        explain_failure(call.definition, method, error)
        raise


def explain_failure(definition: Definition, method: Method, error: RuntimeError) -> None:
    """Raise a `RuleError` in place of `error`, if it is one with a known remedy."""
    said = f"{type(error).__name__}: {error}"
    if isinstance(error, RuleError):
        return
    kind = RuleError
    if any(sign in said for sign in _IN_PLACE):
        problem, fix = "changes a tensor in place that it must not change.", _OUT_OF_PLACE
    elif "vmap: inplace arithmetic" in said:
        problem = "writes batched values in place into a tensor that is the same for the whole batch."
        fix = "Use the out-of-place op, or make that tensor from a batched one, as in `grad.new_zeros(x.shape)`."
    elif "appears to not have been used in the graph" in said and method.name != "forward":
        problem = "asks autograd for a gradient that it has no graph for. Residuals lose their history."
        fix = "Build that graph in the derivative, with torchrules.vjp."
    elif any(sign in said for sign in _UNTRACEABLE) and not method.opaque:
        kind = Untraceable
        problem = "does something that this mode cannot follow, such as using NumPy or branching on a value."
        fix = f"Decorate `{method.name}` with @torchrules.opaque, or write it in torch ops alone."
    else:
        return
    explained = kind(f"{definition.name}.{method.name} {problem}\n{fix}")
    raise explained.with_traceback(error.__traceback__) from error


def shielded(method: Method, tensors: Sequence[T]) -> Sequence[T]:
    """Copies, for a method whose changes in place could not be detected. Raw device kernels are trusted."""
    if not method.may_write_unseen:
        return tensors
    everywhere = "data" in method.reach.names
    return [t.clone() if t is not None and (everywhere or t.is_cpu) else t for t in tensors]  # type: ignore[misc]


def independent(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Aliases of which autograd takes partial derivatives, though one was computed from another, or is it."""
    if not (torch.is_grad_enabled() or functorch.depth() or in_dual_level()):
        return [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    with torch.enable_grad():
        return [t.view_as(t) if t.requires_grad and t.layout == torch.strided else t for t in tensors]


def first_difference(before: Sequence[int], after: Sequence[int]) -> int:
    return next(at for at, old in enumerate(before) if after[at] != old)


def changed_in_place(definition: Definition, method: Method, name: str) -> RuleError:
    return definition.error(
        method, f"changed `{name}` in place, which other code still needs.", _OUT_OF_PLACE
    )
