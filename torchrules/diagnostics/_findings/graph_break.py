"""A rule split a compiled graph."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.places import defined_at
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        if rule.graph_break is not None:
            site, reason = rule.graph_break
            hint = "mark the methods that cannot be traced with @torchrules.opaque"
            yield CAUSE.finding(
                [rule.name],
                f"{rule.name} breaks the compiled graph",
                hint if rule.is_rule else f"write it as a torchrules.Rule, which compiles whole; {hint}",
                locate(site, "compiled code stops here and runs the rule eagerly"),
                defined_at(rule),
                severity="warning" if rule.whose == "user" else "note",
                evidence=[f"Dynamo: {reason}"],
            )


CAUSE = Cause(
    "graph-break",
    "unstable",
    "A custom rule breaks a compiled graph.",
    """
    Dynamo cannot trace an `autograd.Function` that has a `jvp`, prints, or branches on a tensor's value. It
    splits the graph there, which costs speed and fails under `fullgraph=True`.
    """,
    check=check,
)
