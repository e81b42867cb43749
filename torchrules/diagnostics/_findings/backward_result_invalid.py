"""A Function's backward returns the wrong number of gradients, or one of the wrong shape or type.

There is one result for each argument of `forward`, in order: a tensor of that argument's shape, or `None`.
"""

import re

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._model import counted
from torchrules.diagnostics._record.facts import RuleFacts
from torchrules.diagnostics._writing import Cause, Fault, Faults, places, wording

_COUNT = re.compile(
    r"function (\w+)Backward returned an incorrect number of gradients \(expected (\d+), got (\d+)\)"
)
_INVALID = re.compile(r"Function (\w+)Backward returned an invalid gradient at index (\d+) - (.*)")
_NOT_NONE = re.compile(r"function (\w+)Backward returned a gradient different than None at position (\d+)")
_NOT_A_TENSOR = re.compile(r"expected (?:Variable|Tensor) or None \(got ([\w.]+)\)")
_OTHER_KIND = re.compile(r"Expected isFloatingType\(grad.scalar_type\(\)\)")


def check(analysis: Analysis) -> Faults:
    error = analysis.fatal.error if analysis.fatal else ""
    named = _COUNT.search(error) or _INVALID.search(error) or _NOT_NONE.search(error)
    rules = [rule for rule in analysis.rules if rule.name == named[1]] if named else []
    if other := _NOT_A_TENSOR.search(error) or _OTHER_KIND.search(error):
        # These errors name no Function, so it is the one whose backward returned last.
        returned = (rule for rule in analysis.rules if rule.events["returned"])
        rules = sorted(returned, key=lambda rule: -rule.events["returned"].order)
    if not rules or not (found := named or other):
        return
    rule = rules[0]
    what, hint = _problem_and_hint(found, rule)
    yield Fault(
        Effect.FAILED,
        f"{rule.name}.backward returns {what}",
        hint,
        places.of_derivative(rule, "autograd refuses this"),
        [places.of_first_call(rule), places.of_backward(analysis.fatal)],
        names=[rule.name],
        explains=[rule],
    )


def _problem_and_hint(found: re.Match[str], rule: RuleFacts) -> tuple[str, str]:
    if found.re is _COUNT:
        names = ", ".join(wording.argument_name(rule, position) for position in range(int(found[2])))
        what = f"{counted(int(found[3]), 'gradient')} for {counted(int(found[2]), 'argument')}"
        return what, f"return one for each of {names}, in order, with None where there is none"
    if found.re is _NOT_NONE:
        name = wording.argument_name(rule, int(found[2]) - 1)
        hint = f"return None for {name}, and check the order of the results"
        return f"a gradient for {name}, which is not a tensor", hint
    if found.re is _NOT_A_TENSOR:
        return f"a {found[1]} in place of a tensor", "return a tensor or None, as torch.as_tensor gives"
    if found.re is _OTHER_KIND:
        expected, returned = rule.events["other dtype"].detail or ("another kind", "a dtype")
        hint = "cast the gradient to its input's dtype, or take its .real"
        return f"{returned} for an input of {expected}", hint
    # Torch counts only the tensors among the arguments.
    call = next(reversed(rule.calls.values()), None)
    tensors = [at for at, dtype in enumerate(call.dtypes) if dtype is not None] if call else []
    index = int(found[2])
    name = wording.argument_name(rule, tensors[index] if index < len(tensors) else index)
    fix = "give it the argument's dtype, device and layout"
    if "shape" in found[3]:
        fix = "sum or reshape it to the argument's shape"
    return f"an invalid gradient for {name}: {found[3]}", f"check the order of the results, and {fix}"


CAUSE = Cause("backward-result-invalid", "backward-failed", "crash or checkpoint", __doc__, check=check)
