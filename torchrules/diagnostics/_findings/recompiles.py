"""A rule made Dynamo compile the same code again and again."""

import ast
import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import expression_at, locate
from torchrules.diagnostics._findings._shared.wording import defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleFacts


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        reasons = [reason for reason in rule.recompile_reasons if _concerns(rule, reason)]
        if rule.retraced is not None and len(reasons) >= 2:
            site, times, _ = rule.retraced
            yield CAUSE.finding(
                [rule.name],
                f"{rule.name} keeps recompiling the graph ({times} times)",
                "pass the value that changes as a tensor, and not as a Python value or class attribute",
                locate(site, "compiled again for each new value"),
                defined_at(rule),
                severity="warning",
                evidence=[f"Dynamo's guard: {reasons[-1].splitlines()[0].partition('#')[0].strip()}"],
            )


def _concerns(rule: RuleFacts, reason: str) -> bool:
    """Whether the guard that failed is on the rule itself or on one of its arguments, and not on a shape."""
    guard = reason.partition("#")[0]
    if re.search(r"size mismatch|stride mismatch|GLOBAL_STATE|requires_grad|dtype mismatch", guard):
        return False
    call = expression_at(rule.retraced[0]) if rule.retraced and rule.retraced[0] else None
    applies = [node for node in ast.walk(call) if isinstance(node, ast.Call)] if call else []
    names = {
        getattr(node, "id", None) or getattr(node, "attr", None)
        for each in applies
        for node in ast.walk(each)
    }
    return not (names - {"self", None} | {rule.name}).isdisjoint(re.findall(r"\w+", guard))


CAUSE = Cause(
    "recompiles",
    "unstable",
    "A custom rule keeps recompiling a compiled graph.",
    """
    A Python value that a rule is given, or reads from its class, is baked into the graph. If it changes on
    every step, so does the graph, until Dynamo gives up and runs the code eagerly.
    """,
    check=check,
)
