"""A gradient was used in a loss as a constant."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut, ancestry
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.terms import constant_terms
from torchrules.diagnostics._findings._shared.wording import backward_ran_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Value

_HINT = "pass create_graph=True, so that the gradient can be differentiated in its turn"


def blame(cut: Cut) -> Blame | None:
    if cut.value.derivative is None:
        return None
    return Blame(locate(cut.site, "the result has no graph"), _HINT)


def check(case: Case) -> Iterator[Finding]:
    for during in case.passes:
        values = case.history(during).values
        if not any(value.derivative or value.op == "grad" for value in values):
            continue
        constants = [
            each for term, _ in constant_terms(during) if term.scalar for each in _gradients_in([term])
        ]
        for gradient in (*constants, *_mixed_in(values)):
            hint = (
                _HINT if gradient.derivative else "take it with torch.autograd.grad(..., create_graph=True)"
            )
            yield CAUSE.finding(
                [],
                "a gradient is used in the loss as a constant, so nothing is trained through it",
                hint,
                locate(gradient.site, "the result has no graph"),
                backward_ran_at(during),
                severity="error" if gradient in constants else "warning",
            )


def _gradients_in(values: list[Value]) -> list[Value]:
    behind = ancestry(
        values, lambda value, parent: not parent.tracked and value.floating and not _is_deliberate(value)
    )
    return [
        v
        for v in behind
        if not v.tracked and (v.derivative or v.op == "grad") and v.epoch >= values[0].epoch - 1
    ]


def _is_deliberate(value: Value) -> bool:
    """`autograd.functional` detaches its results itself, within the one call that the user wrote."""
    if value.op not in _DELIBERATE:
        return False
    same_call = ancestry([value], lambda _, parent: parent.site is value.site)
    return not any(each.derivative for each in same_call)


def _mixed_in(values: list[Value]) -> list[Value]:
    """Derivatives with respect to an input that go into a residual. An adversarial example goes into the model."""
    loss_side = ancestry(
        values[:1], lambda value, parent: parent.tracked and not _is_layer(value) and not value.call
    )
    into_model = ancestry(
        parent for value in values if _is_layer(value) for parent in value.parents if not parent.tracked
    )
    constants = [
        p
        for value in loss_side
        if not _is_layer(value) and "solve" not in value.op  # A Newton step holds its matrix constant.
        for p in value.parents
        if not p.tracked and not p.scalar
    ]
    found = _gradients_in(constants) if constants else []
    return [
        v
        for v in found
        if v.derivative and not v.derivative.of_parameters and v not in into_model and _at_input(v)
    ]


def _is_layer(value: Value) -> bool:
    return any(parent.leaf and parent.leaf.is_parameter for parent in value.parents)


def _at_input(gradient: Value) -> bool:
    return gradient.derivative is not None and gradient.derivative.of_leaves


_DELIBERATE = frozenset({"detach", "data", "sign"})

CAUSE = Cause(
    "missing-create-graph",
    "grad-wrong",
    "A gradient is used in a loss, but was computed without create_graph.",
    """
    By default `torch.autograd.grad` returns plain numbers. A gradient penalty or a physics residual built
    from them changes the value of the loss and adds nothing to its gradient.

    Pass `create_graph=True`. If the gradient is meant to be a constant, say so with `.detach()`.
    """,
    check=check,
    blame=blame,
)
