"""A custom rule keeps recompiling a compiled graph.

A Python value that a rule is given, or reads from its class, is baked into the graph. If it changes on
every step, so does the graph, until Dynamo gives up and runs the code eagerly.
"""

import ast
import re

from torchrules.diagnostics._analysis import Analysis, Effect, syntax
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate

#: Once is normal: Dynamo compiles a second time to make a number dynamic.
_ENOUGH_RECOMPILES = 2
_GUARDS_ON_TENSORS = re.compile("size mismatch|stride mismatch|GLOBAL_STATE|requires_grad|dtype mismatch")


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        if not (event := rule.events["retraced"]):
            continue
        site, (times, reasons) = event.site, event.detail
        names = {rule.name, *_names_in_calls(site)}
        guards = [reason.partition("#")[0] for reason in reasons]
        own = [guard for guard in guards if _is_about(names, guard)]
        if len(own) >= _ENOUGH_RECOMPILES:
            yield Fault(
                Effect.FRAGILE,
                f"{rule.name} keeps recompiling the graph ({times} times)",
                "pass the value that changes as a tensor, and not as a Python value or class attribute",
                locate(site, "compiled again for each new value"),
                rule=rule,
                evidence=[f"Dynamo's guard: {own[-1].splitlines()[0].strip()}"],
            )


def _names_in_calls(site: Site | None) -> set[str]:
    statement = syntax.expression_at(site) if site else None
    calls = [node for node in syntax.nodes_in(statement) if isinstance(node, ast.Call)]
    return {syntax.last_name(node) for call in calls for node in ast.walk(call)} - {"self"}


def _is_about(names: set[str], guard: str) -> bool:
    """Whether the guard that failed is on the rule itself or on one of its arguments, and not on a shape."""
    return not _GUARDS_ON_TENSORS.search(guard) and not names.isdisjoint(re.findall(r"\w+", guard))


CAUSE = Cause("recompiles", "unstable", "absence", __doc__, check=check)
