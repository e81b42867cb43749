"""Small questions about leaves and the modules that own them."""

from collections.abc import Iterable

from torchrules.diagnostics._record.facts import Leaf, ModuleFacts


def models_of(leaves: Iterable[Leaf]) -> set[ModuleFacts]:
    """The outermost modules around them."""
    return {leaf.owner.root for leaf in leaves if leaf.owner}


def leaves_under(module: ModuleFacts) -> list[Leaf]:
    return [leaf for member in module.family() for leaf in member.leaves]


def is_in_eval_mode(leaf: Leaf) -> bool:
    return leaf.owner is not None and not leaf.owner.training


def is_in_training_mode(leaf: Leaf) -> bool:
    return leaf.owner is not None and leaf.owner.training


def has_never_moved(leaf: Leaf) -> bool:
    """Its values were seen to stay the same, and not for want of a gradient that is more than zero."""
    return bool(leaf.comparisons) and leaf.last_change is None and not leaf.zero_streak


def outlasts_a_step(leaf: Leaf) -> bool:
    """An input or a copy that is made for each step gets one gradient, or two in a GAN."""
    return leaf.receipts > 2
