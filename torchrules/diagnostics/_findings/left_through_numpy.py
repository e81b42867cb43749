"""A value goes through NumPy or SciPy on its way to the loss.

An array has no history, and neither has a tensor made from one.

Most of NumPy has a twin in `torch`, `torch.fft`, `torch.linalg` or `torch.special`. For the rest, write
a `torchrules.Rule`, mark its `forward` with `@torchrules.opaque`, and give the derivative.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._writing import Cause, locate, places


def blame(cut: Cut) -> Blame | None:
    escape = cut.first_op({"numpy", "__array__", "__dlpack__"})
    if escape is None:
        return None
    return Blame(
        places.of_cut(cut),
        "use torch's own functions, or wrap the NumPy or SciPy code in a torchrules.Rule with an opaque forward",
        [places.of_reentry(cut), locate(escape.site, "the value leaves for NumPy here")],
    )


CAUSE = Cause("left-through-numpy", "grad-none", "cut by leaving torch", __doc__, blame=blame)
