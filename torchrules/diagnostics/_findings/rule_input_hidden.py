"""Tensors reach a Function inside a list, tuple or dict.

`Function.apply` connects only the arguments that are themselves tensors. Those in a container get no
gradient, and if there are no others, `backward` never runs.

Unpack the container and return one gradient for each tensor. A `torchrules.Rule` accepts any structure.
"""

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, rules
from torchrules.diagnostics._writing import Cause, Faults, cut_faults, locate


def check(analysis: Analysis) -> Faults:
    return cut_faults.inside_rules(analysis, blame)


def blame(cut: Cut) -> Blame | None:
    call = rules.custom_call(cut.value)
    if call is None or cut.source not in call.hidden or call.rule.is_rule or call.grad_off:
        return None
    name = call.rule.name
    return Blame(
        locate(cut.site, "autograd does not look inside containers"),
        f"unpack it, as in {name}.apply(*tensors), or write a torchrules.Rule, which takes containers",
        message=f"{name} is given tensors inside a container",
    )


CAUSE = Cause("rule-input-hidden", "rule-bypassed", "cut by a call", __doc__, check=check, blame=blame)
