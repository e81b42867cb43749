"""A backward changes grad_output in place.

Autograd hands one tensor to several nodes, for instance to both sides of a residual sum. Changing it in
place corrupts the gradient of the others. Where nothing else was seen to hold the tensor, it is
only a warning, or in a library a note. A write by a kernel or by NumPy is reported only if the tensor is shared.
"""

import ast
import re
from types import CodeType

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, rules, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._writing import Cause, Fault, Faults, places


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        code = rules.backward_code(rule)
        if rule.events["cotangent changed"] and code is not None:
            is_its_own = rule.events["cotangent its own"] and not rule.events["cotangent shared"]
            yield Fault(
                Effect.FRAGILE if is_its_own else Effect.WRONG,
                f"{rule.name}.backward changes its incoming gradient in place",
                "compute a new tensor, with masked_fill or torch.where, or clone the gradient first",
                places.inside_rule(rule, _mutation(code)),
                rule=rule,
                evidence=[
                    "nothing else held that tensor in the passes that were traced" if is_its_own else None
                ],
                signs=[rule.whose != "user" and Sign.LIBRARY],
            )


def _mutation(code: CodeType) -> Location:
    """The first write in place to a gradient by its own name, or failing that to anything."""
    note = "other branches of the graph may hold this same tensor"
    function = syntax.definition_of(code)
    writes = [(node, target) for node in syntax.nodes_in(function) if (target := _written_by(node))]
    if function is None or not writes:
        return places.of_function(code, note)
    gradients = set(syntax.parameters_of(function)[1:])
    direct = [node for node, target in writes if _variable_under(target) in gradients]
    first = min(direct or [node for node, _ in writes], key=lambda node: getattr(node, "lineno", 0))
    return places.of_node(code.co_filename, first, note)


def _written_by(node: ast.AST) -> ast.AST | None:
    """The target that the node changes in place: the `x` of `x[...] = y`, `x += y` or `x.add_(y)`."""
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        return node.targets[0]
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value if re.search(r"[a-z]_$", node.func.attr) else None
    return None


def _variable_under(target: ast.AST) -> str:
    while isinstance(target, ast.Subscript | ast.Attribute):
        target = target.value
    return syntax.last_name(target)


CAUSE = Cause("cotangent-mutated", "grad-wrong", "value", __doc__, check=check)
