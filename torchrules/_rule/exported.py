"""The op that stands for a rule in an exported program, and keeps its derivative there."""

import functools
import json
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule import keys
from torchrules._rule.arguments import evaluate, prepare
from torchrules._rule.captures import is_tracked
from torchrules._rule.deferred import library
from torchrules._rule.slots import Slot
from torchrules._torch import compiler
from torchrules._torch.reflection import traced_whole_or_not_at_all

#: The op returns only tensors. Its kernel leaves here how they fit together.
_latest = threading.local()


def apply_as_op(
    rule: type, slots: Sequence[Slot], tensors: list[Tensor], stays: bool = False
) -> tuple[list[Tensor], Slot]:
    """With `stays`, even a compiler leaves the op in its graph, unless it must differentiate it."""
    key, sizes = keys.encode(rule, slots, stays)
    return torch.ops.torchrules.apply(key, tensors, sizes), _latest.out


@functools.lru_cache(maxsize=1024)
def _fields(key: str) -> dict[str, Any]:
    return json.loads(key)  # type: ignore[no-any-return]


@traced_whole_or_not_at_all
def _open(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    rule, slots = keys.decode(_fields(key), sizes)
    runner = rule._runner  # type: ignore[attr-defined]
    if compiler.dynamo_is_tracing():
        compiler.keep_out_of_disk_cache()
        runner.recompile_on_edit(slots)
    if compiler.tracing() and not torch.compiler.is_exporting():
        runner.announce_traced()
    with compiler.real_tensors_allowed():
        call, tensors = prepare(runner.definition, runner.attach, slots, tensors, watch=True)
        # One layout on every path, since the graph around the op was traced for it.
        results = [result.contiguous() for result in evaluate(call, tensors)]
    _latest.out = call.outcome.out
    return results


def _autograd(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    # Lowering an exported program must not replace the rule by its forward: it may yet be trained.
    stays = compiler.tracing() and (torch.compiler.is_exporting() or _fields(key)["stays"])
    if stays and not any(is_tracked(tensor, torch.is_grad_enabled()) for tensor in tensors):
        with compiler.below_autograd():
            return torch.ops.torchrules.apply(key, tensors, sizes)  # type: ignore[no-any-return]
    return _open(key, tensors, sizes)


def _without_autograd(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    with torch.no_grad(), compiler.autograd_restored():
        return _open(key, tensors, sizes)


library.define("apply(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
library.impl("apply", _open, compiler.BEFORE_TRANSFORMS)
library.impl("apply", _autograd, "Autograd")
library.impl("apply", _without_autograd, "CompositeExplicitAutograd")
torch.library.register_fake("torchrules::apply", _without_autograd, lib=library)
