"""The only way to the loss goes through an op with no derivative.

`argmax`, comparisons and casts to integers give results that cannot carry a gradient. Some ops also read
an argument as a plain number, such as the slope of `leaky_relu` or the fill value of `torch.full`.

Use a smooth form, or give the op a surrogate derivative with a `torchrules.Rule`.
"""

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, wording

_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne", "greater", "less"})
_CHOICES = frozenset({"max", "min", "topk", "sort", "multinomial"})
_CASTS = frozenset({"long", "int", "short", "char", "byte", "bool", "to", "type", "type_as"})


def check(analysis: Analysis) -> Faults:
    value = analysis.fatal.unimplemented if analysis.fatal else None
    if value is not None and analysis.crashed_with("not implemented"):
        yield Fault(
            Effect.FAILED,
            f"torch has no derivative for {wording.op_name(value)}",
            "detach its input if no gradient is wanted there, or give it a derivative with a torchrules.Rule",
            locate(value.site, "backward stops at this op"),
        )


def blame(cut: Cut) -> Blame:
    op = wording.op_name(cut.value)
    note = f"{op} has no derivative"
    if op in _COMPARISONS:
        note = "a comparison has no derivative"
        hint = "use a smooth step, such as torch.sigmoid(k * (a - b)), or a Rule with a surrogate derivative"
    elif op.startswith("arg") or op in _CHOICES:
        hint = "compute the loss from the scores or their softmax, or use F.gumbel_softmax(..., hard=True)"
    elif cut.value.floating:
        note += " for this argument"
        hint = f"{op} takes this argument as a plain number: write the formula with tensor arithmetic instead"
    else:
        note = "a cast out of floating point has no derivative" if op in _CASTS else note
        hint = "stay in floating point; to round, use x + (x.round() - x).detach() or a surrogate Rule"
    return Blame(locate(cut.site, note), hint)


CAUSE = Cause("no-derivative", "grad-none", "no derivative", __doc__, check=check, blame=blame)
