"""A gradient is used in a loss, but was computed without create_graph.

By default `torch.autograd.grad` returns plain numbers. A gradient penalty or a physics residual built
from them changes the value of the loss and adds nothing to its gradient.

Pass `create_graph=True`. If the gradient is meant to be a constant, say so with `.detach()`.
In the inner update of meta-learning it is a note, since the first-order form is a method of its own.
"""

from collections.abc import Iterator

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect, Sign, graph, losses
from torchrules.diagnostics._record.facts import Pass, Value
from torchrules.diagnostics._record.op_kinds import ADDS, SUMS
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places

_HINT = "pass create_graph=True, so that the gradient can be differentiated in its turn"
#: The ops that show that a gradient is meant as a constant.
_DELIBERATE = graph.STOPS | {"sign"}


def blame(cut: Cut) -> Blame | None:
    if cut.value.derivative is None:
        return None
    return Blame(locate(cut.site, "the result has no graph"), _HINT)


def check(analysis: Analysis) -> Faults:
    for during in analysis.training:
        values = analysis.values_in(during)
        if not any(map(_is_a_gradient, values)):
            continue
        terms = [term for term, _ in losses.constant_terms(during) if term.scalar]
        penalties = [gradient for term in terms for gradient in _constant_gradients_in([term])]
        residuals = [
            gradient for gradient in _in_a_residual(values) if _is_of_a_trained_model(gradient, during)
        ]
        later = [each for each in analysis.passes_like(during) if each.index > during.index]
        # A gradient that is in a later step's loss too was stored, as a Fisher matrix is.
        terms_later = [term for each in later[:1] for term, _ in losses.constant_terms(each)]
        kept = set(graph.ancestry(terms_later, lambda _, parent: not parent.tracked))
        for gradient in (each for each in (*penalties, *residuals) if each not in kept):
            message = "a gradient is used in the loss as a constant, so nothing is trained through it"
            yield _fault(gradient, message, during)
        for gradient in _in_an_inner_update(during):
            message = "an update inside the loss uses a gradient as a constant, so its second-order terms are left out"
            yield _fault(gradient, message, during, Sign.FIRST_ORDER)


def _fault(gradient: Value, message: str, during: Pass, *signs: Sign) -> Fault:
    hint = _HINT if gradient.derivative else "take it with torch.autograd.grad(..., create_graph=True)"
    place = locate(gradient.site, "the result has no graph")
    return Fault(Effect.WEAKENED, message, hint, place, [places.of_backward(during)], signs=signs)


def _in_an_inner_update(during: Pass) -> Iterator[Value]:
    """The gradients in `w - lr * g`, where the loss is differentiated through the very `w` that they were taken for."""
    for update in (value for value in during.reached if value.op in ADDS):
        constants = [parent for parent in update.parents if parent.live and not parent.tracked]
        behind = graph.ancestry(
            constants, lambda value, parent: not parent.tracked and not _is_deliberate(value)
        )
        for gradient in (each for each in behind if not each.tracked):
            inputs = gradient.derivative.inputs if gradient.derivative else ()
            is_own = any(parent in inputs for parent in graph.tracked_parents(update))
            if is_own and any(leaf.optimizers for leaf in graph.leaves_behind(update)):
                yield gradient


def _is_a_gradient(value: Value) -> bool:
    """Whether the value is a result of `autograd.grad`, or a `.grad`."""
    return value.derivative is not None or value.op == "grad"


def _constant_gradients_in(values: list[Value]) -> list[Value]:
    def carries(value: Value, parent: Value) -> bool:
        return not parent.tracked and value.floating and not _is_deliberate(value)

    # The pass that makes a gradient ends an epoch. One from before that was stored, as a Fisher matrix is.
    oldest = values[0].epoch - 1
    behind = graph.ancestry(values, carries)
    return [
        value for value in behind if _is_a_gradient(value) and not value.tracked and value.epoch >= oldest
    ]


def _is_deliberate(value: Value) -> bool:
    """Whether the user stopped the gradient, unlike `autograd.functional`, which detaches its own results."""
    if value.op not in _DELIBERATE:
        return False
    same_call = graph.ancestry([value], lambda _, parent: parent.site is value.site)
    return not any(each.derivative for each in same_call)


def _in_a_residual(values: list[Value]) -> list[Value]:
    """The derivatives with respect to an input that go into the loss, and not into the model as an attack's do."""
    constants = _constants_after_the_model(loss=values[0])
    if not constants:
        return []
    layers = filter(graph.parameters_used_by, values)
    into_model = set(
        graph.ancestry(parent for layer in layers for parent in layer.parents if not parent.tracked)
    )
    return [
        each for each in _constant_gradients_in(constants) if _is_of_an_input(each) and each not in into_model
    ]


def _constants_after_the_model(loss: Value) -> list[Value]:
    def is_after_the_model(value: Value, parent: Value) -> bool:
        return parent.tracked and not graph.parameters_used_by(value) and not value.call

    found = []
    for value in graph.ancestry([loss], is_after_the_model):
        # As a factor, a constant gradient is a weight or a preconditioner, and shapes the gradient as it is.
        if (value.op in SUMS or "loss" in value.op) and not graph.parameters_used_by(value):
            found += [parent for parent in value.parents if not parent.tracked and not parent.scalar]
    return found


def _is_of_a_trained_model(gradient: Value, during: Pass) -> bool:
    """Whether the gradient is of a model that this pass trains. Another's is a target, as in guidance."""
    behind = graph.leaves_behind(*gradient.parents)
    return any(leaf in during.received and leaf.is_weight for leaf in behind)


def _is_of_an_input(gradient: Value) -> bool:
    derivative = gradient.derivative
    return derivative is not None and derivative.of_leaves and not derivative.of_parameters


CAUSE = Cause("missing-create-graph", "grad-wrong", "cut by a call", __doc__, check=check, blame=blame)
