"""With `--verify`: a backward is not the derivative of its forward."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import backward_returns_at, defined_at
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        found = [each for each in rule.comparisons if each.order == 1]
        if not found:
            continue
        reason = next((each.surrogate for each in found if each.surrogate), None)
        first = found[0]
        yield CAUSE.finding(
            [rule.name],
            f"{rule.name}'s derivative for argument {first.argument + 1} disagrees with finite differences",
            "nothing to do if that is meant; a torchrules.Rule can say so with `surrogate = True`"
            if reason
            else "run alone, it gives another result: keep what backward needs on ctx, where no other call changes it"
            if first.stateful
            else "check the formula, and that it is multiplied by the incoming gradient",
            backward_returns_at(rule, "this is not the derivative of forward")
            or next((locate(site) for site in rule.calls), None),
            defined_at(rule),
            severity="note" if reason or rule.whose != "user" else "error",
            evidence=[
                f"along one direction it gives {first.claimed:.3g}, and finite differences give {first.measured:.3g}",
                reason and f"it looks like a surrogate: {reason}",
            ],
        )


CAUSE = Cause(
    "backward-disagrees",
    "grad-wrong",
    "A backward disagrees with finite differences of its forward.",
    """
    `--verify` records inputs and gradients as the script runs, and afterwards runs `forward` again in double
    precision at nearby points. A backward that ignores `grad_output` passes a test of `y.sum()` and fails here.

    A flat or identity forward, or a backward that passes the gradient through or clips it, is taken for a
    deliberate surrogate and gets a note.
    """,
    check=check,
)
