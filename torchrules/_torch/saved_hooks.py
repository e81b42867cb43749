"""The stack of saved-tensor hooks, on which checkpoint and offloading are built."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

_autograd: Any = torch._C._autograd

#: Sets whether the hooks are passed over, as they are "while tracing". Returns the setting that it replaces.
hide_hooks = _autograd._saved_tensors_hooks_set_tracing
#: The innermost (pack, unpack) pair, or `None`.
top_hooks = functools.partial(_autograd._top_saved_tensors_default_hooks, True)


def is_checkpointing() -> bool:
    """Whether a tensor saved now goes to a checkpoint, in its first run or its recomputation."""
    top = top_hooks()
    return top is not None and getattr(top[0], "__module__", None) == "torch.utils.checkpoint"


@contextlib.contextmanager
def set_aside() -> Iterator[list[tuple[Any, Any]]]:
    """Run without the hooks, which torch.func refuses. Yields the (pack, unpack) pairs, innermost first."""
    hooks = []
    while (top := top_hooks()) is not None:
        hooks.append(top)
        _autograd._pop_saved_tensors_default_hooks()
    try:
        yield hooks
    finally:
        for pair in reversed(hooks):
            _autograd._push_saved_tensors_default_hooks(*pair)
