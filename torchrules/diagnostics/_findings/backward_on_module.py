"""A backward method is defined on an nn.Module, where autograd ignores it.

Autograd differentiates the ops in a module's `forward`, and never looks for a `backward` there.

Move the pair into a `torchrules.Rule`. `MyRule.module()` gives a layer that applies it.
"""

import ast
import re
from types import CodeType

from torchrules.diagnostics._analysis import Analysis, Effect, graph, syntax
from torchrules.diagnostics._record.facts import ModuleFacts
from torchrules.diagnostics._writing import Cause, Fault, Faults, group_by, locate, places

#: Such as `ctx`, `grad_output`, `g`, `gy`, `dout` and `d_loss`.
_NAMES_A_GRADIENT = re.compile(r"ctx$|.*grad|g(_?\w{0,3})$|d_?\w{1,6}$|delta|upstream|cot")


def check(analysis: Analysis) -> Faults:
    if not analysis.run.backward_passes:
        return
    used = [each for each in analysis.run.modules if each.has_run]
    for owner, modules in group_by(used, _class_with_backward).items():
        if owner is None or (code := _derivative_of(owner)) is None:
            continue
        inside = [value for value in analysis.loss_values() if value.module in modules]
        name = owner.__name__
        yield Fault(
            Effect.WRONG,
            f"{name}.backward is never called, because {name} is an nn.Module",
            f"make {name} a torchrules.Rule with a vjp, or an autograd.Function, and call its apply",
            places.of_function(code, "autograd ignores this"),
            [
                places.of_class(code, f"{name} is defined here"),
                locate(modules[0].call_site, "autograd differentiates this call's ops instead"),
            ],
            names=[name],
            explains=analysis.missing_or_zero(value.leaf for value in graph.ancestry(inside) if value.leaf),
        )


def _class_with_backward(module: ModuleFacts) -> type | None:
    """The user's class that defines the module's `backward`, unless that overrides one, as under Lightning."""
    owners = [cls for cls in module.cls.__mro__ if "backward" in vars(cls)]
    return owners[0] if len(owners) == 1 and module.whose == "user" else None


def _derivative_of(owner: type) -> CodeType | None:
    """The code of the class's `backward` if it is a derivative, and not a training step or a flow's inverse."""
    method = vars(owner)["backward"]
    code: CodeType | None = getattr(getattr(method, "__func__", method), "__code__", None)
    if code is None or "backward" in code.co_names or code.co_argcount < 2:
        return None
    if not any(node.value for node in syntax.returns_in(syntax.definition_of(code))):
        return None
    uses = syntax.attributes_in(syntax.tree_of(code.co_filename), "backward")
    if not all(map(_is_called_for_effect, uses)):
        return None
    # With no caller in sight, only its parameter tells a derivative from an inverse that is used elsewhere.
    return code if any(map(_NAMES_A_GRADIENT.match, code.co_varnames[: code.co_argcount])) else None


def _is_called_for_effect(method: ast.Attribute) -> bool:
    call = syntax.parent_of(method)
    return isinstance(call, ast.Call) and isinstance(syntax.parent_of(call), ast.Expr)


CAUSE = Cause("backward-on-module", "rule-bypassed", "bypass", __doc__, check=check)
