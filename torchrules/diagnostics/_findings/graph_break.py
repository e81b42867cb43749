"""A custom rule breaks a compiled graph.

Dynamo cannot trace an `autograd.Function` that has a `jvp`, prints, or branches on a tensor's value. It
splits the graph there, which costs speed and fails under `fullgraph=True`.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect, Sign
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.wording import defined_at


def check(case: Case) -> Iterator[Fault]:
    for rule in case.rules:
        if event := rule.events["graph break"]:
            hint = "mark the methods that cannot be traced with @torchrules.opaque"
            yield Fault(
                Effect.FRAGILE,
                f"{rule.name} breaks the compiled graph",
                hint if rule.is_rule else f"write it as a torchrules.Rule, which compiles whole; {hint}",
                locate(event.site, "compiled code stops here and runs the rule eagerly"),
                [defined_at(rule)],
                names=[rule.name],
                evidence=[f"Dynamo: {event.detail}"],
                signs=[rule.whose != "user" and Sign.LIBRARY],
            )


CAUSE = Cause("graph-break", "unstable", Rank.ABSENCE, __doc__, check=check)
