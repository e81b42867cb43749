"""Which tensors were meant to get a gradient and did not, and what is known of the modules that own them."""

from collections.abc import Collection, Iterable

from torchrules.diagnostics._record.facts import (
    LeafFacts,
    ModuleFacts,
    OptimizerFacts,
    Pass,
    RunFacts,
    count_elements,
)

#: Steps without a gradient, at the end of a run, before a leaf that used to have one counts as missing it.
LATE_STEPS = 3
#: A change of values this early may be only an initial clamp.
_SETTLING_PASSES = 2


def models_of(leaves: Iterable[LeafFacts]) -> set[ModuleFacts]:
    """The outermost modules that own the leaves."""
    return {leaf.owner.root for leaf in leaves if leaf.owner}


def leaves_under(module: ModuleFacts) -> list[LeafFacts]:
    return [leaf for member in module.family() for leaf in member.leaves]


def is_in_eval_mode(leaf: LeafFacts) -> bool:
    return leaf.owner is not None and not leaf.owner.training


def is_in_training_mode(leaf: LeafFacts) -> bool:
    return leaf.owner is not None and leaf.owner.training


def has_never_moved(leaf: LeafFacts) -> bool:
    """Whether the leaf's values were seen to stay the same, although its gradient is not zero."""
    return bool(leaf.values["same"]) and not leaf.values["changed"] and not leaf.gradients["zero"].streak


def outlasts_a_step(leaf: LeafFacts) -> bool:
    """Whether the leaf has had more gradients than a tensor made for each step: one, or two in a GAN."""
    return leaf.gradients.times > 2


def is_an_input_that_is_read(leaf: LeafFacts) -> bool:
    """Whether the script reads the leaf's gradient without training it, as an attack or a saliency map does."""
    return bool(leaf.events["grad read"]) and not leaf.is_weight


def left_out_of_optimizers(run: RunFacts, plain_shapes: Collection[tuple[int, ...]] = ()) -> list[LeafFacts]:
    """The leaves that get gradients which nothing applies or reads.

    A tensor that no module keeps is usually an input. It counts only if it lasts and has one of `plain_shapes`.
    """
    if run.assigns_gradients or not any(optimizer.steps for optimizer in run.optimizers):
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


def is_chosen_from(container: ModuleFacts) -> bool:
    """Whether the script was seen to choose among a container's modules: by name, by step or by a value."""
    run_in_different_steps = len({frozenset(child.calls) for child in container.children if child.calls}) > 1
    is_steered = any(module.events["decision"] for module in container.lineage)
    return container.container == "dict" or run_in_different_steps or is_steered


def missing_gradients(
    run: RunFacts, fatal: Pass | None, asked: Iterable[LeafFacts], filled: Collection[LeafFacts]
) -> dict[LeafFacts, int]:
    """The leaves that should have had a gradient and did not, each with the last pass that gave it one, or 0.

    An assertion has `asked` about some. Those in `filled` got their gradient from outside the graph, as under FSDP.
    """
    trainable = [leaf for leaf in run.leaves if leaf.trainable]
    if fatal is not None and fatal.graphless:
        wanted = (
            leaf for leaf in trainable if leaf.optimizers or leaf.events["asked for"] or not run.optimizers
        )
        return dict.fromkeys(wanted, fatal.index - 1) | dict.fromkeys(asked, 0)
    due = _optimizers_due_to_step(run)
    found = {leaf: since for leaf in trainable if (since := _missing_since(leaf, run, due)) is not None}
    found |= {leaf: 0 for leaf in (*trained_indirectly(run), *_given_only_zeros(run)) if not leaf.gradients}
    found |= dict.fromkeys(asked, 0)
    return {leaf: since for leaf, since in found.items() if since or leaf not in filled}


def _given_only_zeros(run: RunFacts) -> list[LeafFacts]:
    """The parameters whose `.grad` was only ever assigned zeros, as some trainers do for a missing one."""
    steps = [entry for entry in run.journal if entry and entry.kind == "step"]
    assigned = (leaf for leaf in run.leaves if leaf.events["grad assigned"] and leaf.owner)
    return [
        leaf for leaf in assigned if {step.before[leaf].size for step in steps if leaf in step.before} == {0}
    ]


