"""A backward disagrees with finite differences of its forward.

`--verify` records inputs and gradients as the script runs, and afterwards runs `forward` again in double
precision at nearby points. A backward that ignores `grad_output` passes a test of `y.sum()` and fails here.

It is a note if the forward is measured to be flat, to jump or to be the identity, or the backward to clip.
So is a difference between 0.2% and 4%. A class with `surrogate = True` is not compared.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect, Sign
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.wording import argument_name, backward_returns_at, defined_at
from torchrules.diagnostics._record.facts import Comparison


def check(case: Case) -> Iterator[Fault]:
    for rule in case.rules:
        found = [each for each in rule.comparisons or () if each.order == 1]
        if not found:
            continue
        # One sample may not show a jump or a flat stretch that most others do.
        plain = [each for each in found if not (each.surrogate or each.is_slight)]
        first = (
            plain[0] if 2 * len(plain) >= len(found) else next(each for each in found if each not in plain)
        )
        slopes = f"it gives {first.claimed:.3g}, and finite differences give {first.measured:.3g}"
        yield Fault(
            Effect.WRONG,
            f"{rule.name}'s derivative for {argument_name(rule, first.argument)} disagrees with finite differences",
            _hint(first),
            backward_returns_at(rule, "this is not the derivative of forward"),
            [defined_at(rule)],
            names=[rule.name],
            evidence=[f"along one direction {slopes}"],
            signs=[first.surrogate and Sign.SURROGATE, first.is_slight and Sign.SLIGHT],
        )


def _hint(comparison: Comparison) -> str:
    if comparison.surrogate:
        return "check the formula; if it is, `surrogate = True` in the class says so"
    if comparison.stateful:
        return "run alone, it gives another result: keep what backward needs on ctx, where no other call changes it"
    return "check the formula, and that it is multiplied by the incoming gradient"


CAUSE = Cause("backward-disagrees", "grad-wrong", Rank.VALUE, __doc__, check=check)
