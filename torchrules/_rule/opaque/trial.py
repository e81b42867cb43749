"""Learn what a `forward` returns by running it without values, in a way that leaves nothing behind."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule import forward
from torchrules._rule.primitives.deferred import with_examples
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.reach import may_advance, through_packages, undone
from torchrules._rule.reading.slots import Meta, meta_of
from torchrules._rule.record import Outcome, Record
from torchrules._structures.layout import Branch
from torchrules._torch import compiler, dispatcher, dynamo, functorch
from torchrules._torch.sharding import sharding_of


def run_trial(call: Record, inputs: Sequence[Tensor], blanks: list[Tensor]) -> tuple[list[Tensor], Outcome]:
    """Run `forward` on fake tensors, and undo whatever it leaves behind."""
    if any(compiler.is_wrapper_subclass(raw) and not sharding_of(raw) for raw in map(functorch.raw, inputs)):
        raise untraceable(call, "it takes a tensor subclass and is not pure")
    arguments = through_packages((), call.definition.homes, [slot.build(blanks) for slot in call.slots])
    reach = call.definition.whole_reach()
    if may_advance([reach, arguments]):
        raise untraceable(call, "it may advance an iterator, which cannot be put back")
    try:
        with undone([reach, arguments]) as written, dispatcher.writes_simulated() as overwritten:
            found = forward.compute(call.replace(leaves=(), originals={}), blanks)
    except RuleError:
        raise
    except Exception as error:
        raise untraceable(call, f"it fails without values ({type(error).__name__}: {error})") from error
    fixed = [blank for at, blank in enumerate(blanks) if at not in call.writable]
    if any(tensor is blank for tensor in overwritten for blank in fixed):
        raise untraceable(call, "it works in place")
    reached = set(map(id, reach.tensors))
    captured = {id(tensor): tensor for tensor in overwritten if id(tensor) in reached}
    call.definition.scratch.update(captured)
    call.writes_outside = bool(written or captured)
    # The rest of the compiled function would not see the writes.
    if call.writes_outside and dynamo.dynamo_is_tracing() and dynamo.graph_may_break():
        raise untraceable(call, "it writes to something outside its results")
    if dynamo.dynamo_is_tracing():
        dynamo.guard_graph(call.definition.name, object(), _ShapeGuard(call, blanks, found[0]).holds)
    return found


def foresee_writes(call: Record) -> None:
    """Note from its code whether a `forward` that cannot be tried may write. One to an argument breaks the graph."""
    if not compiler.compiling():
        return
    reach = through_packages([call.definition.forward.function, *call.brought()], call.definition.homes)
    call.writes_outside = bool(reach.assigned or reach.may_load("append"))
    branches = [node for slot in call.slots for node in slot.nodes() if isinstance(node, Branch)]
    writes_to_argument = any(reach.may_assign(key) for node in branches for _, key in node.keys) or (
        reach.may_load("append") and any(node.kind == "list" for node in branches)
    )
    if writes_to_argument and dynamo.dynamo_is_tracing() and dynamo.graph_may_break():
        raise untraceable(call, "it may write to an argument")


class _ShapeGuard:
    """Recompiles once a change to what `forward` reaches gives its results other shapes or dtypes."""

    def __init__(self, call: Record, inputs: list[Tensor], results: list[Tensor]) -> None:
        self._call, self._inputs, self._results = map(with_examples, (call, _metas(inputs), _metas(results)))
        self._reach = call.definition.whole_reach()

    def holds(self) -> bool:
        changed = [new for place, old, now in self._reach.changes() for new in place.new_values(old, now)]
        reach = self._call.definition.whole_reach()
        if not all(isinstance(value, (float, Tensor)) for value in changed):  # Those decide no shape.
            with (
                functorch.Outside(),
                compiler.off_the_record(),
                contextlib.suppress(RuleError),
                torch.no_grad(),
            ):
                blanks = [meta.zeros() for meta in self._inputs]
                if _metas(run_trial(self._call, blanks, blanks)[0]) != self._results:
                    return False
        self._reach = reach
        return True


def _metas(tensors: Sequence[Tensor]) -> list[Meta]:
    return [meta_of(tensor)._replace(shape=tuple(tensor.shape)) for tensor in tensors]


def untraceable(call: Record, why: str) -> RuleError:
    if call.definition.is_converted:
        return Untraceable(f"{call.name} cannot be traced: {why}.\nLeave the call uncompiled.")
    return Untraceable(
        f"{call.name}.forward cannot be traced: {why}.\nLeave the call uncompiled, or mark forward @torchrules.opaque."
    )