def trained_indirectly(run: RunFacts) -> set[LeafFacts]:
    """The parameters that are trained through other tensors: master weights, flat shards or `main_grad`.

    The evidence is that steps find gradients which no pass brought, with as many elements as these parameters
    have.
    """
    receivers = [
        leaf
        for leaf in run.leaves
        if leaf.events["grad assigned"] or (leaf.events["grad moved"] and leaf.steps["applied"])
    ]
    if not receivers:
        return set()
    givers = (
        leaf
        for leaf in run.leaves
        if leaf.events["grad moved"] or (leaf.gradients and leaf.values["changed"] and not leaf.optimizers)
    )
    leaves = {leaf for model in models_of(givers) for leaf in leaves_under(model) if leaf.trainable}
    own = count_elements(leaf for leaf in leaves if leaf.optimizers and leaf not in receivers)
    return leaves if count_elements(receivers) * run.world_size >= count_elements(leaves) - own else set()


def _missing_since(leaf: LeafFacts, run: RunFacts, due: set[OptimizerFacts]) -> int | None:
    """The last pass that gave the leaf a gradient, or 0; `None` unless it should have had one since."""
    if leaf.events["grad assigned"] or _moves_without_gradient(leaf, run):
        return None
    if leaf.events["asked for"] and not leaf.gradients:
        return 0
    if any(optimizer.steps for optimizer in leaf.optimizers):
        if not leaf.steps["applied"]:
            return 0 if leaf.steps["missing"].times > leaf.steps["cleared"].times else None
        # An expert or a branch may go without for a while, so the gap must be far longer than any before.
        gap = leaf.steps["missing"]
        has_stopped = gap.streak >= LATE_STEPS and gap.streak > 2 * gap.longest
        return leaf.steps["applied"].last if has_stopped else None
    if run.optimizers:
        return 0 if not leaf.gradients and not due.isdisjoint(leaf.optimizers) else None
    may_be_trained = leaf.is_parameter or leaf.events["no grad to read"] or leaf.gradients.times > 1
    is_missed = not leaf.gradients or run.backward_passes - leaf.gradients.last >= LATE_STEPS
    return leaf.gradients.last if may_be_trained and is_missed else None


def _optimizers_due_to_step(run: RunFacts) -> set[OptimizerFacts]:
    """In a run with no step yet, the optimizers whose backward pass has already run."""
    if not run.backward_passes or any(optimizer.steps for optimizer in run.optimizers):
        return set()
    if len(run.optimizers) == 1 or not run.cut_short:
        return set(run.optimizers)
    return {optimizer for leaf in run.leaves if leaf.gradients for optimizer in leaf.optimizers}


def _moves_without_gradient(leaf: LeafFacts, run: RunFacts) -> bool:
    """Whether the parameter changes without ever getting a gradient, as an EMA copy does."""
    last_change = leaf.values["changed"].last
    return not leaf.gradients and last_change > max(0, min(_SETTLING_PASSES, run.backward_passes - 1))


def wants_gradient_from(leaf: LeafFacts, during: Pass, run: RunFacts, *, own_only: bool) -> bool:
    """Whether this pass should have given the leaf a gradient. With `own_only`, its optimizer must step next."""
    if leaf in during.received:
        return False
    if during.selective:
        is_fed = leaf.gradients and leaf.steps["applied"] and not leaf.steps["missing"].streak
        return leaf in during.asked.values() and not is_fed
    if during.graphless:
        return True
    if leaf.optimizers:
        return not own_only or any(during.stack in optimizer.follows for optimizer in leaf.optimizers)
    if leaf.gradients:
        same_line = [each for each in run.passes if each.stack == during.stack]
        return any(leaf in each.received for each in same_line) and leaf not in same_line[-1].received
    return bool(leaf.events["no grad to read"]) or not _may_be_a_teacher(leaf, during)


def _may_be_a_teacher(leaf: LeafFacts, during: Pass) -> bool:
    """Whether the leaf is in another model than the one this pass trains, and so may only give targets."""
    trains_another = any(each.is_parameter or each.events["grad read"] for each in during.received)
    return trains_another and leaf.owner is not None and leaf.owner.root not in models_of(during.received)
