"""A rule's output is an integer, or is marked non-differentiable.

Integer and boolean tensors cannot require grad, and nor can an output that was passed to
`ctx.mark_non_differentiable`. No gradient comes back through them, so `backward` never runs.

Return quantised values as floats.
"""

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, rules, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import RuleFacts
from torchrules.diagnostics._writing import Cause, Faults, cut_faults, places


def check(analysis: Analysis) -> Faults:
    return cut_faults.inside_rules(analysis, blame)


def blame(cut: Cut) -> Blame | None:
    call = rules.custom_call(cut.value)
    if call is None or cut.value.tracked or call.grad_off or cut.source not in call.inputs:
        return None
    rule, applied = call.rule, places.of_call(call)
    if cut.value.floating:
        place = _marking(rule) or places.of_rule(rule)
        message = f"{rule.name}'s output is marked non-differentiable"
        hint = "mark only the outputs that have no derivative, such as indices and masks"
    else:
        place, message = _integer_result(rule), f"{rule.name} returns integers or booleans"
        hint = "return the same values in a floating-point dtype, and cast them later if need be"
    return Blame(places.inside_rule(rule, place), hint, [applied], message)


def _marking(rule: RuleFacts) -> Location | None:
    for code in rule.methods.values():
        if marks := syntax.attributes_in(syntax.definition_of(code), "mark_non_differentiable"):
            return places.of_node(code.co_filename, syntax.parent_of(marks[0]), "marked here")
    return None


def _integer_result(rule: RuleFacts) -> Location | None:
    forward = rule.methods.get("forward")
    return places.of_return(forward, "this is not a floating-point tensor") if forward else None


CAUSE = Cause("rule-output-constant", "rule-bypassed", "cut by a call", __doc__, check=check, blame=blame)
