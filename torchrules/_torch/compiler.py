"""Tracers: whether one is running, and how an op of ours behaves under one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import fake_tensor_tls

_C: Any = torch._C
_FAKE = _C._TorchDispatchModeKey.FAKE
_PROXY = _C._TorchDispatchModeKey.PROXY

#: Where an op is seen before any torch.func transform has taken it apart.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def tracing() -> bool:
    """Whether ops are being recorded or faked, so that only an op of ours can run Python later."""
    return _C._get_dispatch_mode(_FAKE) is not None or _C._get_dispatch_mode(_PROXY) is not None


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return _C._AutoDispatchBelowAutograd()  # type: ignore[no-any-return]


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Inside an op's kernel autograd is switched off. The user's code may want it for its own ends."""
    keys = _C.DispatchKey
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in (
        keys.AutogradFunctionality,
        keys.AutogradOther,
        keys.AutogradNestedTensor,
        keys.ADInplaceOrView,
    ):
        excluded = excluded.remove(key)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        yield


@contextlib.contextmanager
def real_tensors_allowed() -> Iterator[None]:
    """Let traced code use a constant tensor that it captured. The tracer stores it in the graph."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def unread_values_ignored() -> contextlib.AbstractContextManager[Any]:
    """Dynamo wants every `.item()` to show in a node's result. Ours are traced again later, op by op."""
    mode = _C._get_dispatch_mode(_FAKE)
    if mode is None or mode.shape_env is None or _C._get_dispatch_mode(_PROXY) is not None:
        return contextlib.nullcontext()
    return mode.shape_env.ignore_fresh_unbacked_symbols()  # type: ignore[no-any-return]
