"""autograd.grad is asked about a tensor that the output was not computed from.

A slice, view or copy of the input is a new tensor. Unless the output was computed from that very tensor,
there is no gradient for it, and `allow_unused=True` turns the error into a quiet `None`.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, graph
from torchrules.diagnostics._record.facts import LeafFacts, Pass, Value
from torchrules.diagnostics._record.stacks import user_site
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate

#: If `torch.func` ran a backward pass, it is among this many innermost frames of its stack.
_TRANSFORM_DEPTH = 4
_ASKED = "its gradient is asked for here"


def check(analysis: Analysis) -> Faults:
    for during in analysis.passes:
        unanswered = {
            value: leaf
            for value, leaf in during.asked.items()
            if not leaf.gradients and value not in during.reached
        }
        if not unanswered:
            continue
        if graph.is_under_torch_func(during.stack[:_TRANSFORM_DEPTH]):
            yield from _ignored_parameters(list(unanswered.values()), during, analysis)
        else:
            yield from _wrong_inputs(unanswered, during, analysis)


def _wrong_inputs(unanswered: dict[Value, LeafFacts], during: Pass, analysis: Analysis) -> Faults:
    used = set(analysis.values_in(during))
    gave_nothing = during.failed or not during.received
    for value, leaf in unanswered.items():
        if value in used or leaf.is_parameter:
            continue
        is_slice_or_copy = not used.isdisjoint(graph.ancestry([value]))
        required_grad_too_late = not value.used or value.serial > max(root.serial for root in during.roots)
        if is_slice_or_copy or (required_grad_too_late and gave_nothing):
            name = f"`{leaf.name}`" if leaf.name else "this input"
            yield Fault(
                Effect.NO_GRADIENT,
                f"the output was not computed from {name}, so autograd.grad has no gradient for it",
                "compute the output from this very tensor, or ask for the original and index the result",
                locate(value.site or user_site(during.stack), "the output does not depend on this tensor"),
                [locate(during.stack, _ASKED)],
                names=[leaf.name] if leaf.name else [],
                about=[leaf],
                explains=[leaf],
            )


def _ignored_parameters(asked: list[LeafFacts], during: Pass, analysis: Analysis) -> Faults:
    """The fault of a `torch.func` call that ignores its argument and uses the module's own parameters."""
    values = analysis.values_in(during)
    if during.received or any(value.derivative for value in values):
        return
    shapes = {leaf.shape for leaf in asked}
    layers = [
        value for value in values if any(leaf.shape in shapes for leaf in graph.parameters_used_by(value))
    ]
    if shapes == {leaf.shape for layer in layers for leaf in graph.leaves_used_by(layer)}:
        yield Fault(
            Effect.NO_GRADIENT,
            "the function uses the module's own parameters and not its argument, so every gradient is zero",
            "call the module as torch.func.functional_call(module, parameters, inputs)",
            locate(layers[0].site, "this does not use the argument"),
            [locate(during.stack, _ASKED)],
            asked,
        )


CAUSE = Cause("not-an-ancestor", "grad-none", "wrong tensor", __doc__, check=check)
