"""An op has no derivative for the argument that was being trained."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    crash, value = case.run.crash, case.fatal.unimplemented if case.fatal else None
    if crash is not None and value is not None and "not implemented" in crash.message:
        yield CAUSE.finding(
            [],
            f"torch has no derivative for {value.op.strip('_')}",
            "detach its input if no gradient is wanted there, or give it a derivative with a torchrules.Rule",
            locate(value.site, "backward stops at this op"),
        )


def blame(cut: Cut) -> Blame:
    op = cut.value.op.strip("_")
    if op in ("gt", "ge", "lt", "le", "eq", "ne", "greater", "less"):
        hint = "use a smooth step, such as torch.sigmoid(k * (a - b)), or a Rule with a surrogate derivative"
    elif op.startswith("arg") or op in ("max", "min", "topk", "sort", "multinomial"):
        hint = "compute the loss from the scores or their softmax, or use F.gumbel_softmax(..., hard=True)"
    elif not cut.value.floating:
        hint = "stay in floating point; to round, use x + (x.round() - x).detach() or a surrogate Rule"
    else:
        hint = f"{op} takes this argument as a plain number: write the formula with tensor arithmetic instead"
    note = f"{op} has no derivative" + (" for this argument" if cut.value.floating else "")
    return Blame(locate(cut.site, note), hint)


CAUSE = Cause(
    "no-derivative",
    "grad-none",
    "The only way to the loss goes through an op with no derivative.",
    """
    `argmax`, comparisons and casts to integers give results that cannot carry a gradient. Some ops also read
    an argument as a plain number, such as the slope of `leaky_relu` or the fill value of `torch.full`.

    Use a smooth form, or give the op a surrogate derivative with a `torchrules.Rule`.
    """,
    check=check,
    blame=blame,
)
