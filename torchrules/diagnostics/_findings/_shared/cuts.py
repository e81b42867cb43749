"""Turns the cuts behind starved leaves into findings, one for each cause and line."""

from collections.abc import Iterator
from dataclasses import replace

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut, leaves_behind
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import (
    backward_ran_at,
    defined_at,
    leaf_names,
    library_site,
    phrase,
)
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Leaf, RuleCall, RuleFacts, Value, user_site, user_sites


def starvation_findings(case: Case) -> Iterator[Finding]:
    groups: dict[object, list[tuple[Cause, Blame, Cut]]] = {}
    for cut in case.cuts:
        cut.leaves = case.unclaimed(cut.leaves)
        if (
            cut.value.tracked
            and not cut.value.leaf
            and any(value.derivative and value.tracked for value in cut.path)
        ):
            case.claimed.update(cut.leaves)  # The derivative of the output simply does not depend on them.
        elif cut.leaves:
            cause, blame = case.blame(cut)
            place = blame.location and (blame.location.file, blame.location.line)
            groups.setdefault((cause.code, place), []).append((cause, blame, cut))
    for group in groups.values():
        cause, blame, cut = next((each for each in group if not each[1].excuse), group[0])
        cut.leaves = [leaf for _, _, each in group for leaf in each.leaves]
        case.claimed.update(cut.leaves)
        finding = cut_finding(case, cause, blame, cut)
        if cause.symptom == "grad-wrong":
            finding.symptom = "grad-none"
        yield finding


def cut_finding(case: Case, cause: Cause, blame: Blame, cut: Cut, rule: RuleFacts | None = None) -> Finding:
    starved = [leaf for leaf in cut.leaves if leaf in case.starved]
    consequence = phrase(starved, "gets no gradient", "get no gradient") if starved else None
    rule = rule or (cut.value.call.rule if cut.value.call and cut.value.call.rule.whose != "torch" else None)
    if rule is not None:
        case.claimed.add(rule)
    if starved and not blame.excuse and all(_is_in_a_later_phase(leaf, cut, case) for leaf in starved):
        blame.excuse = "it was trained by an earlier loop, so it may be frozen on purpose in this one"
    subjects = [rule.name] if rule and cause.symptom == "rule-bypassed" else []
    return cause.finding(
        [*subjects, *leaf_names(starved)],
        ", so ".join(filter(None, [blame.message, consequence])) or cause.summary,
        blame.hint,
        blame.location,
        defined_at(rule) if rule else None,
        *blame.related,
        locate(library_site(cut.value.stack), "inside the library, the graph is cut here"),
        _called_from(cut),
        backward_ran_at(cut.during),
        severity="note" if blame.excuse else "error" if starved else "warning",
        evidence=[
            case.seen_in(starved) if starved else None,
            blame.excuse,
            "probable: the value's way back into torch was inferred" if cut.guessed else None,
        ],
    )


def _is_in_a_later_phase(leaf: Leaf, cut: Cut, case: Case) -> bool:
    if not leaf.applied or len(leaf.optimizers) > 1 or cut.during.graphless or leaf in case.question.leaves:
        return False
    return not any(leaf in each.received for each in case.passes if each.stack == cut.during.stack)


def _called_from(cut: Cut) -> Location | None:
    """A helper may be right for its other callers."""
    sites = user_sites(cut.value.stack)
    in_helper = len(sites) > 1 and sites[0].code.co_name != "forward" and sites[1] not in cut.during.stack
    return locate(sites[1], "called from here") if in_helper else None


def returns_at(cut: Cut) -> Location | None:
    """Where a value that left torch comes back."""
    note = "the value returns here without it"
    for escape, entry in zip(cut.path, cut.path[1:]):
        if escape not in entry.parents:
            conversion = None if entry.op in ("tensor", "as_tensor") else cut.links.conversion(escape)
            return replace(conversion, note=note) if conversion else locate(entry.site, note)
    return None


def idle_call(values: list[Value], cut: Cut) -> RuleCall | None:
    """The first rule among these values whose derivative the cut kept from running."""
    fired = {value.call.rule for value in cut.during.reached if value.call}
    for distance, value in enumerate(values):
        call = value.call
        if call and call.rule.whose != "torch" and call.rule.has_derivative:
            # A rule that works elsewhere, and is far from the cut, is only one of its many victims.
            adjacent = (
                distance < 2 and call.rule.whose == "user" and cut.during.reached.isdisjoint(call.outputs)
            )
            if adjacent or call.rule not in fired:
                return call
    return None


def applied_at(call: RuleCall) -> Location | None:
    return locate(user_site(call.stack), f"{call.rule.name} is applied here")


def idle_rule_cuts(case: Case) -> Iterator[tuple[RuleCall, Cut]]:
    """Rules that fed a loss without their derivative running, although other paths kept every leaf fed."""
    for rule in case.rules:
        for during in reversed(case.passes):
            if rule in case.claimed or not (rule is case.question.rule or _has_gone_idle(rule, case)):
                break
            for call in during.calls:
                if call.rule is not rule or not during.reached.isdisjoint(call.outputs):
                    continue
                cuts = (case.history(during).cut_around(output) for output in call.outputs if output.live)
                cut = next(filter(None, cuts), None)
                if cut and (
                    rule is case.question.rule or any(map(case.is_trained, leaves_behind(cut.source)))
                ):
                    yield call, cut
                    break


def _has_gone_idle(rule: RuleFacts, case: Case) -> bool:
    if rule.whose != "user" or not rule.has_derivative or case.fatal:
        return False
    if rule.never_fired:
        return not case.run.cut_short or case.run.backward_passes > 8
    fired = [
        each for each in case.passes if any(value.call and value.call.rule is rule for value in each.reached)
    ]
    later = [
        each
        for each in case.passes
        if fired and each.index > fired[-1].index and each.stack == fired[-1].stack
    ]
    return len(later) > 1 and rule.last_fired < later[0].index and later[-1].index - later[0].index >= 2
