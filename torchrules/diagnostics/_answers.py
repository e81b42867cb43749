"""Chooses the findings that answer a failed assertion, and words an answer where no cause applies."""

from torchrules.diagnostics._analysis import Effect
from torchrules.diagnostics._analysis.rules import is_recorded
from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import LeafFacts, RuleFacts, RunFacts, Value
from torchrules.diagnostics._writing import Fault, locate, places, wording
from torchrules.diagnostics._writing.resolver import finding_of


def about_rule(found: list[Finding], rule: RuleFacts) -> list[Finding]:
    """The findings that name the rule; failing that, what was seen of its latest call."""
    answers = [each for each in found if rule.name in each.subjects or rule.name in each.message]
    return answers or [_plain_reason_for_rule(rule)]


def _plain_reason_for_rule(rule: RuleFacts) -> Finding:
    """The plain fact about a rule whose derivative has not run, for when no cause applies."""
    name = rule.name
    call = next(reversed(rule.calls.values()), None)
    if call is None:
        hint = f"call {name}.apply in the code under test"
        return _plain("rule-skipped", [name], f"{name} is never applied", hint, places.of_rule(rule))
    switch = None
    if call.grad_off is not None:
        code, fact = "rule-not-recorded", "is applied with grad mode off"
        hint = "apply it outside the block"
        switch = locate(call.grad_off.site, "grad mode is turned off here")
    elif not is_recorded(call):
        code, fact = "rule-input-cut", "is given no input that requires grad"
        hint = "make an input require grad"
    else:
        code, fact = "rule-output-unused", "is applied, but no backward pass reaches it"
        hint = "call backward on a loss that uses it"
    return _plain(code, [name], f"{name} {fact}", hint, places.of_call(call), switch, places.of_rule(rule))


def about_leaves(
    found: list[Finding], leaves: list[LeafFacts], non_leaves: list[Value | None], run: RunFacts
) -> list[Finding]:
    """The findings that name the leaves; failing that, any error or warning, which may be the cause."""
    names = set(wording.leaf_names(leaves))
    answers = [finding for finding in found if not names.isdisjoint(finding.subjects)]
    answers += [_not_a_leaf(value) for value in non_leaves if value]
    if answers:
        return answers
    if not run.backward_passes:
        hint = "call backward on the loss"
        return [_plain("no-backward", sorted(names), "no backward pass ran", hint, None)]
    return [finding for finding in found if finding.severity != "note"]


def _not_a_leaf(value: Value) -> Finding:
    hint = "ask about the leaf that it was computed from, or call retain_grad()"
    return _plain("non-leaf", [], "the tensor is not a leaf", hint, locate(value.site, "it is computed here"))


def _plain(code: str, names: list[str], message: str, hint: str, *shown: Location | None) -> Finding:
    return finding_of(CODES[code], Fault(Effect.NO_GRADIENT, message, hint, shown[0], shown[1:], names=names))
