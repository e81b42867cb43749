"""A Function fails under vmap, forward mode or double backward.

An `autograd.Function` needs `setup_context` for `torch.func`, a `jvp` for forward mode, a `vmap` rule for
batching, and a differentiable `backward` for second derivatives.

A `torchrules.Rule` derives all of these from one derivative, and `torchrules.from_function(Fn)` does so
for a Function that you cannot edit.
"""

import re

from torchrules.diagnostics._analysis import Analysis, Effect, rules, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Crash, RuleFacts
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places

_UNDER_VMAP = re.compile(r"vmap|[Bb]atching rule|BatchedTensor|functorch|doesn't have storage|data pointer")


def check(analysis: Analysis) -> Faults:
    crash = analysis.run.crash
    if crash is not None and crash.rule is not None:
        yield from _refusal(crash, crash.rule)
    for rule in analysis.rules:
        if not rule.once_differentiable or not rule.events["create_graph"]:
            continue
        if analysis.crashed_with("once_differentiable") or analysis.differentiated_twice(rule):
            yield Fault(
                Effect.FAILED,
                f"{rule.name} is once_differentiable, but its gradient is differentiated again",
                "remove the decorator if backward uses only torch ops on saved inputs, or write a torchrules.Rule",
                places.inside_rule(rule, _decorator(rule)),
                [places.of_backward(crash)],
                rule=rule,
            )


def _decorator(rule: RuleFacts) -> Location | None:
    code = rules.backward_code(rule)
    if code is None or (function := syntax.definition_of(code)) is None:
        return None
    node = function.decorator_list[-1] if function.decorator_list else function
    return places.of_node(code.co_filename, node, "this forbids a second derivative")


def _refusal(crash: Crash, rule: RuleFacts) -> Faults:
    inside = next((site for site in crash.stack if site.code in rule.methods.values()), None)
    if crash.method == "jvp" and "jvp" not in rule.methods:
        problem = "has no jvp, so it does not work in forward mode"
    elif "setup_context" in crash.message and "setup_context" not in rule.methods:
        problem = "takes ctx in forward, so torch.func refuses it"
    elif crash.under_transform and _UNDER_VMAP.search(crash.message):
        problem = "cannot run under this torch.func transform" if inside else "has no vmap rule"
    else:
        return
    call = locate(crash.stack, "it fails here")
    own = locate(inside, "this fails under the transform") or places.of_rule(rule)
    yield Fault(
        Effect.FAILED,
        f"{rule.name} {problem}",
        f"use torchrules.from_function({rule.name}).apply, or write it as a torchrules.Rule, which works in every mode",
        own if rule.whose == "user" else places.beneath(call, own),
        [call, places.of_rule(rule)],
        names=[rule.name],
        about=[rule],
    )


CAUSE = Cause("transform-unsupported", "transform-unsupported", "value", __doc__, check=check)
