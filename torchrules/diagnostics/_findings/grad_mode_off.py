"""The forward pass ran with grad mode off."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, tracked_parents
from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.leaves import leaves_under
from torchrules.diagnostics._findings._source.locations import locate, locate_node
from torchrules.diagnostics._findings._source.syntax import definition_of
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._findings._writing.places import backward_ran_at
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import GradSwitch


def blame(cut: Cut) -> Blame | None:
    switch = cut.value.grad_off
    if switch is None:
        return None
    ran = locate(cut.site, "this runs without a graph")
    found = Blame(_switch_location(switch) or ran, _hint(switch), [ran], excuse=_excuse(cut, switch))
    if cut.is_stored:
        hint = (
            f"the result was kept from a call under {switch.kind}: in training, compute it again in each step"
        )
        return replace(found, hint=hint)
    return replace(found, may_freeze=switch.kind != "set_grad_enabled")


def check(case: Case) -> Iterator[Finding]:
    """Grad mode that is still off at a backward pass shows even when that pass was not traced."""
    fatal = case.unexplained_fatal()
    if fatal is None or fatal.grad_off is None:
        return
    leaves = list(case.starved)
    case.claimed.update([fatal, *leaves])
    yield CAUSE.finding(
        leaf_names(leaves),
        say(leaves, "gets no gradient") if leaves else "the loss has no graph",
        _hint(fatal.grad_off),
        _switch_location(fatal.grad_off),
        backward_ran_at(fatal),
    )


def _switch_location(switch: GradSwitch) -> Location | None:
    note = "grad mode is turned off here"
    code = switch.decorated
    if code and (function := definition_of(code)) and (decorators := function.decorator_list):
        named = (each for each in decorators if re.search("grad|inference", ast.dump(each)))
        return locate_node(code.co_filename, next(named, decorators[0]), note)
    return locate(switch.site, note)


def _hint(switch: GradSwitch) -> str:
    if switch.kind == "set_grad_enabled":
        return "turn grad mode back on for training; `with torch.no_grad():` restores it by itself"
    return f"run this outside {switch.kind} in training"


def _excuse(cut: Cut, switch: GradSwitch) -> str | None:
    if cut.during.graphless or not cut.during.received:
        return None
    if cut.is_behind_eval_mode:
        return "it is in eval mode, so it may be frozen on purpose"
    # A decorator was more likely put there for evaluation.
    if switch.kind == "no_grad" and not switch.decorated and _is_a_backbone(cut):
        return "a whole module runs under no_grad on plain data, so it may be frozen on purpose"
    return None


def _is_a_backbone(cut: Cut) -> bool:
    """Whole layers that come first and were never trained, in an optimizer that was simply given everything."""
    if not cut.leaves or any(leaf.owner is None or leaf.applied for leaf in cut.leaves):
        return False
    received = cut.during.received
    owners = {leaf.owner for leaf in cut.leaves if leaf.owner}
    is_cut_in_the_layer = cut.value.module in owners and cut.source.leaf is not None
    if not is_cut_in_the_layer or not all(received.isdisjoint(leaves_under(owner)) for owner in owners):
        return False
    comes_first = all(parent.leaf for value in ancestry([cut.value]) for parent in tracked_parents(value))
    leaf = cut.leaves[0]
    groups = [group for optimizer in leaf.optimizers for group in optimizer.groups if leaf in group]
    has_its_own_group = any(map(received.isdisjoint, groups))
    return comes_first and not has_its_own_group


CAUSE = Cause(
    "grad-mode-off",
    "grad-none",
    "Part of the forward pass runs with grad mode off.",
    """
    Under `no_grad` or `inference_mode` nothing is recorded, and `torch.set_grad_enabled(False)` stays in
    force until it is undone. Cloning the result afterwards does not bring the graph back.

    A backbone that looks frozen on purpose gets a note. `requires_grad_(False)` says so for certain.
    """,
    check=check,
    blame=blame,
)
