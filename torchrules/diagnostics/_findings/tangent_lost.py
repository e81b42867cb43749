"""Forward mode silently gave zero."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate, locate_definition
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import user_site, user_sites


def check(case: Case) -> Iterator[Finding]:
    for name, stack in case.run.lost_tangents.items():
        yield CAUSE.finding(
            [name],
            f"{name} has no forward-mode rule, so its tangent is silently zero",
            "call the op from a torchrules.Rule, which derives forward mode from a vjp; or use reverse mode",
            locate(user_site(stack), "a tangent goes in and none comes out"),
            *(locate(site, "called from here") for site in user_sites(stack)[1:3]),
        )
    for rule in case.rules:
        code = rule.methods.get("jvp")
        if rule.is_rule or not rule.nested_jvp or code is None or "_set_fwd_grad_enabled" in code.co_names:
            continue
        constant_slope = not code.co_names or set(code.co_names) <= {"clone", "torch"}
        yield CAUSE.finding(
            [rule.name],
            f"forward mode is off inside {rule.name}.jvp, so forward over forward is silently zero",
            f"use jacfwd(jacrev(f)) or torch.func.hessian, or write {rule.name} as a torchrules.Rule",
            locate(user_site(rule.nested_jvp), "applied under two forward-mode transforms"),
            locate_definition(code, "the outer transform does not differentiate this"),
            *(locate(site, "called from here") for site in user_sites(rule.nested_jvp)[1:2]),
            severity="note" if constant_slope else "error",
        )


CAUSE = Cause(
    "tangent-lost",
    "transform-unsupported",
    "A Function or custom op silently gives zero in forward mode.",
    """
    A `torch.library.custom_op` has only a reverse rule, and under `torch.func.jvp` its tangent is zero. Inside
    an `autograd.Function`'s `jvp` forward mode is off, so `jacfwd(jacfwd(f))` loses the second derivative.

    A `torchrules.Rule` is right in both cases.
    """,
    check=check,
)
