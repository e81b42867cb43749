"""Turns cuts into findings, under whichever cause recognises each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.penalties import cuts_hidden_by_a_penalty
from torchrules.diagnostics._findings._analysis.rules import custom_call
from torchrules.diagnostics._findings._source.locations import line_of, locate
from torchrules.diagnostics._findings._source.stacks import caller_of_torch
from torchrules.diagnostics._findings._source.syntax import is_installed
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.grouping import group_by
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._findings._writing.places import backward_ran_at, defined_at
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Leaf, RuleFacts, user_sites

Recognise = Callable[[Cut], tuple[Cause, Blame]]

_HOW_TO_FREEZE = "; to freeze parameters on purpose, call requires_grad_(False) on them"
_LATER_PHASE = "it was trained by an earlier loop, so it may be frozen on purpose in this one"
_GUESSED = "probable: the value's way back into torch was inferred"


class _Account(NamedTuple):
    cut: Cut
    cause: Cause
    blame: Blame


def starvation_findings(case: Case, recognise: Recognise) -> Iterator[Finding]:
    """One for each cause and line."""
    accounts = []
    for cut in case.cuts:
        cut = replace(cut, leaves=case.unclaimed(cut.leaves))
        if _is_independent_of_a_derivative(cut):
            case.claimed.update(cut.leaves)
        elif cut.leaves:
            accounts.append(_Account(cut, *recognise(cut)))
    for group in group_by(accounts, lambda each: (each.cause.code, line_of(each.blame.location))).values():
        cut, cause, blame = next((each for each in group if not each.blame.excuse), group[0])
        leaves = [leaf for each in group for leaf in each.cut.leaves]
        finding = cut_finding(case, cause, blame, replace(cut, leaves=leaves))
        # What elsewhere only spoils a gradient has here taken all of it.
        yield replace(finding, symptom="grad-none") if cause.symptom == "grad-wrong" else finding


def _is_independent_of_a_derivative(cut: Cut) -> bool:
    """A loss made of an output's derivative does not depend on the last bias, and nothing is wrong."""
    is_in_graph = cut.value.tracked and not cut.value.leaf
    return is_in_graph and any(value.derivative and value.tracked for value in cut.path)


def penalty_findings(case: Case, recognise: Recognise) -> Iterator[Finding]:
    for cut in cuts_hidden_by_a_penalty(case):
        case.claimed.update(cut.leaves)
        cause, blame = recognise(cut)
        yield cause.finding(
            leaf_names(cut.leaves),
            say(cut.leaves, "is trained only by a weight penalty"),
            _hint(blame, cut.leaves),
            blame.location,
            *blame.related,
            backward_ran_at(cut.during),
            severity="warning",
            excuse=blame.excuse,
        )


def cut_finding(case: Case, cause: Cause, blame: Blame, cut: Cut, rule: RuleFacts | None = None) -> Finding:
    """Claims the leaves behind the cut, and the rule: the one that is given, or else one that made the cut."""
    if rule is None and (call := custom_call(cut.value)):
        rule = call.rule
    case.claimed.update([*cut.leaves, rule] if rule else cut.leaves)
    starved = [leaf for leaf in cut.leaves if leaf in case.starved]
    consequence = say(starved, "gets no gradient") if starved else None
    is_later_phase = bool(starved) and all(_is_in_a_later_phase(leaf, cut, case) for leaf in starved)
    bypassed = [rule.name] if rule and cause.symptom == "rule-bypassed" else []
    return cause.finding(
        [*bypassed, *leaf_names(starved)],
        ", so ".join(filter(None, [blame.message, consequence])) or cause.summary,
        _hint(blame, starved),
        blame.location,
        defined_at(rule) if rule else None,
        *blame.related,
        _inside_library(cut),
        _called_from(cut),
        backward_ran_at(cut.during),
        severity="error" if starved else "warning",
        evidence=[how_long_starved(starved), _GUESSED if cut.guessed else None],
        excuse=blame.excuse or (_LATER_PHASE if is_later_phase else None),
    )


def how_long_starved(leaves: Sequence[Leaf]) -> str | None:
    steps = max((leaf.dry_steps for leaf in leaves), default=0)
    if not steps:
        return None
    if any(leaf.applied for leaf in leaves):
        first = max(leaf.last_applied for leaf in leaves) + 1
        return f"seen since backward pass {first}; it had a gradient before"
    return f"seen in {steps} of {steps} optimizer steps"


def _hint(blame: Blame, starved: Sequence[Leaf]) -> str:
    return blame.hint + _HOW_TO_FREEZE if blame.may_freeze and starved else blame.hint


def _is_in_a_later_phase(leaf: Leaf, cut: Cut, case: Case) -> bool:
    if not leaf.applied or len(leaf.optimizers) > 1 or cut.during.graphless or leaf in case.question.leaves:
        return False
    return not any(leaf in each.received for each in case.passes_like(cut.during))


def _inside_library(cut: Cut) -> Location | None:
    """The line of a library beneath the user's, if the op was not the user's own."""
    site = caller_of_torch(cut.value.stack)
    if site is None or site.whose != "library" or not is_installed(site.code):
        return None
    return locate(site, "inside the library, the graph is cut here")


def _called_from(cut: Cut) -> Location | None:
    """A helper may be right for its other callers."""
    sites = user_sites(cut.value.stack)
    in_helper = len(sites) > 1 and sites[0].code.co_name != "forward" and sites[1] not in cut.during.stack
    return locate(sites[1], "called from here") if in_helper else None
