"""Small questions about leaves and the modules that own them."""

from collections.abc import Collection, Iterable

from torchrules.diagnostics._record.facts import Leaf, ModuleFacts, Run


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
    """Whether its values were seen to stay the same, and not for want of a gradient that is more than zero."""
    return bool(leaf.values["same"]) and not leaf.values["changed"] and not leaf.gradients["zero"].streak


def outlasts_a_step(leaf: Leaf) -> bool:
    """An input or a copy that is made for each step gets one gradient, or two in a GAN."""
    return leaf.gradients.times > 2


def orphans(run: Run, plain_shapes: Collection[tuple[int, ...]] = ()) -> list[Leaf]:
    """The tensors that get gradients which nothing applies or reads.

    One that no module keeps is usually an input, and counts only if it lasts and has one of these shapes.
    """
    # Sharded and master-weight training hands gradients from one set of tensors to another.
    hands_over = any(leaf.events["grad assigned"] for leaf in run.leaves)
    if hands_over or not any(optimizer.steps for optimizer in run.optimizers):
        return []
    return [
        leaf
        for leaf in run.leaves
        if leaf.gradients
        and not (
            leaf.optimizers or leaf.events["asked for"] or leaf.events["grad read"] or leaf.values["changed"]
        )
        and (leaf.is_parameter or leaf.keeper or (outlasts_a_step(leaf) and leaf.shape in plain_shapes))
    ]


def has_run(module: ModuleFacts) -> bool:
    """Whether it, or anything beneath it, was seen to run."""
    return any(each.calls or each.events["forward called"] for each in module.family())


def is_chosen_from(container: ModuleFacts) -> bool:
    """Whether the script was seen to pick among its members: by name, by the step, or by a tensor's value."""
    run_in_different_steps = len({frozenset(child.calls) for child in container.children if child.calls}) > 1
    is_steered = any(module.events["decision"] for module in container.lineage)
    return container.container == "dict" or run_in_different_steps or is_steered
