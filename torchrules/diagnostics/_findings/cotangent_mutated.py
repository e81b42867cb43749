"""A backward changed the gradient it was given."""

import ast
import re
from collections.abc import Iterator
from types import CodeType

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import (
    definition_of,
    locate,
    locate_definition,
    locate_node,
)
from torchrules.diagnostics._findings._shared.wording import defined_at
from torchrules.diagnostics._model import Finding, Location


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        code = rule.methods.get("backward") or rule.methods.get("vjp")
        if rule.mutated_cotangent and code is not None:
            own = rule.whose == "user"
            yield CAUSE.finding(
                [rule.name],
                f"{rule.name}.backward changes its incoming gradient in place",
                "compute a new tensor, with masked_fill or torch.where, or clone the gradient first",
                _mutation(code) if own else next((locate(site) for site in rule.calls), None),
                defined_at(rule),
                severity="error" if own else "note",
            )


def _mutation(code: CodeType) -> Location:
    note = "other branches of the graph may hold this same tensor"
    function = definition_of(code)
    for node in sorted(ast.walk(function), key=lambda node: getattr(node, "lineno", 0)) if function else ():
        stores = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
        in_place = isinstance(node, ast.Call) and re.search(r"[a-z]_$", getattr(node.func, "attr", ""))
        if stores or in_place or isinstance(node, ast.AugAssign):
            return locate_node(code.co_filename, node, note)
    return locate_definition(code, note)


CAUSE = Cause(
    "cotangent-mutated",
    "grad-wrong",
    "A backward changes grad_output in place.",
    """
    Autograd hands one tensor to several nodes, for instance to both sides of a residual sum. Changing it in
    place corrupts the gradient of the others.
    """,
    check=check,
)
