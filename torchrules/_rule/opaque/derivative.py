"""A derivative that runs as Python on plain tensors, and is differentiated by running it again."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchrules._rule.opaque.run import Task, job_of, run_opaquely
from torchrules._rule.opaque.tickets import redeemed
from torchrules._rule.primitives.active_override import override_maker
from torchrules._rule.primitives.dispatch import bind
from torchrules._rule.primitives.nodes import make_attach
from torchrules._rule.primitives.primitive import Primitive, Seeds, spread
from torchrules._rule.primitives.transpose import pull_back, push_forward
from torchrules._rule.reading.slots import Meta, meta_of
from torchrules._rule.record import Record
from torchrules._rule.watching.second_run import Direction
from torchrules._torch.compiler import tracing

#: From whether this is a second run, and tensors, to tensors. A partial, as a deferred job must be.
Function = Callable[[bool, Sequence[Tensor]], Seeds]


def derive_opaquely(
    call: Record,
    direction: Direction,
    saved: Sequence[Tensor],
    seeds: Seeds,
    needs: Sequence[bool],
    metas: Sequence[Meta | None],
) -> Seeds:
    """Run one direction of the derivative as plain Python. It gives a tensor wherever `metas` has one."""
    ticket = len(saved) - 1 if call.outcome.by_ticket else None
    task = Task(
        call.definition, call.definition.derivatives[0], loops=False, ticket=ticket, brought=call.brought()
    )
    make_override = override_maker() if tracing() else None
    function = functools.partial(_derive, call, direction, needs, _present(seeds), make_override)
    return _apply(task, function, saved, seeds, metas)


def _derive(
    call: Record,
    direction: Direction,
    needs: Sequence[bool],
    present: Sequence[bool],
    make_override: Callable[..., Any] | None,
    repeats: bool,
    tensors: Sequence[Tensor],
) -> Seeds:
    saved, seeds = tensors[: len(call.kept)], spread(tensors[len(call.kept) :], present)
    own = redeemed(call, saved[-1]) if call.outcome.by_ticket else contextlib.nullcontext(call)
    with own as call, make_override() if make_override else contextlib.nullcontext():
        return direction(call.replace(repeats=repeats), saved, seeds, needs)


class _OpaqueDerivative(Primitive):
    attach = staticmethod(make_attach("OpaqueDerivative", None))

    def __init__(self, task: Task, function: Function, metas: list[Meta]) -> None:
        self.name, self.task, self.function, self.metas = task.definition.name, task, function, metas
        self.output_count = len(metas)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.kept, self.input_metas = range(len(inputs)), list(map(meta_of, inputs))
        job = functools.partial(job_of, self.task, functools.partial(_first_run, self.function))
        return run_opaquely(self.task, job, inputs, lambda: (self.metas, None))[0]

    def vjp(self, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
        function = functools.partial(_pulled, self.function, needs, _present(cotangents))
        metas = [meta if need else None for meta, need in zip(self.input_metas, needs)]
        return _apply(self.task, function, saved, cotangents, metas)

    def jvp(self, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
        function = functools.partial(_pushed, self.function, self.metas, _present(tangents))
        return _apply(self.task, function, saved, tangents, self.metas)


def _apply(
    task: Task, function: Function, saved: Sequence[Tensor], seeds: Seeds, metas: Sequence[Meta | None]
) -> Seeds:
    wanted = [meta.summed() for meta in metas if meta]
    primitive = _OpaqueDerivative(task, functools.partial(_dense, function, metas), wanted)
    results = bind(primitive, [*saved, *(seed for seed in seeds if seed is not None)]) if wanted else []
    return spread(results, _present(metas))


def _first_run(function: Function, tensors: list[Tensor]) -> tuple[Any, None]:
    return function(False, tensors), None


def _dense(
    function: Function, metas: Sequence[Meta | None], repeats: bool, tensors: Sequence[Tensor]
) -> Seeds:
    pairs = zip(function(repeats, tensors), metas)
    return [meta.zeros() if result is None else result for result, meta in pairs if meta]


def _pulled(
    function: Function, needs: Sequence[bool], present: Sequence[bool], _: bool, tensors: Sequence[Tensor]
) -> Seeds:
    point, cotangents = tensors[: len(needs)], spread(tensors[len(needs) :], present)
    return pull_back(functools.partial(function, True), point, needs, cotangents)


def _pushed(
    function: Function, metas: Sequence[Meta], present: Sequence[bool], _: bool, tensors: Sequence[Tensor]
) -> Seeds:
    point, tangents = tensors[: len(present)], spread(tensors[len(present) :], present)
    return push_forward(functools.partial(function, True), point, metas, tangents)


def _present(values: Sequence[Any]) -> list[bool]:
    return [value is not None for value in values]
