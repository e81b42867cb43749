"""Part of the forward pass runs with grad mode off.

Under `no_grad` or `inference_mode` nothing is recorded, and `torch.set_grad_enabled(False)` stays in
force until it is undone. Cloning the result afterwards does not bring the graph back.

To freeze a backbone, call `requires_grad_(False)` on it, or leave it out of the optimizer.
"""

import ast
import re
from dataclasses import replace

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import GradSwitch
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places


def blame(cut: Cut) -> Blame | None:
    switch = cut.value.grad_off
    if switch is None:
        return None
    ran = locate(cut.site, "this runs without a graph")
    found = Blame(_switch_location(switch) or ran, _hint(switch), [ran])
    if cut.is_stored:
        hint = (
            f"the result was kept from a call under {switch.kind}: in training, compute it again in each step"
        )
        return replace(found, hint=hint)
    return replace(found, may_freeze=switch.kind != "set_grad_enabled")


def check(analysis: Analysis) -> Faults:
    """Find grad mode still off at a failed backward pass, which shows even if that pass was not traced."""
    fatal = analysis.fatal
    if fatal and fatal.grad_off and not analysis.cuts:
        leaves, switch = list(analysis.missing), fatal.grad_off
        message = Says("gets no gradient") if leaves else "the loss has no graph"
        place, related = _switch_location(switch), [places.of_backward(fatal)]
        yield Fault(
            Effect.FAILED, message, _hint(switch), place, related, leaves, about=[fatal], explains=[fatal]
        )


def _switch_location(switch: GradSwitch) -> Location | None:
    note = "grad mode is turned off here"
    place = locate(switch.site, note)
    decorated = switch.decorated
    if not (decorated and (function := syntax.definition_of(decorated.code)) and function.decorator_list):
        return place
    named = (each for each in function.decorator_list if re.search("grad|inference", ast.dump(each)))
    decorator = places.of_node(decorated.code.co_filename, next(named, function.decorator_list[0]), note)
    return places.beneath(place, decorator) if decorated.whose == "library" else decorator


def _hint(switch: GradSwitch) -> str:
    if switch.kind == "set_grad_enabled":
        return "turn grad mode back on for training; `with torch.no_grad():` restores it by itself"
    return f"run this outside {switch.kind} in training"


CAUSE = Cause("grad-mode-off", "grad-none", "cut by grad mode", __doc__, check=check, blame=blame)
