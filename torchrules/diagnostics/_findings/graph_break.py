"""A custom rule breaks a compiled graph.

Dynamo cannot trace an `autograd.Function` that has a `jvp`, prints, or branches on a tensor's value. It
splits the graph there, which costs speed and fails under `fullgraph=True`.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        if event := rule.events["graph break"]:
            hint = "mark the methods that cannot be traced with @torchrules.opaque"
            yield Fault(
                Effect.FRAGILE,
                f"{rule.name} breaks the compiled graph",
                hint if rule.is_rule else f"write it as a torchrules.Rule, which compiles whole; {hint}",
                locate(event.site, "compiled code stops here and runs the rule eagerly"),
                rule=rule,
                evidence=[f"Dynamo: {event.detail}"],
                signs=[rule.whose != "user" and Sign.LIBRARY],
            )


CAUSE = Cause("graph-break", "unstable", "absence", __doc__, check=check)
