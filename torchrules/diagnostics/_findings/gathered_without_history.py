"""Tensors that come back from a collective have no history.

`all_gather` fills its outputs behind autograd's back, even with this rank's own tensor. A loss that is computed from
them alone trains nothing before the collective.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._record.op_kinds import GATHERS
from torchrules.diagnostics._writing import Cause, locate


def blame(cut: Cut) -> Blame | None:
    if cut.value.op not in GATHERS:
        return None
    hint = "put this rank's own tensor back in its place, or gather with torch.distributed.nn.functional"
    return Blame(locate(cut.site, "the results have no graph"), hint)


CAUSE = Cause("gathered-without-history", "grad-none", "cut by a call", __doc__, blame=blame)
