"""What a node loses when its saved tensors pass through hooks, as under a checkpoint or `save_on_cpu`.

It gets copies of its weights, and torch leaves out the check that a tensor has not been changed in place. The node
that uses a recomputed tensor is not the one that saved it, so for that check the two meet here, by the tensor's memory.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from torchrules._errors import RuleError
from torchrules._torch import eager
from torchrules._torch.compiler import tracing
from torchrules._torch.functorch import level_of
from torchrules._torch.probes import memory_of, unobserved
from torchrules._torch.replays import backward_pass

#: By backward pass and the id of some memory, the version that it had at each save. Nodes run in the reverse order.
versions: dict[int, dict[int, list[tuple[weakref.ref[UntypedStorage], int]]]] = {}


def note_saved(ctx: Any, dirty: Sequence[Tensor] = ()) -> None:
    """Note the weights that a rule saves; and all the versions but of `dirty`, if a checkpoint is recomputing it."""
    if tracing():
        return
    with unobserved():
        weights = [(at, each, eager.version(each)) for at, each in enumerate(ctx.to_save) if _is_weight(each)]
    if weights:
        ctx.weights = weights
    if (current := backward_pass()) == -1:
        return
    if current not in versions:
        versions[current] = {}
        eager.after_backward_pass(functools.partial(versions.pop, current))
    for tensor, memory in _with_memory([t for t in ctx.to_save if not any(t is each for each in dirty)]):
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


def with_own_weights(ctx: Any, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    """The saved tensors, with each weight that is unchanged in place of its copy, which lacks its class and `.grad`."""
    own = {at: each for at, each, version in getattr(ctx, "weights", ()) if eager.version(each) == version}
    return [own.get(at, each) for at, each in enumerate(saved)] if own else saved


def _is_weight(tensor: Tensor | None) -> bool:
    """Whether it is a parameter or a trainable leaf, which outlives the node anyway."""
    if tensor is None or level_of(tensor) != -1 or eager.only_claims_history(tensor):
        return False
    return isinstance(tensor, Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _with_memory(tensors: Sequence[Tensor]) -> list[tuple[Tensor, UntypedStorage]]:
    with unobserved():
        pairs = [(each, memory_of(each)) for each in tensors if each is not None]
        return [(each, memory) for each, memory in pairs if memory is not None and not each.is_inference()]
