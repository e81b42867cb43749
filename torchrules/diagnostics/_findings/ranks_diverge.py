"""The ranks of a distributed run train different copies of one model.

`DistributedDataParallel` averages gradients only for a forward pass that goes through the wrapper, outside
`no_sync()`, and only for the parameters that were inside it when it was made. Ranks also stay apart if they start from
different weights. The doctor compares fingerprints of a few weights and gradients over the first 64 steps, through the
files that it merges, and adds no collective.

It is a note if nothing was set to average them, since pipeline stages and local SGD differ on purpose.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchrules.diagnostics._analysis import Analysis, Blame, Effect, Sign, parameters, syntax
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts, Pass
from torchrules.diagnostics._record.stacks import Site, user_sites
from torchrules.diagnostics._writing import Cause, Fault, locate, places, wording
from torchrules.diagnostics._writing.resolver import finding_of

Divergence = Literal["not averaged", "start apart", "step apart", "shared out"]
_ENOUGH_STEPS = 3
#: Averaged gradients agree at least this well.
_ROUNDING = 1e-6


@dataclass
class Replica:
    """One rank's copy of a parameter, with what that rank would report for each kind of divergence."""

    name: str
    shape: tuple[int, ...]
    #: The ranks of its `DistributedDataParallel`, if it has one.
    group: tuple[int, ...] | None
    #: By step, the fingerprints of its values and of its gradient.
    steps: dict[int, tuple[float, float]]
    findings: dict[Divergence, Finding]


def replicas(analysis: Analysis) -> Iterator[Replica]:
    """What this rank gives to the comparison between ranks."""
    for leaf, readings in analysis.run.replicas.items():
        sizes = {step: (values.size, gradient.size) for step, (values, gradient) in readings.items()}
        steps = {step: (a, b) for step, (a, b) in sizes.items() if a is not None and b is not None}
        wrapper = _wrapper_of(leaf)
        group = wrapper.averages.ranks if wrapper and wrapper.averages else None
        faults = {kind: _fault(leaf, blame, kind) for kind, blame in _blames(leaf, wrapper, analysis).items()}
        findings = {kind: finding_of(CAUSE, fault) for kind, fault in faults.items()}
        yield Replica(wording.leaf_name(leaf), leaf.shape, group, steps, findings)


def divergence_of(copies: list[Replica]) -> Divergence | None:
    """How the copies of one parameter differ, unless they are alike or have come together again."""
    common = sorted(set.intersection(*(set(copy.steps) for copy in copies)))
    if len(copies) < 2 or len(common) < _ENOUGH_STEPS:
        return None
    values, gradients = ([[copy.steps[step][part] for copy in copies] for step in common] for part in (0, 1))
    if not all(math.isfinite(size) for sizes in (*values, *gradients) for size in sizes):
        return None
    alike = [min(sizes) == max(sizes) for sizes in values]
    averaged = [max(sizes) - min(sizes) <= _ROUNDING * max(sizes) for sizes in gradients]
    if all(alike):  # A sharded optimizer keeps the copies alike, whatever each rank gave it.
        return None if any(averaged) else "shared out"
    if any(alike[alike.index(False) :]):
        return None
    if not any(map(any, gradients)):
        return None  # Zeros agree whether or not anything averaged them.
    if all(averaged):
        return "step apart" if alike[0] else "start apart"
    return "not averaged" if alike[0] or copies[0].group is not None else None


def _wrapper_of(leaf: LeafFacts) -> ModuleFacts | None:
    """The `DistributedDataParallel` that is set to average the leaf's gradient."""
    around = leaf.lineage
    for depth, module in enumerate(around):
        path = ".".join([*(each.attribute for each in reversed(around[: depth - 1])), leaf.attribute])
        if module.averages and path not in module.averages.ignored:
            return module
    return None


def _fault(leaf: LeafFacts, blame: Blame, kind: Divergence) -> Fault:
    model = parameters.leaves_under(leaf.owner.root) if leaf.owner else [leaf]
    name = wording.names_of(each for each in model if each.trainable) or wording.leaf_name(leaf)
    what = (
        "each rank trains its share of {} on its own batches"
        if kind == "shared out"
        else "the ranks train different copies of {}"
    )
    message = f"{what.format(name)}: {blame.message}"
    step = places.of_step(leaf.optimizers[0])
    return Fault(
        Effect.DIVERGED, message, blame.hint, blame.location or step, [step], names=[name], signs=[blame.sign]
    )


def _blames(leaf: LeafFacts, wrapper: ModuleFacts | None, analysis: Analysis) -> dict[Divergence, Blame]:
    broadcast = "broadcast the weights from one rank, after any loading"
    same_optimizer = "give every rank the same learning rate and optimizer state"
    during = next((each for each in reversed(analysis.passes) if leaf in each.received), None)
    bypassed = _why_bypassed(wrapper, during)
    shared_out: dict[Divergence, Blame] = {"shared out": bypassed} if bypassed else {}
    return shared_out | {
        "not averaged": bypassed or _why_not_averaged(leaf, wrapper, during),
        "start apart": Blame(places.of_leaf(leaf), broadcast, message="they start from different weights"),
        "step apart": Blame(None, same_optimizer, message="the same gradient moves them differently"),
    }


def _why_bypassed(wrapper: ModuleFacts | None, during: Pass | None) -> Blame | None:
    if bypass := wrapper and during and _bypass(wrapper, during):
        hint = "call the wrapper, and not its .module, in each forward pass that is trained on"
        place = locate(bypass, "this bypasses DistributedDataParallel")
        return Blame(place, hint, message="its gradients are never averaged")
    return None


def _why_not_averaged(leaf: LeafFacts, wrapper: ModuleFacts | None, during: Pass | None) -> Blame:
    if wrapper is None and (reduced := leaf.events["grad reduced"]):
        hint = "all_reduce each .grad itself, in place, after the step's last backward pass, and wait for it"
        place = locate(reduced.site, "the step does not get what this reduces")
        return Blame(place, hint, message="its gradients differ in spite of all_reduce")
    if wrapper is None or wrapper.averages is None:
        hint = "put it inside the module that DistributedDataParallel wraps, or all_reduce its gradient before the step"
        others_are_wrapped = any(map(_wrapper_of, leaf.optimizers[0].leaves))
        place, sign = (places.of_leaf(leaf), None) if others_are_wrapped else (None, Sign.OWN_AVERAGING)
        return Blame(place, hint, message="nothing averages its gradients", sign=sign)
    hint = "run each step's last forward and backward outside no_sync(), and wrap the model once it is whole"
    place = locate(during.stack if during else (), "this leaves each rank its own gradients")
    sign = Sign.OWN_AVERAGING if wrapper.averages.has_hook else None
    return Blame(place, hint, message="its gradients are not averaged", sign=sign)


def _bypass(wrapper: ModuleFacts, during: Pass) -> Site | None:
    """The line that called the wrapped module directly for this pass, if the wrapper was not called."""
    inside = [each.module for each in during.reached if each.module and wrapper in each.module.lineage[1:]]
    if not inside or wrapper.last_called >= during.previous:
        return None
    own = {code for module in wrapper.family() for code, _ in syntax.methods_of(module.cls)}
    stacks = (module.call_stack for each in inside for module in each.lineage if module is not wrapper)
    return next((site for stack in stacks for site in user_sites(stack) if site.code not in own), None)


CAUSE = Cause("ranks-diverge", "grad-wrong", "handling", __doc__)
