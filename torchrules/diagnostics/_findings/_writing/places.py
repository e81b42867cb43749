"""The places that many findings point at, each with its usual note."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._source.locations import (
    beneath,
    locate,
    locate_class,
    locate_return,
    locate_stack,
)
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Crash, Leaf, OptimizerFacts, Pass, RuleCall, RuleFacts


def defined_at(rule: RuleFacts) -> Location | None:
    code = rule.methods.get("forward") or next(iter(rule.methods.values()), None)
    return locate_class(code, f"{rule.name} is defined here") if code else None


def applied_at(call: RuleCall) -> Location | None:
    return locate_stack(call.stack, f"{call.rule.name} is applied here")


def first_applied_at(rule: RuleFacts, note: str = "") -> Location | None:
    return locate(next(iter(rule.calls), None), note)


def inside_rule(rule: RuleFacts, place: Location | None) -> Location | None:
    """A place in a rule's own code. A library's is shown beneath the user's line that applies the rule."""
    outer = first_applied_at(rule, f"this applies {rule.name}")
    return beneath(outer, place) if rule.whose != "user" else place or outer


def backward_returns_at(rule: RuleFacts, note: str) -> Location | None:
    written = [rule.methods[name] for name in ("backward", "vjp", "partials", "jvp") if name in rule.methods]
    return inside_rule(rule, locate_return(written[0], note) if written else None)


def backward_ran_at(event: Pass | Crash | None) -> Location | None:
    return locate_stack(event.stack, "backward ran here") if event else None


def made_at(leaf: Leaf) -> Location | None:
    return locate_stack(leaf.born, "it is made here")


def frozen_at(leaves: Iterable[Leaf]) -> Location | None:
    return locate(next(filter(None, (leaf.events["frozen"].site for leaf in leaves)), None), "frozen here")


def steps_at(optimizer: OptimizerFacts) -> Location | None:
    return locate(optimizer.step_site, "the optimizer steps here")


def cleared_at(optimizer: OptimizerFacts, note: str = "the gradients are cleared here") -> Location | None:
    return locate(optimizer.events["cleared"].site, note)


def cut_at(cut: Cut) -> Location | None:
    return locate(cut.site, "the graph is cut here")


def returns_at(cut: Cut) -> Location | None:
    """Where a value that left torch comes back."""
    note = "the value returns here without it"
    for escape, entry in itertools.pairwise(cut.path):
        if escape not in entry.parents:
            conversion = None if entry.op in ("tensor", "as_tensor") else cut.links.conversion(escape)
            return replace(conversion, note=note) if conversion else locate(entry.site, note)
    return None
