"""With `--verify`: a backward is not the derivative of its forward."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import argument_name
from torchrules.diagnostics._findings._writing.places import backward_returns_at, defined_at, first_applied_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Comparison


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        found = [each for each in rule.comparisons if each.order == 1]
        if not found:
            continue
        first = found[0]
        surrogate = next((each.surrogate for each in found if each.surrogate), None)
        # A Rule's arguments are compared tensor by tensor, so a position there may not be a parameter's.
        argument = f"argument {first.argument + 1}" if rule.is_rule else argument_name(rule, first.argument)
        yield CAUSE.finding(
            [rule.name],
            f"{rule.name}'s derivative for {argument} disagrees with finite differences",
            _hint(first, surrogate),
            backward_returns_at(rule, "this is not the derivative of forward") or first_applied_at(rule),
            defined_at(rule),
            severity="error" if rule.whose == "user" else "note",
            evidence=[
                f"along one direction it gives {first.claimed:.3g}, and finite differences give {first.measured:.3g}"
            ],
            excuse=surrogate and f"it looks like a surrogate: {surrogate}",
        )


def _hint(comparison: Comparison, surrogate: str | None) -> str:
    if surrogate:
        return "nothing to do if that is meant; a torchrules.Rule can say so with `surrogate = True`"
    if comparison.stateful:
        return "run alone, it gives another result: keep what backward needs on ctx, where no other call changes it"
    return "check the formula, and that it is multiplied by the incoming gradient"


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
