"""A backward method is defined on an nn.Module, where autograd ignores it.

Autograd differentiates the ops in a module's `forward`, and never looks for a `backward` there.

Move the pair into a `torchrules.Rule`. `MyRule.module()` gives a layer that applies it.
"""

import ast
import re
from collections.abc import Iterator
from types import CodeType

from torchrules.diagnostics._findings._analysis.ancestry import ancestry
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import (
    attributes_in,
    definition_of,
    locate,
    locate_class,
    locate_definition,
    parent_of,
    returns_in,
    tree_of,
)
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank, group_by
from torchrules.diagnostics._record.facts import ModuleFacts

#: Such as `ctx`, `grad_output`, `g`, `gy`, `dout` and `d_loss`.
_NAMES_A_GRADIENT = re.compile(r"ctx$|.*grad|g(_?\w{0,3})$|d_?\w{1,6}$|delta|upstream|cot")


def check(case: Case) -> Iterator[Fault]:
    if not case.run.backward_passes:
        return
    used = [each for each in case.run.modules if each.calls or each.events["forward called"]]
    for owner, modules in group_by(used, _class_with_backward).items():
        if owner is None or (code := _derivative_of(owner)) is None:
            continue
        inside = [value for value in case.loss_values() if value.module in modules]
        name = owner.__name__
        yield Fault(
            Effect.WRONG,
            f"{name}.backward is never called, because {name} is an nn.Module",
            f"make {name} a torchrules.Rule with a vjp, or an autograd.Function, and call its apply",
            locate_definition(code, "autograd ignores this"),
            [
                locate_class(code, f"{name} is defined here"),
                locate(modules[0].call_site, "autograd differentiates this call's ops instead"),
            ],
            names=[name],
            explains=case.victims(value.leaf for value in ancestry(inside) if value.leaf),
        )


def _class_with_backward(module: ModuleFacts) -> type | None:
    """Not one that overrides a base class's, as under Lightning, since that base class calls it."""
    owners = [cls for cls in module.cls.__mro__ if "backward" in vars(cls)]
    return owners[0] if len(owners) == 1 and module.whose == "user" else None


def _derivative_of(owner: type) -> CodeType | None:
    """Not a training step, which calls `loss.backward()`, nor a flow's inverse, whose result someone uses."""
    method = vars(owner)["backward"]
    code: CodeType | None = getattr(getattr(method, "__func__", method), "__code__", None)
    if code is None or "backward" in code.co_names or code.co_argcount < 2:
        return None
    if not any(node.value for node in returns_in(definition_of(code))):
        return None
    if not all(map(_is_called_for_effect, attributes_in(tree_of(code.co_filename), "backward"))):
        return None
    # With no caller in sight, only its parameter tells a derivative from an inverse that is used elsewhere.
    return code if any(map(_NAMES_A_GRADIENT.match, code.co_varnames[: code.co_argcount])) else None


def _is_called_for_effect(method: ast.Attribute) -> bool:
    call = parent_of(method)
    return isinstance(call, ast.Call) and isinstance(parent_of(call), ast.Expr)


CAUSE = Cause("backward-on-module", "rule-bypassed", Rank.BYPASS, __doc__, check=check)
