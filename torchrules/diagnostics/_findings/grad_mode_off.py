"""The forward pass ran with grad mode off."""

import ast
import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut, ancestry
from torchrules.diagnostics._findings._shared.source import definition_of, locate, locate_node
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import GradSwitch


def blame(cut: Cut) -> Blame | None:
    switch = cut.value.grad_off
    if switch is None:
        return None
    ran = locate(cut.site, "this runs without a graph")
    stored = (
        f"the result was kept from a call under {switch.kind}: in training, compute it again in each step"
    )
    hint = stored if cut.is_stored else _hint(switch)
    return Blame(_switch_location(switch) or ran, hint, [ran], excuse=_excuse(cut, switch))


def check(case: Case) -> Iterator[Finding]:
    """Grad mode that is still off at a backward pass shows even when that pass was not traced."""
    fatal = case.fatal
    if fatal is not None and fatal.grad_off is not None and not case.fatal_is_explained():
        leaves = list(case.starved)
        case.claimed.update([fatal, *leaves])
        message = phrase(leaves, "gets no gradient", "get no gradient") if leaves else "the loss has no graph"
        switch = fatal.grad_off
        yield CAUSE.finding(
            leaf_names(leaves), message, _hint(switch), _switch_location(switch), backward_ran_at(fatal)
        )


def _switch_location(switch: GradSwitch) -> Location | None:
    note = "grad mode is turned off here"
    function = definition_of(switch.decorated) if switch.decorated else None
    if switch.decorated and function and function.decorator_list:
        named = [each for each in function.decorator_list if re.search("grad|inference", ast.dump(each))]
        return locate_node(switch.decorated.co_filename, (named or function.decorator_list)[0], note)
    return locate(switch.site, note)


def _hint(switch: GradSwitch) -> str:
    if switch.kind == "set_grad_enabled":
        return "turn grad mode back on for training; `with torch.no_grad():` restores it by itself"
    return f"run this outside {switch.kind} in training; to freeze it instead, call requires_grad_(False)"


def _excuse(cut: Cut, switch: GradSwitch) -> str | None:
    """A backbone under `no_grad`, left in an optimizer that was simply given everything, is a common idiom."""
    owners = [leaf.owner for leaf in cut.leaves]
    if cut.during.graphless or not cut.during.received or not owners or None in owners:
        return None
    if not any(owner and owner.training for owner in owners) and any(
        leaf.owner and leaf.owner.training for leaf in cut.during.received
    ):
        return "it is in eval mode, so it may be frozen on purpose"
    whole_layer = cut.value.module in owners and cut.source.leaf is not None
    members = (module for owner in set(owners) if owner for module in owner.family())
    if not whole_layer or any(not cut.during.received.isdisjoint(module.leaves) for module in members):
        return None
    # A decorator was more likely put there for evaluation.
    if switch.kind != "no_grad" or switch.decorated or any(leaf.applied for leaf in cut.leaves):
        return None
    if any(not parent.leaf and parent.tracked for value in ancestry([cut.value]) for parent in value.parents):
        return None
    groups = [
        group
        for leaf in cut.leaves[:1]
        for optimizer in leaf.optimizers
        for group in optimizer.groups
        if leaf in group
    ]
    singled_out = any(cut.during.received.isdisjoint(group) for group in groups)
    return (
        None
        if singled_out
        else "a whole module runs under no_grad on plain data, so it may be frozen on purpose"
    )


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
