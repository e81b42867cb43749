"""`apply` under Dynamo.

Dynamo would drop a Function's derivative under torch.func, so it sees only one opaque call. AOTAutograd
then traces through that call, and a pure rule's forward and derivative become ordinary ops that fuse.
The graph is kept out of its disk cache, which would go on serving a derivative after that was edited.
"""

import contextlib
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule import inlining
from torchrules._rule.by_autograd import counted, run_forward
from torchrules._rule.call import take_arguments, take_option
from torchrules._rule.primitives.active_override import with_override
from torchrules._rule.primitives.deferred import when_known
from torchrules._rule.reading.blame import shown_as_rule_error
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.packages import package_of
from torchrules._rule.reading.places import Place, changes
from torchrules._rule.reading.reach import Reach, through_packages
from torchrules._rule.reading.slots import Slot, take
from torchrules._rule.reading.symbols import OutputNumbers, on_the_record, with_values
from torchrules._rule.watching.checkpoints import is_checkpointed
from torchrules._structures.layout import Constant
from torchrules._torch import compiler, dynamo, eager
from torchrules._torch.anatomy import Lifted, LiftedSize
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.reflection import symbolically, untraced


class _Plan:
    """What one call site passes apart from tensors and numbers, and what came of tracing it."""

    def __init__(self, rule: Any, slots: list[Slot], carried: Slot | None, in_dual_level: bool) -> None:
        self.runner, self.slots, self.carried, self.in_dual_level = (
            rule._runner,
            slots,
            carried,
            in_dual_level,
        )
        self.out: Slot | None = None
        self.numbers: OutputNumbers | None = None
        self.error: RuleError | None = None
        self.shared: _SharedState | None = None
        self.may_be_recomputed = False


class _SharedState:
    """Refuses a rule's change to state that the compiled function around it has already read."""

    def __init__(self, definition: Definition, reach: Reach) -> None:
        self._definition = definition
        self._places: list[Place] = []
        self._tensors: list[Tensor] = []
        self._before: tuple[list[tuple[Place, Any]], Any] | None = None
        dynamo.when_traced(functools.partial(self._narrow, reach))
        dynamo.recompile_unless(self._note, definition.name)  # Only a guard runs before the graph does.

    def _narrow(self, reach: Reach, read: Any) -> None:
        self._places, self._tensors = reach.among(read)
        self._note()

    def _note(self) -> bool:
        if self._places or self._tensors:
            self._before = [(place, place.read()) for place in self._places], eager.versions(self._tensors)
        return True

    def checked(self, results: list[Tensor]) -> list[Any]:
        if not (self._places or self._tensors):
            return results
        return list(when_known(self._definition.name, self._check, results[0], results))

    def _check(self, witness: Tensor) -> None:
        before, self._before = self._before, None  # A checkpoint runs this again, later.
        is_written = any(id(tensor) in self._definition.scratch for tensor in self._tensors)
        if before and (changes(before[0]) or before[1] != eager.versions(self._tensors) or is_written):
            raise self._definition.error(
                self._definition.forward,
                "changes something that this compiled function uses too, and would not see in time.",
                "Return the new value from the rule, or use it outside the compiled function.",
            )


@shown_as_rule_error
class _RuleErrorWhileTracing(RuleError, AssertionError):
    """Dynamo lets an AssertionError through, where it would wrap any other as a fault of its own."""


_plans: list[_Plan] = []
#: Dynamo can take an object with classes in it only from an attribute that it can guard.
_layouts = types.SimpleNamespace()


