"""Answers for a failed assertion when no cause applies: the plain fact, with a line if there is one."""

from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._findings._shared.cuts import applied_at
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import defined_at, leaf_names
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, RuleFacts, Run, Value


def plain_reason_for_rule(rule: RuleFacts) -> Finding:
    name = rule.name
    call = next(reversed(rule.calls.values()), None)
    if call is None:
        hint = f"call {name}.apply in the code under test"
        return CODES["rule-skipped"].finding([name], f"{name} is never applied", hint, defined_at(rule))
    if call.grad_off is not None:
        code, message, hint = (
            "rule-not-recorded",
            "is applied with grad mode off",
            "apply it outside the block",
        )
    elif not any(output.tracked for output in call.outputs):
        code, message, hint = (
            "rule-input-cut",
            "is given no input that requires grad",
            "make an input require grad",
        )
    else:
        code, message, hint = (
            "rule-output-unused",
            "is applied, but no backward pass reaches it",
            "call backward on a loss that uses it",
        )
    switch = locate(call.grad_off.site, "grad mode is turned off here") if call.grad_off else None
    return CODES[code].finding([name], f"{name} {message}", hint, applied_at(call), switch, defined_at(rule))


def about_leaves(
    found: list[Finding], leaves: list[Leaf], non_leaves: list[Value | None], run: Run
) -> list[Finding]:
    names = set(leaf_names(leaves))
    answers = [finding for finding in found if not names.isdisjoint(finding.subjects)]
    hint = "ask about the leaf that it was computed from, or call retain_grad()"
    for value in filter(None, non_leaves):
        answers.append(
            CODES["non-leaf"].finding(
                [], "the tensor is not a leaf", hint, locate(value.site, "it is computed here")
            )
        )
    if not answers and not run.backward_passes:
        answers.append(
            CODES["no-backward"].finding(
                sorted(names), "no backward pass ran", "call backward on the loss", None
            )
        )
    return answers or [finding for finding in found if finding.severity != "note"]
