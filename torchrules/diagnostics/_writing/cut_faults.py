"""Turns cuts into faults, under whichever cause recognises each."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect, Sign, graph, rules
from torchrules.diagnostics._collections import group_by
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import LeafFacts, RuleCall, RuleFacts
from torchrules.diagnostics._record.stacks import user_sites
from torchrules.diagnostics._writing import places, wording
from torchrules.diagnostics._writing.cause import Cause, Fault, Faults, Says
from torchrules.diagnostics._writing.places import locate

_NORMS = frozenset({"pow", "__pow__", "square", "abs", "norm", "linalg_norm", "linalg_vector_norm"})
_HOW_TO_FREEZE = "; to freeze parameters on purpose, call requires_grad_(False) on them"
_MOVE_THE_CUT = (
    "move this cut, which another backward pass needs: keep the graph for this loss, "
    "and detach only what goes into the other loss or is carried into the next step"
)
_KEEP_THE_ESTIMATOR = (
    "leave this straight-through estimator as it is, and give what is inside it a term of its own in the loss, "
    "or apply that outside the estimator"
)


def recognise(cut: Cut, causes: Iterable[Cause]) -> tuple[Cause, Blame]:
    """The first cause by priority that knows this kind of cut, and its blame. `no-derivative` takes any."""
    ordered = sorted(causes, key=lambda cause: cause.precedence)
    cause, blame = next((cause, found) for cause in ordered if cause.blame and (found := cause.blame(cut)))
    if cut.is_deliberate and cut.is_straight_through:
        blame = replace(blame, hint=_KEEP_THE_ESTIMATOR, may_freeze=True)
    return cause, blame


def of_cuts(analysis: Analysis, causes: Collection[Cause]) -> Iterator[tuple[Cause, Fault]]:
    """A fault for each cause and line that leaves a leaf no gradient, or only that of a weight penalty."""
    accounts = [(cut, *recognise(cut, causes)) for cut in analysis.cuts if not cut.is_in_a_derivative]
    for group in group_by(accounts, lambda each: (each[1].code, places.line_of(each[2].location))).values():
        cut, cause, blame = next((each for each in group if not any(_signs(each[0], analysis))), group[0])
        leaves = [leaf for each in group for leaf in each[0].leaves]
        fault = _fault(analysis, blame, replace(cut, leaves=leaves))
        if cause.symptom == "rule-bypassed" and (call := rules.custom_call(cut.value)):
            fault.names = [call.rule.name]
        # This cause usually makes a gradient wrong, but here the leaves get none at all.
        yield cause, replace(fault, symptom="grad-none") if cause.symptom == "grad-wrong" else fault
    for cut in _cuts_hidden_by_a_penalty(analysis):
        cause, blame = recognise(cut, causes)
        fault = Fault.of(blame, Effect.WEAKENED, Says("is trained only by a weight penalty"), cut.leaves)
        fault.hint += _HOW_TO_FREEZE if blame.may_freeze else ""
        fault.related = [*blame.related, places.of_backward(cut.during)]
        yield cause, replace(fault, explains=cut.leaves)


def _fault(analysis: Analysis, blame: Blame, cut: Cut, rule: RuleFacts | None = None) -> Fault:
    """The fault of one cut. It also explains `rule`, or else the rule that made the cut."""
    own = rules.custom_call(cut.value)
    defined = rule or (own.rule if own else None)
    missing = [leaf for leaf in cut.leaves if leaf in analysis.missing]
    may_be_needed = cut.value.op in graph.STOPS and (blame.may_freeze or not cut.blocks_all_training)
    if may_be_needed and _is_needed_elsewhere(cut, analysis):
        blame = replace(blame, hint=_MOVE_THE_CUT)
    lead = f"{blame.message}, so " if blame.message else ""
    return Fault(
        Effect.NO_GRADIENT if missing else Effect.WEAKENED,
        Says("gets no gradient", lead=lead) if missing else blame.message or "a gradient is lost",
        blame.hint + _HOW_TO_FREEZE if blame.may_freeze and missing else blame.hint,
        blame.location,
        [
            places.of_rule(defined) if defined else None,
            *blame.related,
            *_other_cuts(cut, analysis),
            _called_from(cut),
            places.of_backward(cut.during),
        ],
        missing,
        names=[rule.name] if rule else [],
        evidence=[
            wording.how_long_missing(missing),
            "probable: the value's way back into torch was inferred" if cut.guessed else None,
        ],
        signs=[blame.sign, *_signs(cut, analysis)],
        about=[rule] if rule and not missing else [],
        explains=[defined] if defined else [],
    )


def around_rules(
    analysis: Analysis,
    call_at: Callable[[Cut], RuleCall | None],
    is_stopped: Callable[[RuleCall, Cut], bool],
    reason: str,
) -> Faults:
    """The faults of cuts that keep a rule's derivative from running, for this `reason`.

    `call_at` finds the rule's call at a cut that leaves some leaf without a gradient. Where every leaf still
    gets one, `is_stopped` says whether a call and its cut are of this kind.
    """
    stopped = [(call, cut) for cut in analysis.cuts if (call := call_at(cut))]
    blocked = {call.rule for call, _ in stopped}
    stopped += [each for each in analysis.idle_rule_cuts if each[0].rule not in blocked and is_stopped(*each)]
    for call, cut in stopped:
        blame = analysis.blame(cut)
        blame.message = f"{call.rule.name}'s derivative does not run: {reason}"
        blame.related.insert(0, places.of_call(call))
        if cut.is_straight_through or rules.is_a_target_for(call, cut):
            blame.sign = Sign.ONLY_VALUE
        yield _fault(analysis, blame, cut, call.rule)


def inside_rules(analysis: Analysis, blame: Callable[[Cut], Blame | None]) -> Faults:
    """The faults of cuts that `blame` finds in a rule's own call, where every leaf still gets a gradient."""
    for call, cut in analysis.idle_rule_cuts:
        if (found := blame(cut)) and not analysis.any_missing(graph.leaves_behind(cut.source)):
            yield _fault(analysis, found, cut, call.rule)


