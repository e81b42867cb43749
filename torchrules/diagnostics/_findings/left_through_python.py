"""A value becomes a Python number or list on its way to the loss.

`.item()`, `.tolist()`, `float()` and the functions of `math` give plain numbers with no history.

Compute the loss from tensors, and convert only what you log.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._writing import Cause, locate, places

_SPELLINGS = {
    "item": ".item()",
    "tolist": ".tolist()",
    "__float__": "float()",
    "__int__": "int()",
    "__complex__": "complex()",
    "__reduce_ex__": "pickling",
}


def blame(cut: Cut) -> Blame | None:
    escape = cut.first_op(_SPELLINGS)
    if escape is None:
        return None
    hint = f"keep the tensor here, and use {_SPELLINGS[escape.op]} only for logging"
    if escape.op == "__float__":
        hint = "keep the tensor: use torch's functions in place of float() and math, and torch.stack to join scalars"
    return Blame(
        places.of_cut(cut), hint, [places.of_reentry(cut), locate(escape.site, "the value leaves torch here")]
    )


CAUSE = Cause("left-through-python", "grad-none", "cut by leaving torch", __doc__, blame=blame)
