"""A value went to NumPy and came back."""

from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.cuts import returns_at
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.source import locate


def blame(cut: Cut) -> Blame | None:
    escape = next(
        (value for value in cut.lost_stretch() if value.op in ("numpy", "__array__", "__dlpack__")), None
    )
    if escape is None:
        return None
    return Blame(
        locate(cut.site, "the graph is cut here"),
        "use torch's own functions, or wrap the NumPy or SciPy code in a torchrules.Rule with an opaque forward",
        [returns_at(cut), locate(escape.site, "the value leaves for NumPy here")],
    )


CAUSE = Cause(
    "left-through-numpy",
    "grad-none",
    "A value goes through NumPy or SciPy on its way to the loss.",
    """
    An array has no history, and neither has a tensor made from one.

    Most of NumPy has a twin in `torch`, `torch.fft`, `torch.linalg` or `torch.special`. For the rest, write
    a `torchrules.Rule`, mark its `forward` with `@torchrules.opaque`, and give the derivative.
    """,
    blame=blame,
)
