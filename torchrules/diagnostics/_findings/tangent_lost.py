"""A Function or custom op silently gives zero in forward mode.

A `torch.library.custom_op` has only a reverse rule, and under `torch.func.jvp` its tangent is zero. Inside
an `autograd.Function`'s `jvp` forward mode is off, so `jacfwd(jacfwd(f))` loses the second derivative.

A `torchrules.Rule` is right in both cases.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect, Sign
from torchrules.diagnostics._findings._source.syntax import locate, locate_definition, locate_stack
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Stack, user_sites


def check(case: Case) -> Iterator[Fault]:
    for name, stack in case.run.lost_tangents.items():
        yield Fault(
            Effect.WRONG,
            f"{name} has no forward-mode rule, so its tangent is silently zero",
            "call the op from a torchrules.Rule, which derives forward mode from a vjp; or use reverse mode",
            locate_stack(stack, "a tangent goes in and none comes out"),
            _callers(stack),
            names=[name],
        )
    for rule in case.rules:
        jvp, stack = rule.methods.get("jvp"), rule.events["nested jvp"].detail
        if not rule.is_rule and stack and jvp and "_set_fwd_grad_enabled" not in jvp.co_names:
            yield Fault(
                Effect.WRONG,
                f"forward mode is off inside {rule.name}.jvp, so forward over forward is silently zero",
                f"use jacfwd(jacrev(f)) or torch.func.hessian, or write {rule.name} as a torchrules.Rule",
                locate_stack(stack, "applied under two forward-mode transforms"),
                [locate_definition(jvp, "the outer transform does not differentiate this"), *_callers(stack)],
                names=[rule.name],
                signs=[not rule.events["jvp holds tensors"] and Sign.CONSTANT_SLOPE],
            )


def _callers(stack: Stack) -> list[Location | None]:
    return [locate(site, "called from here") for site in user_sites(stack)[1:]]


CAUSE = Cause("tangent-lost", "transform-unsupported", Rank.VALUE, __doc__, check=check)
