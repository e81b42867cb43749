"""A gradient was asked for with respect to a tensor that the output was not computed from."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import ancestry
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import leaf_names
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, Pass, user_site


def check(case: Case) -> Iterator[Finding]:
    for during in case.passes:
        unanswered = {
            v: leaf for v, leaf in during.asked.items() if not leaf.receipts and v not in during.reached
        }
        if not unanswered:
            continue
        if any("_functorch" in site.code.co_filename for site in during.stack[:4]):
            yield from _ignored_parameters(list(unanswered.values()), during, case)
            continue
        used = set(case.history(during).values)
        for value, leaf in unanswered.items():
            if value in used or leaf in case.claimed or leaf.is_parameter:
                continue
            # A slice or copy of the real input, or one that began to require grad too late.
            sibling = not used.isdisjoint(ancestry([value]))
            too_late = value.serial > max(root.serial for root in during.roots) or not value.used
            if sibling or (too_late and (during.failed or not during.received)):
                case.claimed.add(leaf)
                name = leaf.name or "this input"
                yield CAUSE.finding(
                    [leaf.name] if leaf.name else [],
                    f"the output was not computed from {name}, so autograd.grad has no gradient for it",
                    "compute the output from this very tensor, or ask for the original and index the result",
                    locate(
                        value.site or user_site(during.stack), "the output does not depend on this tensor"
                    ),
                    locate(user_site(during.stack), "its gradient is asked for here"),
                )


def _ignored_parameters(asked: list[Leaf], during: Pass, case: Case) -> Iterator[Finding]:
    """`torch.func` gives zeros for an unused argument. That is a mistake if the module's own stood in for it."""
    values = case.history(during).values
    if during.received or not case.claimed.isdisjoint(asked) or any(value.derivative for value in values):
        return
    shapes = {leaf.shape for leaf in asked}
    users = [
        v for v in values if any(p.leaf and p.leaf.is_parameter and p.leaf.shape in shapes for p in v.parents)
    ]
    own = {parent.leaf.shape for value in users for parent in value.parents if parent.leaf}
    if users and own == shapes:
        case.claimed.update(asked)
        yield CAUSE.finding(
            leaf_names(asked),
            "the function uses the module's own parameters and not its argument, so every gradient is zero",
            "call the module as torch.func.functional_call(module, parameters, inputs)",
            locate(users[0].site, "this does not use the argument"),
            locate(user_site(during.stack), "its gradient is asked for here"),
        )


CAUSE = Cause(
    "not-an-ancestor",
    "grad-none",
    "autograd.grad is asked about a tensor that the output was not computed from.",
    """
    A slice, view or copy of the input is a new tensor. Unless the output was computed from that very tensor,
    there is no gradient for it, and `allow_unused=True` turns the error into a quiet `None`.
    """,
    check=check,
)
