"""A tied weight is trained as two parameters.

Weights are tied by giving two modules the very same `Parameter`. `load_state_dict(assign=True)`, `to_empty` and
assigning to one of the two each undo that. Sharing `.data` never ties them: each gets a part of the gradient, and the
optimizer steps the one piece of memory twice, with two sets of statistics. Under `torch.optim.SGD`, whose updates add
up, that is a note.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, wording

_TIE = "tie them by assigning the Parameter itself, as in `head.weight = embedding.weight`, after any loading or moving"


def check(analysis: Analysis) -> Faults:
    for leaf in analysis.run.leaves:
        shared, untied = leaf.events["shares memory"], leaf.events["untied"]
        other = (shared or untied).detail
        if other is None or not (leaf.steps["applied"] and other.steps["applied"]):
            continue
        later = max(leaf, other, key=lambda each: each.born_at)
        tied = locate(untied.site, "they are tied here")
        names = wording.listing(wording.leaf_names([leaf, other]))
        if shared:
            rebound = max(leaf.events["rebound"], other.events["rebound"], key=lambda events: events.order)
            message = f"{names} are two parameters over one piece of memory, which is stepped twice"
            made = locate(later.born, "this makes a second parameter")
            place = locate(rebound.site, "this shares only the memory") or made
            # Only the update of `torch.optim.SGD` itself is known to be linear in the gradient.
            is_linear = all(each.is_torchs and each.kind == "SGD" for each in leaf.optimizers)
            sign = is_linear and Sign.LINEAR_UPDATE
        else:
            message = f"{names} were tied, and are now trained apart"
            place = locate(later.born, "this replaces one of them")
            maker = next((site for site in later.born if site.code.co_name != "__new__"), None)
            sign = later is leaf and maker is not None and maker.whose == "user" and Sign.REASSIGNED
        yield Fault(Effect.DISTORTED, message, _TIE, place or tied, [tied], [leaf, other], signs=[sign])


CAUSE = Cause("tie-broken", "grad-wrong", "handling", __doc__, check=check)
