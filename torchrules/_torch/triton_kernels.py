"""Which of its tensors a Triton kernel may write to, by the analysis that `torch.compile` trusts."""

import functools
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from torchrules._torch.replays import frames


def only_reads(tensor: Tensor) -> bool:
    """Whether this thread is launching a kernel with this tensor, and the kernel is proved not to write to it."""
    jit = sys.modules.get("triton.runtime.jit")
    launch = jit and next((each for each in frames() if each.f_code is jit.JITFunction.run.__code__), None)
    if not launch:
        return False
    known = launch.f_locals
    kernel, given = known["self"], {**dict(zip(known["self"].arg_names, known["args"])), **known["kwargs"]}
    names = [name for name, value in given.items() if value is tensor]
    try:
        form = tuple(
            _form_of(given.get(each.name, each.default), each.is_constexpr) for each in kernel.params
        )
        return bool(names) and _read_only(kernel, form).issuperset(names)
    except TypeError:
        return False


def _form_of(value: Any, is_constant: bool) -> tuple[type, Any]:
    """What of an argument decides the kernel's code. Triton compiles an integer as a constant if it is 1."""
    if isinstance(value, Tensor):
        return Tensor, value.dtype
    if is_constant or value is None or isinstance(value, bool):
        return type(value), value
    if isinstance(value, int | float):
        return type(value), type(value)(1 if value == 1 else 2)
    raise TypeError  # A descriptor or a tuple may hold the same memory again.


@functools.lru_cache(maxsize=1024)
def _read_only(kernel: Any, form: tuple[tuple[type, Any], ...]) -> frozenset[str]:
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    blanks = {
        name: torch.empty(2, dtype=value, device="cpu") if cls is Tensor else value
        for name, (cls, value) in zip(kernel.arg_names, form)
    }
    # Where the analysis fails, it takes every tensor for written, and logs a traceback.
    log = logging.getLogger("torch._dynamo")
    was_disabled, log.disabled = log.disabled, True
    try:
        if hasattr(wrap, "identify_mutated_tensors"):  # Its name in torch 2.10.
            return frozenset(blanks).difference(wrap.identify_mutated_tensors(kernel, blanks, {}))
        accesses = wrap.identify_accessed_tensors(kernel, blanks, {})
        return frozenset(blanks).difference(each.name for each in accesses.read_writes.writes)
    finally:
        log.disabled = was_disabled
