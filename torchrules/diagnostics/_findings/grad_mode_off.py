"""Part of the forward pass runs with grad mode off.

Under `no_grad` or `inference_mode` nothing is recorded, and `torch.set_grad_enabled(False)` stays in
force until it is undone. Cloning the result afterwards does not bring the graph back.

To freeze a backbone, call `requires_grad_(False)` on it, or leave it out of the optimizer.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Blame, Cut
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import beneath, definition_of, locate, locate_node
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank, Says
from torchrules.diagnostics._findings._writing.wording import backward_ran_at
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import GradSwitch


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


def check(case: Case) -> Iterator[Fault]:
    """Grad mode that is still off at a backward pass shows even when that pass was not traced."""
    fatal = case.fatal
    if fatal and fatal.grad_off and not case.cuts:
        leaves, switch = list(case.starved), fatal.grad_off
        message = Says("gets no gradient") if leaves else "the loss has no graph"
        place, related = _switch_location(switch), [backward_ran_at(fatal)]
        yield Fault(
            Effect.FAILED, message, _hint(switch), place, related, leaves, about=[fatal], explains=[fatal]
        )


def _switch_location(switch: GradSwitch) -> Location | None:
    note = "grad mode is turned off here"
    place = locate(switch.site, note)
    if (
        switch.decorated
        and (code := switch.decorated.code)
        and (function := definition_of(code))
        and (decorators := function.decorator_list)
    ):
        named = (each for each in decorators if re.search("grad|inference", ast.dump(each)))
        decorator = locate_node(code.co_filename, next(named, decorators[0]), note)
        return beneath(place, decorator) if switch.decorated.whose == "library" else decorator
    return place


def _hint(switch: GradSwitch) -> str:
    if switch.kind == "set_grad_enabled":
        return "turn grad mode back on for training; `with torch.no_grad():` restores it by itself"
    return f"run this outside {switch.kind} in training"


CAUSE = Cause("grad-mode-off", "grad-none", Rank.CUT_BY_GRAD_MODE, __doc__, check=check, blame=blame)
