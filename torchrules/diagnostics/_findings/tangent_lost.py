"""Forward mode silently gave zero."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._source.locations import locate, locate_definition, locate_stack
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Stack, user_sites


def check(case: Case) -> Iterator[Finding]:
    for name, stack in case.run.lost_tangents.items():
        yield CAUSE.finding(
            [name],
            f"{name} has no forward-mode rule, so its tangent is silently zero",
            "call the op from a torchrules.Rule, which derives forward mode from a vjp; or use reverse mode",
            locate_stack(stack, "a tangent goes in and none comes out"),
            *_callers(stack),
        )
    for rule in case.rules:
        jvp = rule.methods.get("jvp")
        if rule.is_rule or not rule.nested_jvp or jvp is None or "_set_fwd_grad_enabled" in jvp.co_names:
            continue
        reads_nothing = set(jvp.co_names) <= {"clone", "torch"}
        yield CAUSE.finding(
            [rule.name],
            f"forward mode is off inside {rule.name}.jvp, so forward over forward is silently zero",
            f"use jacfwd(jacrev(f)) or torch.func.hessian, or write {rule.name} as a torchrules.Rule",
            locate_stack(rule.nested_jvp, "applied under two forward-mode transforms"),
            locate_definition(jvp, "the outer transform does not differentiate this"),
            *_callers(rule.nested_jvp),
            excuse="its slope looks constant, so zero may be right" if reads_nothing else None,
        )


def _callers(stack: Stack) -> list[Location | None]:
    return [locate(site, "called from here") for site in user_sites(stack)[1:]]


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
