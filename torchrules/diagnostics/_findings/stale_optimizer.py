"""The optimizer holds parameters that have since been replaced.

An optimizer keeps the tensors it was given. After a layer or the whole model is rebuilt, copied or loaded
with `assign=True`, the gradients go to new tensors and the optimizer steps the old ones.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, parameters
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts
from torchrules.diagnostics._record.stacks import user_site, user_sites
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, wording


def check(analysis: Analysis) -> Faults:
    idle = [leaf for leaf in analysis.unused if leaf.optimizers]
    replaced = [leaf for leaf in idle if not _has_a_layer_that_runs(leaf)]
    if all(map(_is_an_unused_part, replaced)):
        return
    optimizer = replaced[0].optimizers[0]
    shapes = {leaf.shape for leaf in replaced}
    found = parameters.left_out_of_optimizers(
        analysis.run, plain_shapes={leaf.shape for leaf in replaced if not leaf.is_parameter}
    )
    successors = [leaf for leaf in found if leaf.born_at > optimizer.born_at or leaf.shape in shapes]
    if not successors:
        return
    made = locate(optimizer.born, "the optimizer is given the old parameters here")
    renewed = _renewed_at(successors[0], replaced)
    renewed_later = successors[0].born_at > optimizer.born_at
    hint = "make the optimizer after the model has its final parameters, or load new values into the old ones"
    named = successors
    if all(leaf.born_in and not parameters.outlasts_a_step(leaf) for leaf in successors):
        hint = "make the parameter once, in __init__: it is made anew in each forward pass"
        named = list({user_site(leaf.born): leaf for leaf in reversed(successors)}.values())
    yield Fault(
        Effect.NOT_APPLIED,
        Says("is never updated", f"{wording.optimizer_name(optimizer)} holds other tensors"),
        hint,
        renewed if renewed and renewed_later else made,
        [made, renewed],
        named,
        about=replaced,
        explains=[*replaced, *successors],
    )


def _untrained_owner(leaf: LeafFacts) -> ModuleFacts | None:
    """The module that still has the leaf, if the leaf never had a gradient applied."""
    return leaf.owner if leaf.owner and leaf in leaf.owner.leaves and not leaf.steps["applied"] else None


def _has_a_layer_that_runs(leaf: LeafFacts) -> bool:
    owner = _untrained_owner(leaf)
    return owner is not None and bool(owner.calls)


def _is_an_unused_part(leaf: LeafFacts) -> bool:
    """Whether the leaf is in an unused part of a model that runs. `unused-parameter` reports that."""
    owner = _untrained_owner(leaf)
    return owner is not None and owner.parent is not None and bool(owner.root.calls)


def _renewed_at(successor: LeafFacts, replaced: list[LeafFacts]) -> Location | None:
    """The innermost line that made the new tensor, outside constructors and whatever made the old ones too."""
    shared = {site for leaf in replaced for site in user_sites(leaf.born)}
    sites = (
        site for site in user_sites(successor.born) if site.code.co_name != "__init__" and site not in shared
    )
    return locate(next(sites, None), "the parameters in use are made here")


CAUSE = Cause("stale-optimizer", "not-updated", "update", __doc__, check=check)
