"""Tracing kept a Function's forward and left its backward behind."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Pass, RuleFacts

_HINTS = {
    "compile": "write {0} as a torchrules.Rule, or do not compile the torch.func call",
    "export": "train the eager module and export afterwards, or write {0} as a torchrules.Rule, which export keeps",
    "fx": "wrap the call in a function that is registered with torch.fx.wrap, or train the eager module",
}
_TOOLS = {"compile": "torch.compile around torch.func", "export": "torch.export", "fx": "torch.fx"}


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        during = _training_a_program(case, rule) if rule.dropped else None
        harmful = [
            each for each in rule.dropped if each.tool == "compile" or (during and each.epoch < during.index)
        ]
        if not harmful or not rule.has_derivative:
            continue
        tool, applied, traced = harmful[-1].tool, harmful[-1].applied, harmful[-1].traced
        case.claimed.update(
            [rule, *(leaf for leaf in case.run.leaves if leaf.zero_streak or leaf in case.starved)]
        )
        call = locate(applied, "only the forward of this call is in the graph")
        tracing = locate(traced, "traced here")
        yield CAUSE.finding(
            [rule.name],
            f"{_TOOLS[tool]} drops {rule.name}'s backward and differentiates its forward instead",
            _HINTS[tool].format(rule.name),
            (call or tracing) if tool == "compile" else (tracing or call),
            call,
            defined_at(rule),
            backward_ran_at(during) if during else tracing,
        )


def _training_a_program(case: Case, rule: RuleFacts) -> Pass | None:
    for during in case.passes:
        through_program = any(
            value.module and value.module.is_program for value in case.history(during).values if value.tracked
        )
        if through_program and not any(value.call and value.call.rule is rule for value in during.reached):
            return during
    return None


CAUSE = Cause(
    "rule-dropped",
    "rule-bypassed",
    "Compiling or exporting dropped a Function's backward.",
    """
    `torch.export`, `torch.fx` and `torch.compile(torch.func.grad(f))` record the ops of an
    `autograd.Function`'s `forward` and forget its `backward`. Gradients through that graph are those of the
    ops. Exporting for inference alone is fine, and is not reported.

    A `torchrules.Rule` keeps its derivative under compile and export.
    """,
    check=check,
)
