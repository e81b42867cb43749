"""`assert_gradients`, and the hooks that record for it."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from torchrules._structures.dtypes import is_inexact
from torchrules._torch.frames import never_compile
from torchrules._torch.probes import active_transforms, unobserved
from torchrules.diagnostics._model import Report
from torchrules.diagnostics._report.phrases import name_some
from torchrules.diagnostics._session import Session
from torchrules.testing._assertion import Assertion, explained

__tracebackhide__ = __unittest = True

Holder = nn.Module | torch.Tensor


def assert_gradients(*modules_or_tensors: Holder | Iterable[Any]) -> Assertion["_ReceivedGradients"]:
    """Assert that every trainable tensor receives a finite gradient in the block or the decorated test.

    A gradient left from an earlier backward pass does not count, and one cleared inside the block does.
    """
    if not modules_or_tensors:
        raise TypeError("assert_gradients needs at least one module or tensor")
    holders = [
        holder
        for position, argument in enumerate(modules_or_tensors, 1)
        for holder in _holders(argument, f"argument {position}")
    ]
    return Assertion(lambda: _ReceivedGradients(holders), _ReceivedGradients.complaint)


class _ReceivedGradients:
    """Hooks that note, for each tensor, whether the gradients that reached it were finite."""

    def __init__(self, holders: Sequence[tuple[str, Holder]]) -> None:
        self._holders = holders
        self._session = Session(trace_all=True)
        self._handles: list[RemovableHandle] = []
        #: By id, as `==` on tensors compares elements. The tensors are held, so that ids stay theirs.
        self._hooked: dict[int, torch.Tensor] = {}
        self._had_gradient: set[int] = set()
        #: Kept on the device, so that backward waits for nothing.
        self._finite: dict[int, torch.Tensor] = {}

    def start(self) -> None:
        with unobserved():
            self._had_gradient = {id(tensor) for _, tensor in self._tensors() if _stored(tensor) is not None}
            self._hook_new_tensors()
        for _, holder in self._holders:
            for module in holder.modules() if isinstance(holder, nn.Module) else ():
                if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                    self._handles.append(module.register_forward_pre_hook(self._hook_new_tensors))
        self._session.start()

    def stop(self, error: BaseException | None) -> Report:
        for handle in self._handles:
            handle.remove()
        return self._session.stop(error)

    def complaint(self) -> str | None:
        with unobserved():
            trainable = {
                id(tensor): (name, tensor) for name, tensor in self._tensors() if tensor.requires_grad
            }
            if not trainable:
                return "Nothing given to assert_gradients requires grad, so there is nothing to assert."
            verdicts = [(name, tensor, self._was_finite(tensor)) for name, tensor in trainable.values()]
        failed = [(name, tensor, finite) for name, tensor, finite in verdicts if not finite]
        if not failed:
            return None
        faults = {None: "received no gradient", False: "received a gradient that is not finite"}
        headlines = [
            f"{name_some(names)} {fault} ({len(names)} of {len(trainable)} trainable tensors)."
            for outcome, fault in faults.items()
            if (names := [name for name, _, finite in failed if finite is outcome])
        ]
        causes = self._session.why_no_gradient([tensor for _, tensor, _ in failed])
        # The headline names the tensors, which the doctor cannot if none of them was used.
        causes = [replace(cause, subjects=[]) if cause.code == "no-backward" else cause for cause in causes]
        return explained("\n".join(headlines), causes)

    def _was_finite(self, tensor: torch.Tensor) -> bool | None:
        checks = [self._finite[id(tensor)]] if id(tensor) in self._finite else []
        # Sharded training and `torch.func` loops assign `.grad` themselves, and no hook runs. And a later
        # hook, or the sum of finite gradients, may spoil what ours saw.
        if id(tensor) not in self._had_gradient and (stored := _stored(tensor)) is not None:
            checks.append(_all_finite(stored))
        return all(checks) if checks else None

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        kinds = Counter(type(holder).__name__ for _, holder in self._holders)
        for name, holder in self._holders:
            if isinstance(holder, nn.Module):
                kind = type(holder).__name__
                yield from holder.named_parameters(prefix=kind if kinds[kind] == 1 else f"({name})")
            else:
                yield name, holder

    def _hook_new_tensors(self, *_: object) -> None:
        for _name, tensor in self._tensors():
            if id(tensor) not in self._hooked and _could_be_trained(tensor):
                self._hooked[id(tensor)] = tensor
                hook = unserializable_hook(functools.partial(self._arrived, id(tensor)))
                self._handles.append(_hook(tensor, hook))

    def _arrived(self, key: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with unobserved():
                self._finite[key] = _all_finite(gradient) & self._finite.get(key, True)


never_compile(_ReceivedGradients._arrived, nor_callees=True)


def _could_be_trained(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    # The block may unfreeze it. Subclasses, such as quantised weights, might refuse that, as transforms do.
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and not tensor.is_inference()
    return tensor.requires_grad or (is_plain and is_inexact(tensor) and not active_transforms())


def _hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
    """Register the hook, even on a frozen tensor. Torch refuses that, but keeps a hook that is already there."""
    if tensor.requires_grad:
        return cast(RemovableHandle, tensor.register_hook(hook))
    with unobserved():
        handle = _hook(tensor.requires_grad_(True), hook)
        tensor.requires_grad_(False)
    return handle


def _all_finite(gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.detach()
    if gradient.layout != torch.strided:
        gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
    return gradient.isfinite().all()


def _stored(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if not nn.parameter.is_lazy(tensor) and tensor.is_leaf else None


def _holders(value: object, name: str) -> Iterator[tuple[str, Holder]]:
    if isinstance(value, nn.Module | torch.Tensor):
        yield name, value
    elif isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        yield from _holders(value[1], value[0])  # An item of `named_parameters()`.
    elif isinstance(value, Iterable) and not isinstance(value, str | type):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _holders(item, f"{name}[{key!r}]")
    else:
        shown = repr(value) if "\n" not in repr(value) else f"of type {type(value).__name__}"
        raise TypeError(f"assert_gradients takes modules and tensors, but {name} is {shown}")
