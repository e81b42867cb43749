"""Backward fails because it reaches a graph that an earlier pass has freed.

A recurrent state, a running total or a memory bank was carried into the next step with its graph; or a tensor was
computed once before the loop; or two losses share a forward pass. `retain_graph=True`, which torch suggests, is right
only in the last case.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, graph
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Backprop
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places, wording


def check(analysis: Analysis) -> Faults:
    during = analysis.fatal
    if during is None or "backward through the graph a second time" not in during.error:
        return
    freed = [value for value in during.freed if value.backprop]
    spent = next((root.backprop for root in during.roots if root.backprop), None)
    ran = places.of_backward(during)
    if spent:
        message, hint = "backward runs twice from one loss", "compute the loss again, or call backward once"
        place, related = ran, [_freed_at(spent), locate(during.roots[0].site, "the loss is made here")]
    elif carried := graph.carried_over(during, *freed):
        user, old = carried
        message = "a tensor is carried into the next step with a graph that backward has freed"
        hint = "detach it between steps; for a loss, keep its .item()"
        if graph.is_made_once(during, old):
            hint = "compute it inside the loop"
        place = places.of_carrying(during, user, old)
        related = [locate(user.site, "it is used here"), locate(old.site, "it is made here"), ran]
    elif shared := graph.crossing(during, freed, lambda value: value.backprop is not None):
        user, old = shared
        message = "two losses share a part of their graph, and the first backward pass has freed it"
        hint = "detach it for the loss that must not train it; if both must, call backward once, on their sum"
        place = _freed_at(old.backprop) if old.backprop else ran
        related = [
            locate(old.site, "this is in both graphs"),
            locate(user.site, "the second loss uses it here"),
            ran,
        ]
    else:
        message = "backward reaches a graph that an earlier pass has freed"
        hint = "detach what is kept from one step to the next"
        place, related = locate(during.carrier, "this tensor leads to that graph"), [ran]
        if place:
            hint = f"compute it inside the loop, or {hint}"
    evidence = [None if during.traced else wording.NOT_TRACED]
    yield Fault(Effect.FAILED, message, hint, place or ran, related, evidence=evidence)


def _freed_at(backprop: Backprop) -> Location | None:
    return locate(backprop.stack, "this frees the graph")


CAUSE = Cause("backward-twice", "backward-failed", "crash or checkpoint", __doc__, check=check)
