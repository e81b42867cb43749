"""What the causes have in common that find a rule's derivative stopped by a cut."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, leaves_behind, tracked_parents
from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.rules import idle_rule_cuts
from torchrules.diagnostics._findings._analysis.terms import is_straight_through
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.cuts import cut_finding
from torchrules.diagnostics._findings._writing.places import applied_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleCall


def stopped_calls(
    case: Case,
    call_at: Callable[[Cut], RuleCall | None],
    is_stopped: Callable[[RuleCall, Cut], bool],
) -> Iterator[tuple[RuleCall, Cut]]:
    """`call_at` finds the rule at a cut that starves leaves. `is_stopped` picks from the cuts that starve none."""
    for cut in case.cuts:
        if case.unclaimed(cut.leaves) and (call := call_at(cut)):
            yield call, cut
    for call, cut in idle_rule_cuts(case):
        if is_stopped(call, cut):
            yield call, cut


def blame_for_call(case: Case, call: RuleCall, cut: Cut, reason: str) -> Blame:
    """The usual account of the cut, told as the reason why the derivative does not run."""
    blame = case.blame(cut)
    if not cut.leaves and call.rule is not case.question.rule:
        blame.excuse = blame.excuse or _why_only_its_value_is_wanted(call, cut)
    message = f"{call.rule.name}'s derivative does not run: {reason}"
    return replace(blame, message=message, related=[applied_at(call), *blame.related])


def _why_only_its_value_is_wanted(call: RuleCall, cut: Cut) -> str | None:
    if is_straight_through(cut):
        return "this is a straight-through estimator, which takes only the rule's value"
    if _is_a_target_for_its_input(call, cut):
        return "its output is a target for its own input, so it may be a constant on purpose"
    return None


def _is_a_target_for_its_input(call: RuleCall, cut: Cut) -> bool:
    """As in a commitment loss, `(z - quantise(z).detach()) ** 2`."""
    entry = cut.lost_stretch()[-1]
    compares = "sub" in entry.op or "loss" in entry.op
    inputs = ancestry(filter(None, call.inputs))
    return cut.is_deliberate and compares and any(parent in inputs for parent in tracked_parents(entry))


def findings_without_starvation(case: Case, cause: Cause) -> Iterator[Finding]:
    """For a cause whose `blame` finds a cut in the rule itself: that is a fault even if no leaf starves."""
    for _, cut in idle_rule_cuts(case):
        blame = cause.blame(cut) if cause.blame else None
        if blame and not case.any_starved(leaves_behind(cut.source)):
            yield cut_finding(case, cause, blame, cut)
