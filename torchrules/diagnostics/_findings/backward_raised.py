"""Code that runs in backward raises an exception.

A Function's `backward` runs outside autocast, is given one gradient for each output, and sees only what `forward` put
on `ctx`. The finding names the line that raised, in a `backward` or a hook, and the forward call that it belongs to.

An exception that the script catches is reported only if the last eight or more passes all raised it, and it is not
about memory.
"""

import itertools
import re

from torchrules.diagnostics._analysis import Analysis, Effect, rules
from torchrules.diagnostics._record.facts import Crash, RuleFacts, headline
from torchrules.diagnostics._record.stacks import user_sites
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places


def check(analysis: Analysis) -> Faults:
    crash = analysis.run.crash
    if analysis.swallowed and analysis.fatal:
        message, place = f"backward raised {analysis.swallowed.reason}", places.of_backward(analysis.fatal)
        hint = (
            "catch only the errors that you expect here; if this one ends the script, the doctor can say more"
        )
        yield Fault(Effect.FAILED, message, hint, place, about=[analysis.fatal])
    if crash is None or crash.under_transform:
        return
    reason = headline(crash.kind, crash.message)
    if crash.message.startswith("grad can be implicitly created only for"):
        hint = "reduce the loss to one real number, with mean() or sum(), or pass backward a gradient of its shape"
        place = locate(crash.stack, "the loss is not a real scalar")
        yield Fault(Effect.FAILED, "backward has no gradient to start from", hint, place)
        return
    rule = crash.rule if crash.method == "backward" and crash.rule and crash.rule.whose != "torch" else None
    fatal, ran = analysis.fatal, places.of_backward(analysis.fatal)
    inner = tuple(itertools.takewhile(lambda site: fatal and site not in fatal.stack, crash.stack))
    place = locate(inner, "this raises")
    if rule and not rule.is_rule and (code := rules.backward_code(rule)):
        place = place or places.of_function(code, "this cannot be called")
        yield Fault(
            Effect.FAILED,
            f"{rule.name}.backward raised {reason}",
            _hint(crash, rule),
            place if user_sites(inner) else places.inside_rule(rule, place),
            [places.of_first_call(rule), ran],
            names=[rule.name],
            about=[crash],
            explains=[rule],
        )
    elif rule is None and user_sites(inner) and fatal:
        hint = "hooks and checkpointed functions run in backward: check what has changed since forward"
        yield Fault(Effect.FAILED, f"backward raised {reason}", hint, place, [ran], about=[crash])


def _hint(crash: Crash, rule: RuleFacts) -> str:
    message = crash.message
    under_autocast = any(call.under_autocast for call in rule.calls.values())
    if under_autocast and re.search(r"dtype|scalar type|type \(", message):
        return "only forward runs under autocast: decorate the two with torch.amp.custom_fwd and custom_bwd"
    if crash.kind is TypeError and "positional argument" in message:
        return "backward takes ctx and then one gradient for each output of forward, as a staticmethod"
    if crash.kind is AttributeError and f"'{rule.name}Backward'" in message:
        return "set that attribute on ctx in forward"
    if "values to unpack" in message or "'tuple'" in message:
        return "ctx.saved_tensors is a tuple of what the last call of save_for_backward was given"
    return "check the shapes and dtypes of the saved tensors and the gradient; torchrules.testing.check runs it alone"


CAUSE = Cause("backward-raised", "backward-failed", "waste", __doc__, check=check)
