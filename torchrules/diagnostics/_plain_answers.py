"""Answers for a failed assertion when no cause applies: the plain fact, with a line if there is one."""

from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._findings._analysis.rules import is_recorded
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Fault
from torchrules.diagnostics._findings._writing.resolver import finding_of
from torchrules.diagnostics._findings._writing.wording import applied_at, defined_at, leaf_names
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Leaf, RuleFacts, Run, Value


def plain_reason_for_rule(rule: RuleFacts) -> Finding:
    name = rule.name
    call = next(reversed(rule.calls.values()), None)
    if call is None:
        hint = f"call {name}.apply in the code under test"
        return _plain("rule-skipped", [name], f"{name} is never applied", hint, defined_at(rule))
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
    return _plain(code, [name], f"{name} {fact}", hint, applied_at(call), switch, defined_at(rule))


def about_leaves(
    found: list[Finding], leaves: list[Leaf], non_leaves: list[Value | None], run: Run
) -> list[Finding]:
    """The findings that name them; failing that, any error or warning, which may be the cause."""
    names = set(leaf_names(leaves))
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


def _plain(code: str, names: list[str], message: str, hint: str, *places: Location | None) -> Finding:
    return finding_of(CODES[code], Fault(Effect.STARVED, message, hint, places[0], places[1:], names=names))
