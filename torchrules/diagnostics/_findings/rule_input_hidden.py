"""Tensors reach a Function inside a list, tuple or dict.

`Function.apply` connects only the arguments that are themselves tensors. Those in a container get no
gradient, and if there are no others, `backward` never runs.

Unpack the container and return one gradient for each tensor. A `torchrules.Rule` accepts any structure.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Blame, Cut
from torchrules.diagnostics._findings._analysis.rules import custom_call
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.cuts import faults_inside_rules


def check(case: Case) -> Iterator[Fault]:
    return faults_inside_rules(case, blame)


def blame(cut: Cut) -> Blame | None:
    call = custom_call(cut.value)
    if call is None or cut.source not in call.hidden or call.rule.is_rule or call.grad_off:
        return None
    name = call.rule.name
    return Blame(
        locate(cut.site, "autograd does not look inside containers"),
        f"unpack it, as in {name}.apply(*tensors), or write a torchrules.Rule, which takes containers",
        message=f"{name} is given tensors inside a container",
    )


CAUSE = Cause("rule-input-hidden", "rule-bypassed", Rank.CUT_BY_A_CALL, __doc__, check=check, blame=blame)
