"""The .grad of a tensor that is not a leaf is read, and is None.

Backward fills `.grad` only for leaves. `w = w - lr * w.grad`, `w.to(...)` and `0.1 * w` all make a new
tensor with a history, whose gradient passes on to the old one.

Update in place under `torch.no_grad()`, and make a tensor require grad only after it has its final form.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, graph
from torchrules.diagnostics._record.facts import Value
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate


def check(analysis: Analysis) -> Faults:
    for read, (value, name) in analysis.run.non_leaf_reads.items():
        yield Fault(
            Effect.NO_GRADIENT,
            f"{name or 'the tensor'} is not a leaf, so its .grad is None",
            _hint(value),
            locate(value.site or read, "this makes a new tensor, which is not a leaf"),
            [locate(read, "its .grad is read here")],
            names=[name] if name else [],
            explains=[leaf for leaf in graph.leaves_behind(value) if not leaf.optimizers],
        )


def _hint(value: Value) -> str:
    if any(parent.gradient_of for parent in value.parents):
        return "update it in place, under torch.no_grad()"
    return (
        "apply requires_grad_() last, after any cast or scaling; for an intermediate value call retain_grad()"
    )


CAUSE = Cause("non-leaf", "grad-none", "wrong tensor", __doc__, check=check)
