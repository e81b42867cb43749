"""The .grad of a tensor that is not a leaf is read, and is None.

Backward fills `.grad` only for leaves. `w = w - lr * w.grad`, `w.to(...)` and `0.1 * w` all make a new
tensor with a history, whose gradient passes on to the old one.

Update in place under `torch.no_grad()`, and make a tensor require grad only after it has its final form.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.ancestry import leaves_behind
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._record.facts import Value


def check(case: Case) -> Iterator[Fault]:
    for read, (value, name) in case.run.non_leaf_reads.items():
        yield Fault(
            Effect.STARVED,
            f"{name or 'the tensor'} is not a leaf, so its .grad is None",
            _hint(value),
            locate(value.site or read, "this makes a new tensor, which is not a leaf"),
            [locate(read, "its .grad is read here")],
            names=[name] if name else [],
            explains=[leaf for leaf in leaves_behind(value) if not leaf.optimizers],
        )


def _hint(value: Value) -> str:
    if any(parent.gradient_of for parent in value.parents):
        return "update it in place, under torch.no_grad()"
    return (
        "apply requires_grad_() last, after any cast or scaling; for an intermediate value call retain_grad()"
    )


CAUSE = Cause("non-leaf", "grad-none", Rank.WRONG_TENSOR, __doc__, check=check)
