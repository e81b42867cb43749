"""Tensors reached a Function inside a container."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.rule_cuts import findings_without_starvation
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    return findings_without_starvation(case, CAUSE)


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if call is None or cut.source not in call.hidden or call.rule.is_rule or call.grad_off:
        return None
    name = call.rule.name
    return Blame(
        locate(cut.site, "autograd does not look inside containers"),
        f"unpack it, as in {name}.apply(*tensors), or write a torchrules.Rule, which takes containers",
        message=f"{name} is given tensors inside a container",
    )


CAUSE = Cause(
    "rule-input-hidden",
    "rule-bypassed",
    "Tensors reach a Function inside a list, tuple or dict.",
    """
    `Function.apply` connects only the arguments that are themselves tensors. Those in a container get no
    gradient, and if there are no others, `backward` never runs.

    Unpack the container and return one gradient for each tensor. A `torchrules.Rule` accepts any structure.
    """,
    check=check,
    blame=blame,
)