@traced_whole_or_not_at_all
def apply_traced(rule: Any, values: tuple[Any, ...]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # The graph broke here.
        return (
            rule.apply(*values[0]) if rule._runner.definition.is_converted else rule._runner.general(*values)
        )
    untraced(_follow_mixins, rule)
    definition = rule._runner.definition
    counting = _events.counting_compiled
    in_dual_level = eager.in_dual_level()
    if definition.by_autograd:
        out = run_forward(definition, values)
        number = untraced(_plan, rule, [], None, in_dual_level, counting)
        if not counting:
            return out
        outputs: list[Tensor] = []
        return take(out, "out", outputs).build(_counted(number, outputs))

    slots, tensors = take_arguments(definition, values)
    carried = _carry_appearances(rule, slots, tensors)
    planned = list(with_override(slots, tensors))
    # Symbolic numbers travel through the graph, and so recompile nothing.
    number, numbers = symbolically(
        "untraced_lifting", (Slot, Constant), _plan, rule, planned, carried, in_dual_level, counting
    )
    results = _run(number, tensors, list(numbers))
    form = untraced(_form_of_output, number)
    if form == "tensor":
        return results[0]
    return tuple(results) if form == "tensors" else getattr(_layouts, form).build(results)


def _follow_mixins(rule: Any) -> None:
    rule._runner.definition.follow_mixins()


def _carry_appearances(rule: Any, slots: list[Slot], tensors: list[Tensor]) -> Slot | None:
    """The tensors' classes and attributes, which the compiler's stand-ins lack, where a method may look at them."""
    names, _ = symbolically("untraced_lifting", (Slot, Constant), _attributes_read, rule, slots)
    is_exporting = untraced(_is_exporting)
    appearances = {}
    for index, tensor in enumerate(list(tensors)):
        if is_exporting and isinstance(tensor, torch.nn.Parameter):
            continue  # An exported program holds the parameter itself.
        attributes = symbolically("tensor_attributes", tensor, names)
        if attributes is not None:
            appearances[index] = type(tensor), attributes
    return take_option(appearances, "attributes", tensors) if appearances else None


def _is_exporting() -> bool:
    """Whether this is an export. It is asked outside the trace, in which torch 2.10 always says yes."""
    return torch.compiler.is_exporting()


def _attributes_read(rule: Any, slots: list[Slot]) -> tuple[str, ...] | None:
    names = inlining.reads_attributes(rule._runner.definition, slots)
    return None if names is None else tuple(sorted(names))


def _with_numbers(slot: Slot, numbers: Sequence[Any]) -> Slot:
    def filled(value: Any) -> Any:
        if type(value) is LiftedSize:
            return torch.Size(numbers[value])
        return numbers[value] if type(value) is Lifted else value

    return with_values(slot, filled) if numbers else slot


def _plan(rule: Any, slots: list[Slot], carried: Slot | None, in_dual_level: bool, counting: bool) -> int:
    """Plan one call site, and return its number. `counting` is passed only so that Dynamo guards on it."""
    # Not at import, which would then take a second longer for those who never compile.
    torch.compiler.allow_in_graph([_run, _counted])
    if dynamo.may_lose_tangents():
        raise _RuleErrorWhileTracing(
            f"{rule.__name__} is being compiled inside a dual level, but this backend's kernels lose tangents.\n"
            "Open the dual level, or call torch.func.jvp, inside the compiled function."
        )
    rule._runner.announce_traced()
    if slots or counting:  # Dynamo itself traces a rule that autograd differentiates.
        dynamo.keep_out_of_disk_cache()
    definition, plan = rule._runner.definition, _Plan(rule, slots, carried, in_dual_level)
    if not set(definition.mutates).isdisjoint((*definition.options, *definition.nondifferentiable)):
        was_checkpointed = plan.may_be_recomputed = is_checkpointed()
        dynamo.recompile_unless(
            lambda: is_checkpointed() is was_checkpointed, "a checkpoint around a rule with state"
        )
    reach = functools.cache(lambda: reach_of(definition, slots))
    if slots and inlining.reads_attributes(definition, slots) is None and not torch.compiler.is_exporting():
        plan.shared = _SharedState(definition, reach())
    if slots and (pending := dynamo.pending_writes()) and any(reach().among(pending)):
        plan.error = RuleError(
            f"{rule.__name__} may read something that this compiled function has changed, which takes effect only "
            "after its graph has run.\nPass that value as an option, or change it outside the compiled function."
        )
    elif carried and carried.indices and dynamo.graph_may_break():
        plan.error = RuleError(f"{rule.__name__} may write to a tensor that is an attribute of another.")
    _plans.append(plan)
    return len(_plans) - 1


def reach_of(definition: Definition, slots: Sequence[Slot]) -> Reach:
    """All that the methods can reach, and the code in the arguments. Their data is passed as it is now."""
    code = [value for slot in slots for value in slot.code()]
    return through_packages(
        [*(method.function for method in definition.methods.values()), *code], definition.homes
    )


def _run(number: int, tensors: list[Tensor], numbers: list[Any]) -> list[Any]:
    plan = _plans[number]
    if plan.error is not None:
        return []
    slots = [_with_numbers(slot, numbers) for slot in plan.slots]
    carried = plan.carried and _with_numbers(plan.carried, numbers)
    dual_level = eager.dual_level_restored() if plan.in_dual_level else contextlib.nullcontext()
    try:
        with dual_level, compiler.unread_values_ignored():
            results, out = plan.runner.run(
                slots, list(tensors), carried=carried, may_be_recomputed=plan.may_be_recomputed
            )
    except RuleError as error:
        if plan.out is not None:
            raise
        plan.error = error  # Dynamo would bury it here. It is raised by the next step.
        return []
    except Exception as error:
        # The caller may catch this, which only uncompiled code can.
        is_tracers = package_of(type(error).__module__) == "torch"
        if is_tracers or not (dynamo.dynamo_is_tracing() and dynamo.graph_may_break()):
            raise
        plan.error = RuleError(f"It raises {type(error).__name__}.")
        return []
    out = on_the_record(out, [*tensors, *results], numbers)
    if plan.out is None:
        plan.numbers = OutputNumbers.of(out, results)
        plan.out = plan.numbers.slot if plan.numbers else out
    returned = plan.numbers.numbers(out, results) if plan.numbers else []
    return [*(plan.shared.checked(results) if plan.shared else results), *returned]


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


def _counted(number: int, outputs: list[Tensor]) -> list[Tensor]:
    runner = _plans[number].runner
    return counted(runner.definition.rule, runner.attach, list(outputs))
