"""Autograd's check that a saved tensor has not been changed in place, which torch leaves out under a checkpoint.

The node that uses a recomputed tensor is not the one that saved it, so the two meet here, by the tensor's memory.
"""

import functools
import weakref
from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from torchrules._errors import RuleError
from torchrules._torch import eager
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import memory_of, unobserved
from torchrules._torch.replays import backward_pass

#: By backward pass and the id of some memory, the version that it had at each save. Nodes run in the reverse order.
versions: dict[int, dict[int, list[tuple[weakref.ref[UntypedStorage], int]]]] = {}


def note_saved(saved: Sequence[Tensor]) -> None:
    """Note the versions of the tensors that a rule saves, if a checkpoint is recomputing it."""
    if (current := backward_pass()) == -1 or tracing():
        return
    if current not in versions:
        versions[current] = {}
        eager.after_backward_pass(functools.partial(versions.pop, current))
    for tensor, memory in _with_memory(saved):
        versions[current].setdefault(id(memory), []).append((weakref.ref(memory), eager.version(tensor)))


def check_saved(name: str, saved: Sequence[Tensor]) -> None:
    """Raise if the recomputation went on to change a tensor that this node is about to use."""
    if (noted := versions.get(backward_pass())) is None:
        return
    for tensor, memory in _with_memory(saved):
        owner, version = entries.pop() if (entries := noted.get(id(memory))) else (None, None)
        if owner and owner() is memory and version != eager.version(tensor):
            raise RuleError(
                f"The derivative of {name} needs a tensor that is changed in place later in the same checkpoint.\n"
                "Use the out-of-place op there, or change a clone."
            )


def _with_memory(tensors: Sequence[Tensor]) -> list[tuple[Tensor, UntypedStorage]]:
    with unobserved():
        pairs = [(each, memory_of(each)) for each in tensors if each is not None]
        return [(each, memory) for each, memory in pairs if memory is not None and not each.is_inference()]
