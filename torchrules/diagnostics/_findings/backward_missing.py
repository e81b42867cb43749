"""A Function's backward is missing or misspelt.

Autograd calls the static method `backward` and no other. Under any other name, or indented out of the
class, it is not found until the first backward pass fails.

A `torchrules.Rule` with no derivative is refused when the class is defined.
"""

import difflib
import re

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, places

_OTHER_METHODS = ("forward", "setup_context", "jvp", "vmap")


def check(analysis: Analysis) -> Faults:
    crash = analysis.run.crash
    if crash is None or crash.rule is None or crash.method != "backward":
        return
    rule, ran = crash.rule, places.of_backward(crash)
    if op := re.search(r"backward through (\S+) but no autograd formula", crash.message):
        hint = "give it one with register_autograd, or call it from a torchrules.Rule"
        place = places.of_first_call(rule, "backward stops at this op") or ran
        yield Fault(
            Effect.FAILED, f"the custom op {op[1]} has no backward", hint, place, [ran], names=[op[1]]
        )
    elif rule.whose != "torch" and rule.methods.keys().isdisjoint(("backward", "vjp")):
        message, hint = f"{rule.name} has no backward", "add a static method backward(ctx, grad) to the class"
        place = places.of_rule(rule)
        unknown = [name for name in rule.methods if name not in _OTHER_METHODS]
        if near := difflib.get_close_matches("backward", unknown, n=1, cutoff=0.5):
            message, hint = f"{message}, only `{near[0]}`", f"rename `{near[0]}` to `backward`"
            place = places.of_function(rule.methods[near[0]], "autograd never calls this")
        yield Fault(
            Effect.FAILED, message, hint, places.inside_rule(rule, place), [ran], rule=rule, explains=[rule]
        )


CAUSE = Cause("backward-missing", "rule-bypassed", "bypass", __doc__, check=check)
