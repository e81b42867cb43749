"""A parameter gets gradients, and no optimizer holds it.

`model.parameters()` misses layers in a plain list or dict, plain tensors, the result of
`nn.Parameter(...).to(...)`, and anything made after the optimizer.

Modules in eval mode are left alone, and parts that look frozen on purpose get a note.
`requires_grad_(False)` says so for certain, and saves computing their gradients.
"""

import functools

from torchrules.diagnostics._analysis import Analysis, Blame, Effect, Sign, parameters
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts, OptimizerFacts
from torchrules.diagnostics._record.stacks import user_site
from torchrules.diagnostics._writing import (
    Cause,
    Fault,
    Faults,
    Says,
    group_by_blame,
    locate,
    places,
    wording,
)


def check(analysis: Analysis) -> Faults:
    trained = [leaf for leaf in analysis.run.leaves if leaf.steps["applied"]]
    targets = _copy_targets(analysis)
    found = [leaf for leaf in parameters.left_out_of_optimizers(analysis.run) if leaf not in targets]
    if not found or not parameters.models_of(trained):
        return  # Only an input is being optimised, as in an attack or a style transfer.
    for blame, leaves in group_by_blame(found, _LeftOut(analysis, found, trained).blame):
        yield Fault.of(blame, Effect.LEFT_OUT, Says("is never updated", blame.message), leaves)


def _copy_targets(analysis: Analysis) -> set[LeafFacts]:
    """The leaves of layers that computed weights are copied into. `copied-values` reports those."""
    written = (cut.first_op({"overwrite"}) for cut in analysis.cuts)
    filled = [value.leaf for value in written if value and value.leaf]
    return {*filled, *(sibling for leaf in filled if leaf.owner for sibling in leaf.owner.leaves)}


class _LeftOut:
    """Compares the leaves that were left out with those that are trained, to tell why they were."""

    def __init__(self, analysis: Analysis, left_out: list[LeafFacts], trained: list[LeafFacts]) -> None:
        self._feeds = analysis.feeds
        self._left_out = set(left_out)
        self._trained = set(trained)
        self._trained_models = parameters.models_of(trained)
        self._optimizer = _intended_optimizer(analysis, left_out, trained)
        self._optimizer_made = locate(self._optimizer.born, "the optimizer is made here, without it")
        self._sign = functools.cache(self._find_sign)

    def blame(self, leaf: LeafFacts) -> Blame | None:
        if parameters.is_in_eval_mode(leaf):
            return None  # A teacher, or a network that scores the output.
        return self._out_of_reach(leaf) or self._not_given(leaf)

    def _out_of_reach(self, leaf: LeafFacts) -> Blame | None:
        """The blame for a leaf that `model.parameters()` could not have given to the optimizer."""
        made, optimizer = places.of_leaf(leaf), self._optimizer_made
        is_registered = leaf.owner is not None and leaf.owner.root in self._trained_models
        if not is_registered and leaf.keeper and leaf.keeper.root in self._trained_models:
            hint = "keep layers in nn.ModuleList or nn.ModuleDict, and tensors in nn.Parameter or nn.ParameterList"
            return Blame(
                made or optimizer, hint, [optimizer], f"not registered in {wording.module_name(leaf.keeper)}"
            )
        if not is_registered and leaf.born_in and not any(s.code.co_name == "deepcopy" for s in leaf.born):
            return Blame(made, "make the layer once, in __init__", message="made anew in each forward pass")
        site = user_site(leaf.born)
        if leaf.owner is None and leaf.name is None and site and site.code.co_name == "__init__":
            hint = "wrap the finished tensor in nn.Parameter: casting or scaling one gives a plain tensor"
            return Blame(made, hint, [optimizer], "the module holds a computed tensor, and not the parameter")
        if is_registered and leaf.born_at > self._optimizer.born_at > 0:
            hint = "make it before the optimizer, or pass it to optimizer.add_param_group"
            return Blame(made, hint, [optimizer], "made after the optimizer")
        return None

    def _not_given(self, leaf: LeafFacts) -> Blame | None:
        """The blame for a leaf that the script could have given to the optimizer."""
        if leaf.gradients.times == 1:
            return None
        made = places.of_leaf(leaf)
        place = self._optimizer_made or made
        if leaf.events["frozen"]:
            hint = "pass it to optimizer.add_param_group when it is unfrozen, or give the optimizer every parameter"
            return Blame(place, hint, [made], "unfrozen, but not added to an optimizer")
        hint = "give it to the optimizer, or freeze it with requires_grad_(False)"
        if not all(self._optimizer.groups):
            hint = "one of the optimizer's groups is empty: parameters() is a generator, and can be read only once"
        sign = self._sign(leaf.owner.root) if leaf.owner else None
        return Blame(place, hint, [made], "the gradients arrive, but no optimizer applies them", sign)

    def _find_sign(self, model: ModuleFacts) -> Sign | None:
        leaves = parameters.leaves_under(model)
        left_out = self._left_out.intersection(leaves)
        layers = [
            each for each in model.family() if not each.children and not left_out.isdisjoint(each.leaves)
        ]
        if any(leaf.optimizers for layer in layers for leaf in layer.leaves):
            return Sign.PICKED_OUT
        comes_later, trained = self._feeds(self._trained, left_out), self._trained.intersection(leaves)
        # Where a whole model was loaded, that says nothing of the part that follows the trained one.
        is_all_loaded = trained and all(leaf.events["loaded"] for leaf in trained)
        if any(leaf.events["loaded"] for leaf in left_out) and not (comes_later and is_all_loaded):
            return Sign.LOADED
        if not trained:
            return None if comes_later or self._feeds(left_out, self._trained) else Sign.BESIDE
        return Sign.FIXED_FEATURES if len(left_out) >= len(trained) and not comes_later else None


def _intended_optimizer(
    analysis: Analysis, left_out: list[LeafFacts], trained: list[LeafFacts]
) -> OptimizerFacts:
    """The optimizer that should hold the left-out leaves: one that steps after their pass, or the latest."""
    candidates = max((leaf.optimizers for leaf in trained), key=len)
    feeding = analysis.stacks_feeding(left_out)
    return next((each for each in reversed(candidates) if feeding & each.follows), candidates[-1])


CAUSE = Cause("not-in-optimizer", "not-updated", "absence", __doc__, check=check)
