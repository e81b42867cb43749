"""A backward was differentiated, and its own derivative is wrong."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import ancestry
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, backward_returns_at, defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Pass, RuleFacts


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        measured = next((each for each in rule.comparisons if each.order == 2), None)
        if rule in case.claimed or not (measured or rule.backward_left_graph) or rule.once_differentiable:
            continue
        during = differentiated_twice(rule, case)
        if during is not None:
            yield CAUSE.finding(
                [rule.name],
                f"the second derivative through {rule.name} is wrong",
                "save the inputs or outputs and compute backward from them with torch ops, or write a torchrules.Rule",
                backward_returns_at(rule, "part of this has no graph back to the inputs")
                or backward_ran_at(during),
                defined_at(rule),
                backward_ran_at(during),
                evidence=[
                    f"it is {measured.claimed:.3g} where finite differences give {measured.measured:.3g}"
                    if measured
                    else None
                ],
            )


def differentiated_twice(rule: RuleFacts, case: Case) -> Pass | None:
    """A pass whose loss was computed from the result of this rule's backward."""
    for during in case.passes if rule.built_graph else ():
        values = ancestry(during.roots, lambda value, _: value.op not in ("detach", "data"))
        if any(
            each.derivative and each.derivative.create_graph and rule in each.derivative.rules
            for each in values
        ):
            return during
    return None


CAUSE = Cause(
    "second-order-wrong",
    "grad-wrong",
    "A backward is right, and differentiating it gives a wrong result.",
    """
    Values computed inside `forward`, or in NumPy, have no graph. A `backward` that uses them gives the right
    gradient, and silently drops terms of the second derivative that a gradient penalty or a force needs.
    Finding most such cases takes `--verify`.

    A `torchrules.Rule` gives the right second derivative or raises an error.
    """,
    check=check,
)
