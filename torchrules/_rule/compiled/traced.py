"""`apply` under Dynamo.

Dynamo would drop a Function's derivative under torch.func, so it sees only one opaque call. AOTAutograd
then traces through that call, and the rule's forward and derivative become ordinary ops that fuse.
It does not cache a graph with such a call, so an edited derivative is never served from its disk cache.
"""

import contextlib
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule.general.arguments import take_arguments
from torchrules._rule.general.by_autograd import run_forward, tallied
from torchrules._rule.primitives.ambient import with_ambient
from torchrules._rule.reading.blame import shown_as_rule_error
from torchrules._rule.reading.slots import Slot, take
from torchrules._torch import compiler, dynamo, eager
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.reflection import evaluate


class _Plan:
    """What one call site passes apart from tensors and numbers, and what came of tracing it."""

    def __init__(self, rule: Any, slots: list[Slot], in_dual_level: bool) -> None:
        self.runner, self.slots, self.in_dual_level = rule._runner, slots, in_dual_level
        self.out: Slot | None = None
        self.error: RuleError | None = None


@shown_as_rule_error
class _RuleErrorWhileTracing(RuleError, AssertionError):
    """Dynamo lets an AssertionError through, where it would wrap any other as a fault of its own."""


_plans: list[_Plan] = []
#: Dynamo can take an object with classes in it only from an attribute that it can guard.
_layouts = types.SimpleNamespace()


@traced_whole_or_not_at_all
def apply_traced(rule: Any, values: tuple[Any, ...]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # The graph broke here.
        return rule._runner.general(*values)
    definition = rule._runner.definition
    counting = _events.counting_compiled
    in_dual_level = eager.in_dual_level()
    if definition.by_autograd:
        out = run_forward(definition, values)
        number = evaluate(_plan, rule, [], in_dual_level, counting)
        if not counting:
            return out
        outputs: list[Tensor] = []
        return take(out, "out", outputs).build(_tally(number, outputs))

    slots, tensors = take_arguments(definition, values)
    numbers: list[Any] = []
    planned = [_without_numbers(slot, numbers) for slot in with_ambient(slots, tensors)]
    number = evaluate(_plan, rule, planned, in_dual_level, counting)
    results = _run(number, tensors, numbers)
    form = evaluate(_form_of_output, number)
    if form == "tensor":
        return results[0]
    return tuple(results) if form == "tensors" else getattr(_layouts, form).build(results)


def _without_numbers(slot: Slot, numbers: list[Any]) -> Slot:
    """Numbers travel through the graph, so that one that keeps changing does not recompile it."""
    if slot.kind == "tuple":
        return Slot(
            "tuple", slot.start, slot.stop, tuple([_without_numbers(part, numbers) for part in slot.rest])
        )
    if slot.kind == "constant" and type(slot.rest) in (int, float, tuple, torch.Size):
        numbers.append(slot.rest)
        return Slot("number", slot.start, slot.stop, len(numbers) - 1)
    return slot


def _with_numbers(slot: Slot, numbers: Sequence[Any]) -> Slot:
    if slot.kind == "tuple":
        return slot._replace(rest=tuple(_with_numbers(part, numbers) for part in slot.rest))
    return slot._replace(kind="constant", rest=numbers[slot.rest]) if slot.kind == "number" else slot


def _plan(rule: Any, slots: list[Slot], in_dual_level: bool, counting: bool) -> int:
    """Dynamo guards the graph on each argument, which is all that `counting` is here for."""
    # Not at import, which would then take a second longer for those who never compile.
    torch.compiler.allow_in_graph([_run, _tally])
    if dynamo.may_lose_tangents():
        raise _RuleErrorWhileTracing(
            f"{rule.__name__} is being compiled inside a dual level, but this backend's kernels lose tangents.\n"
            "Open the dual level, or call torch.func.jvp, inside the compiled function."
        )
    rule._runner.announce_traced()
    if slots:
        rule._runner.recompile_on_edit(slots)
    _plans.append(_Plan(rule, slots, in_dual_level))
    return len(_plans) - 1


def _run(number: int, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    plan = _plans[number]
    slots = [_with_numbers(slot, numbers) for slot in plan.slots]
    dual_level = eager.dual_level_restored() if plan.in_dual_level else contextlib.nullcontext()
    try:
        with dual_level, compiler.unread_values_ignored():
            results, plan.out = plan.runner.run(slots, list(tensors))
    except RuleError as error:
        if plan.out is not None:
            raise
        plan.error = error  # Dynamo would bury it here. It is raised by the next step.
        return []
    return results  # type: ignore[no-any-return]


def _form_of_output(number: int) -> str:
    plan = _plans[number]
    if plan.error is not None and dynamo.graph_may_break():
        dynamo.break_graph(f"{plan.runner.definition.name} runs outside the compiled graph", str(plan.error))
    if plan.error is not None:
        raise _RuleErrorWhileTracing(*plan.error.args).with_traceback(plan.error.__traceback__)
    assert plan.out is not None
    if plan.out.kind == "tensor":
        return "tensor"
    if plan.out.kind == "tuple" and all(part.kind == "tensor" for part in plan.out.rest):
        return "tensors"
    setattr(_layouts, f"of_{number}", plan.out)
    return f"of_{number}"


def _tally(number: int, outputs: list[Tensor]) -> list[Tensor]:
    runner = _plans[number].runner
    return tallied(runner.definition.rule, runner.attach, list(outputs))
