"""A Function or custom op silently gives zero in forward mode.

A `torch.library.custom_op` has only a reverse rule, and under `torch.func.jvp` its tangent is zero. Inside
an `autograd.Function`'s `jvp` forward mode is off, so `jacfwd(jacfwd(f))` loses the second derivative.

A `torchrules.Rule` is right in both cases.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.stacks import Stack, user_sites
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places


def check(analysis: Analysis) -> Faults:
    for name, stack in analysis.run.lost_tangents.items():
        yield Fault(
            Effect.WRONG,
            f"{name} has no forward-mode rule, so its tangent is silently zero",
            "call the op from a torchrules.Rule, which derives forward mode from a vjp; or use reverse mode",
            locate(stack, "a tangent goes in and none comes out"),
            _callers(stack),
            names=[name],
        )
    for rule in analysis.rules:
        jvp, stack = rule.methods.get("jvp"), rule.events["nested jvp"].detail
        if not rule.is_rule and stack and jvp and "_set_fwd_grad_enabled" not in jvp.co_names:
            yield Fault(
                Effect.WRONG,
                f"forward mode is off inside {rule.name}.jvp, so forward over forward is silently zero",
                f"use jacfwd(jacrev(f)) or torch.func.hessian, or write {rule.name} as a torchrules.Rule",
                locate(stack, "applied under two forward-mode transforms"),
                [
                    places.of_function(jvp, "the outer transform does not differentiate this"),
                    *_callers(stack),
                ],
                names=[rule.name],
                signs=[not rule.events["jvp holds tensors"] and Sign.CONSTANT_SLOPE],
            )


def _callers(stack: Stack) -> list[Location | None]:
    return [locate(site, "called from here") for site in user_sites(stack)[1:]]


CAUSE = Cause("tangent-lost", "transform-unsupported", "value", __doc__, check=check)
