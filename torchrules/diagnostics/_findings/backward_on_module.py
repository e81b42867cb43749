"""A derivative was written as a method of an `nn.Module`."""

import ast
import re
from collections.abc import Iterator
from types import CodeType

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import ancestry
from torchrules.diagnostics._findings._shared.source import (
    ancestors,
    definition_of,
    locate,
    locate_class,
    locate_definition,
    tree_of,
)
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    if not case.run.backward_passes:
        return
    seen = set()
    for module in case.run.modules:
        owners = [cls for cls in module.cls.__mro__ if "backward" in vars(cls)]
        # A base class that has one, as Lightning's does, calls it itself.
        if (
            module.whose != "user"
            or len(owners) != 1
            or owners[0] in seen
            or not (module.calls or module.ran_directly)
        ):
            continue
        method = vars(owners[0])["backward"]
        code = getattr(getattr(method, "__func__", method), "__code__", None)
        if code is None or "site-packages" in code.co_filename or not _is_uncalled_derivative(code):
            continue
        seen.add(owners[0])
        inside = [v for each in case.passes for v in case.history(each).values if v.module is module]
        behind = [value.leaf for value in ancestry(inside) if value.leaf]
        case.claimed.update(leaf for leaf in behind if leaf.zero_streak or leaf in case.starved)
        name = owners[0].__name__
        yield CAUSE.finding(
            [name],
            f"{name}.backward is never called, because {name} is an nn.Module",
            f"make {name} a torchrules.Rule with a vjp, or an autograd.Function, and call its apply",
            locate_definition(code, "autograd ignores this"),
            locate_class(code, f"{name} is defined here"),
            locate(module.call_site, "autograd differentiates this call's ops instead"),
        )


def _is_uncalled_derivative(code: CodeType) -> bool:
    """Not a training step, which calls `loss.backward()`, nor a flow's inverse, whose result someone uses."""
    function, tree = definition_of(code), tree_of(code.co_filename)
    if function is None or tree is None or "backward" in code.co_names or code.co_argcount < 2:
        return False
    if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr == "backward":
            call, statement, *_ = ancestors(node)
            if not (isinstance(call, ast.Call) and isinstance(statement, ast.Expr)):
                return False
    # With no caller in sight, only its parameter tells a derivative from an inverse that is used elsewhere.
    names = code.co_varnames[: code.co_argcount]
    return any(re.match(r"ctx$|.*grad|g(_?\w{0,3})$|d_?\w{1,6}$|delta|upstream|cot", name) for name in names)


CAUSE = Cause(
    "backward-on-module",
    "rule-bypassed",
    "A backward method is defined on an nn.Module, where autograd ignores it.",
    """
    Autograd differentiates the ops in a module's `forward`, and never looks for a `backward` there.

    Move the pair into a `torchrules.Rule`. `MyRule.module()` gives a layer that applies it.
    """,
    check=check,
)
