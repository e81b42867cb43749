"""Compiling or exporting dropped a Function's backward.

`torch.export`, `torch.fx` and `torch.compile(torch.func.grad(f))` record the ops of an
`autograd.Function`'s `forward` and forget its `backward`. Gradients through that graph are those of the
ops. Exporting for inference alone is fine, and is not reported.

A `torchrules.Rule` keeps its derivative under compile and export.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, rules
from torchrules.diagnostics._record.facts import Pass, RuleFacts
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places

_TOOLS = {"compile": "torch.compile around torch.func", "export": "torch.export", "fx": "torch.fx"}
_HINTS = {
    "compile": "write {0} as a torchrules.Rule, or do not compile the torch.func call",
    "export": "train the eager module and export afterwards, or write {0} as a torchrules.Rule, which export keeps",
    "fx": "wrap the call in a function that is registered with torch.fx.wrap, or train the eager module",
}


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        if not rule.dropped or not rule.has_derivative:
            continue
        during = _pass_through_a_program(rule, analysis)
        # An exported or traced program does no harm unless it is trained afterwards.
        harmful = [
            each for each in rule.dropped if each.tool == "compile" or (during and each.epoch < during.index)
        ]
        if not harmful:
            continue
        dropping = harmful[-1]
        call = locate(dropping.applied, "only the forward of this call is in the graph")
        tracing = locate(dropping.traced, "traced here")
        preferred = call if dropping.tool == "compile" else tracing
        yield Fault(
            Effect.WRONG,
            f"{_TOOLS[dropping.tool]} drops {rule.name}'s backward and differentiates its forward instead",
            _HINTS[dropping.tool].format(rule.name),
            preferred or call or tracing,
            [call, places.of_rule(rule), places.of_backward(during) if during else tracing],
            names=[rule.name],
            explains=[rule, *analysis.missing_or_zero(analysis.run.leaves)],
        )


def _pass_through_a_program(rule: RuleFacts, analysis: Analysis) -> Pass | None:
    """A pass through an exported or traced program in which the rule's derivative did not run."""
    for during in analysis.passes:
        modules = (value.module for value in analysis.values_in(during) if value.tracked and value.module)
        if any(module.is_program for module in modules) and rule not in rules.rules_fired_in(during):
            return during
    return None


CAUSE = Cause("rule-dropped", "rule-bypassed", "bypass", __doc__, check=check)
