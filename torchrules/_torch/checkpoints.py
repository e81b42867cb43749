"""What `torch.utils.checkpoint` saves in a forward pass, and what it recomputes in its place."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import checkpoint

from torchrules._torch.replays import CheckpointFrame

#: Runs at the start of each checkpoint that is not reentrant.
NEW_FRAME = CheckpointFrame, "__init__"


def follow_frame(
    frame: Any, saved: Callable[[int, Tensor], None], recomputed: Callable[[dict[int, Tensor]], None]
) -> None:
    """Have `saved` told of each tensor that is saved, and `recomputed` of all that stand in for them, by position."""
    describe, own = frame.metadata_fn, weakref.ref(frame)
    checking: list[bool] = []

    def describe_saved(tensor: Tensor) -> Any:
        if not checking and (frame := own()):
            saved(len(frame.x_metadatas), tensor)
        return describe(tensor)

    def check(group: Any) -> None:
        frame: Any = own()
        holders = ((at, holder) for at, weak in enumerate(frame.weak_holders) if (holder := weak()))
        handles = {at: holder.handles.get(group) for at, holder in holders}
        again = frame.recomputed[group]
        recomputed({at: again[handle] for at, handle in handles.items() if handle and handle in again})
        checking.append(True)
        try:
            CheckpointFrame.check_recomputed_tensors_match(frame, group)
        finally:
            checking.pop()

    if describe is not None:
        frame.metadata_fn, frame.check_recomputed_tensors_match = describe_saved, check


def frame_restores_rng(frame: Any) -> bool:
    function = frame.recompute_fn
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    return "preserve_rng_state" not in cells or bool(cells["preserve_rng_state"].cell_contents)


def is_reentrant(function: type | None) -> bool:
    return function is checkpoint.CheckpointFunction


def follow_node(node: Any, recomputed: Callable[[Any], None]) -> bool:
    """Have `recomputed` told what a reentrant checkpoint returns in backward. Return whether it restores the RNG."""
    run = node.run_function

    def run_and_tell(*args: Any) -> Any:
        result = run(*args)
        recomputed(result)
        return result

    node.run_function = run_and_tell
    return bool(node.preserve_rng_state)
