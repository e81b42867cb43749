"""A Function's backward is missing or misspelt.

Autograd calls the static method `backward` and no other. Under any other name, or indented out of the
class, it is not found until the first backward pass fails.

A `torchrules.Rule` with no derivative is refused when the class is defined.
"""

import difflib
import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate_definition
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.wording import (
    backward_ran_at,
    defined_at,
    first_applied_at,
    inside_rule,
)

_OTHER_METHODS = ("forward", "setup_context", "jvp", "vmap")


def check(case: Case) -> Iterator[Fault]:
    crash = case.run.crash
    if crash is None or crash.rule is None or crash.method != "backward":
        return
    rule, ran = crash.rule, backward_ran_at(crash)
    if op := re.search(r"backward through (\S+) but no autograd formula", crash.message):
        hint = "give it one with register_autograd, or call it from a torchrules.Rule"
        place = first_applied_at(rule, "backward stops at this op") or ran
        yield Fault(
            Effect.FAILED, f"the custom op {op[1]} has no backward", hint, place, [ran], names=[op[1]]
        )
    elif rule.whose != "torch" and rule.methods.keys().isdisjoint(("backward", "vjp")):
        message, hint = f"{rule.name} has no backward", "add a static method backward(ctx, grad) to the class"
        place = defined_at(rule)
        unknown = [name for name in rule.methods if name not in _OTHER_METHODS]
        if near := difflib.get_close_matches("backward", unknown, n=1, cutoff=0.5):
            message, hint = f"{message}, only `{near[0]}`", f"rename `{near[0]}` to `backward`"
            place = locate_definition(rule.methods[near[0]], "autograd never calls this")
        related = [defined_at(rule), ran]
        yield Fault(
            Effect.FAILED,
            message,
            hint,
            inside_rule(rule, place),
            related,
            names=[rule.name],
            explains=[rule],
        )


CAUSE = Cause("backward-missing", "rule-bypassed", Rank.BYPASS, __doc__, check=check)