def _signs(cut: Cut, analysis: Analysis) -> list[object]:
    """The signs that the cut is deliberate, with `False` for each that is absent."""
    if not cut.leaves or cut.during.graphless:
        return []
    is_later_phase = all(
        leaf.steps["applied"]
        and leaf.gradients
        and len(leaf.optimizers) == 1
        and not any(leaf in each.received for each in analysis.passes_like(cut.during))
        for leaf in cut.leaves
    )
    return [
        cut.is_deliberate and cut.is_behind_eval_mode and Sign.EVAL_MODE,
        cut.is_truncation and not cut.blocks_all_training and Sign.RECURRENCE,
        is_later_phase and Sign.EARLIER_PHASE,
    ]


def _is_needed_elsewhere(cut: Cut, analysis: Analysis) -> bool:
    """Whether two backward passes would go through one graph if this cut were removed."""
    for during in analysis.passes:
        stops = (
            each for each in analysis.values_in(during) if each.site is cut.site and each.op in graph.STOPS
        )
        for value in stops:
            is_carried = (during.accumulates or not during.keeps_graph) and any(
                each.epoch < during.previous for each in graph.tracked_parents(value) if not each.leaf
            )
            is_freed_first = not min(during, cut.during, key=lambda each: each.index).keeps_graph
            if is_carried or (value is cut.value and during.stack != cut.during.stack and is_freed_first):
                return not cut.is_straight_through
    return False


def _other_cuts(cut: Cut, analysis: Analysis) -> Iterator[Location | None]:
    """The places of the cuts that would remain on this path to the loss, and of those on other paths."""
    search = analysis.search(cut.during)
    # A straight-through estimator's cut must stay, so the fix may be at any cut after it.
    for value in search.cuts_after(cut) if cut.is_straight_through else cut.later_cuts():
        yield locate(value.site, "the graph is cut again here")
    for other in search.cuts_beside(cut):
        by = " by a straight-through estimator" if other.is_straight_through else ""
        yield locate(other.site, f"another path is cut here{by}")


def _called_from(cut: Cut) -> Location | None:
    """The call of the helper function that made the cut, since the helper may be right for other callers."""
    sites = user_sites(cut.value.stack)
    in_helper = len(sites) > 1 and sites[0].code.co_name != "forward" and sites[1] not in cut.during.stack
    return locate(sites[1], "called from here") if in_helper else None


def _cuts_hidden_by_a_penalty(analysis: Analysis) -> Iterator[Cut]:
    """The cuts behind which a leaf still gets a gradient, but only from a weight penalty."""
    waiting = _only_penalised(analysis)
    for during in reversed(analysis.passes):
        if not waiting:
            return
        for cut in analysis.search(during).all_cuts():
            if cut.source in during.reached or cut.guessed:
                continue
            if leaves := [leaf for leaf in graph.leaves_behind(cut.source) if leaf in waiting]:
                waiting.difference_update(leaves)
                yield replace(cut, leaves=leaves)


def _only_penalised(analysis: Analysis) -> set[LeafFacts]:
    """The trained weights of layers that ran, which losses reach only by a norm taken outside the layer."""
    penalised: set[LeafFacts] = set()
    used: set[LeafFacts] = set()
    for during in analysis.training:
        for value in during.reached:
            for leaf in graph.leaves_used_by(value):
                outside = leaf.owner is not None and leaf.owner.calls and value.module is not leaf.owner
                (penalised if outside and value.op in _NORMS else used).add(leaf)
    return set(filter(analysis.is_trained, penalised - used))
