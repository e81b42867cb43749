"""A Function has no method called `backward`."""

import difflib
import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate, locate_definition
from torchrules.diagnostics._findings._shared.wording import defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import user_site


def check(case: Case) -> Iterator[Finding]:
    crash = case.run.crash
    if crash is None or crash.rule is None or crash.method != "backward":
        return
    rule = crash.rule
    if op := re.search(r"backward through (\S+) but no autograd formula", crash.message):
        hint = "give it one with register_autograd, or call it from a torchrules.Rule"
        place = next((locate(site, "backward stops at this op") for site in rule.calls), None)
        ran = locate(user_site(crash.stack), "backward ran here")
        yield CAUSE.finding([op[1]], f"the custom op {op[1]} has no backward", hint, place or ran, ran)
    if rule.whose == "torch" or not rule.methods.keys().isdisjoint(("backward", "vjp")):
        return
    case.claimed.add(rule)
    others = [name for name in rule.methods if name not in ("forward", "setup_context", "jvp", "vmap")]
    near = difflib.get_close_matches("backward", others, n=1, cutoff=0.5)
    yield CAUSE.finding(
        [rule.name],
        f"{rule.name} has no backward" + (f", only `{near[0]}`" if near else ""),
        f"rename `{near[0]}` to `backward`"
        if near
        else "add a static method backward(ctx, grad) to the class",
        locate_definition(rule.methods[near[0]], "autograd never calls this") if near else defined_at(rule),
        defined_at(rule),
        locate(user_site(crash.stack), "backward ran here"),
    )


CAUSE = Cause(
    "backward-missing",
    "rule-bypassed",
    "A Function's backward is missing or misspelt.",
    """
    Autograd calls the static method `backward` and no other. Under any other name, or indented out of the
    class, it is not found until the first backward pass fails.

    A `torchrules.Rule` with no derivative is refused when the class is defined.
    """,
    check=check,
)
