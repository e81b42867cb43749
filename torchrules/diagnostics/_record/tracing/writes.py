"""Follows the ops that change a tensor in place."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrules._torch.eager import view_base
from torchrules._torch.probes import unbatched
from torchrules._torch.tap_points import STATE_LOADER
from torchrules.diagnostics._record import op_kinds as kinds
from torchrules.diagnostics._record.facts import Leaf, Run, Value
from torchrules.diagnostics._record.sites import nearest_user_site, stack_from
from torchrules.diagnostics._record.tracing.op import Op
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.tracing.results import Results


def target_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an op writes to."""
    by_name = name in kinds.IN_PLACE_OPERATORS or name[-1] == "=" or (name[-1] == "_" and name[-2] != "_")
    target = kwargs.get("out", args[0] if args and (by_name or kwargs.get("inplace")) else None)
    return target if isinstance(target, Tensor) else None


class Writes:
    def __init__(self, run: Run, values: Provenance, results: Results) -> None:
        self._run = run
        self._values = values
        self._results = results

    def record(self, op: Op, target: Tensor) -> None:
        target = unbatched(target)
        owner, before = self._values.storage_leaf(target), self._values.known(target)
        if op.name == "zero_" and before is not None and before.gradient_of is not None:
            site = nearest_user_site(op.caller)
            before.gradient_of.events.add("grad cleared", self._run.backward_passes, site, detail=True)
        if op.name in kinds.OVERWRITES or owner is not None:
            op.sources = op.sources[1:]
        if owner is not None and owner.leaf is not None and op.name != "detach_":
            self._into_leaf(op, target, owner.leaf)
            return
        base = view_base(target)
        if base is not None:
            op.sources = [*op.sources, self._values.known(base)]
        if target.requires_grad and (op.name == "data=" or not torch.is_grad_enabled()):
            self._behind_autograd(op, target, before)
            return
        value = self._results.describe(op, target, target.requires_grad)
        for tensor in (target,) if base is None else (target, base):
            if value is None:
                self._values.forget(tensor)
            else:
                self._values.assign(tensor, value)

    def _into_leaf(self, op: Op, target: Tensor, leaf: Leaf) -> None:
        if op.caller.f_code.co_name == STATE_LOADER:
            leaf.events.add("loaded")
        written = self._results.describe(replace(op, readings=None), target, False)
        if written is None:
            return
        if written.gradient_of is leaf:
            leaf.events.add("stepped in place", written.epoch, written.site)
        if (written.live or written.foreign == "data") and not written.gradient_of:
            written.stack = written.stack or stack_from(op.caller)
            self._values.overwrite(leaf, written)

    def _behind_autograd(self, op: Op, target: Tensor, before: Value | None) -> None:
        """The tensor keeps its history, which knows nothing of its new values."""
        others = [source for source in op.sources if source is not before]
        written = self._results.describe(replace(op, sources=others, readings=None), target, False)
        if before is not None and written is not None:
            self._values.assign(target, self._values.new("unseen", written.site, (before, written), True))
