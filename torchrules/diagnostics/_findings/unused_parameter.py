"""A parameter that is being trained takes no part in any loss.

The layer is never called, or its result is dropped. It keeps its initial values, and
`DistributedDataParallel` stops with "Expected to have finished reduction".

An expert that was not chosen gets a note, and so does the spare head of a library's or a loaded model.
An adapter that was added to such a model does not. Freeze a branch that is switched off on purpose.
"""

import inspect
import itertools

from torchrules.diagnostics._analysis import Analysis, Blame, Effect, Sign, graph, parameters
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts, RunFacts
from torchrules.diagnostics._record.stacks import Site, user_site, user_sites
from torchrules.diagnostics._writing import (
    Cause,
    Fault,
    Faults,
    Says,
    group_by,
    group_by_blame,
    locate,
    places,
    wording,
)

#: Before this many passes, a member of a list may just not have had its turn.
_ENOUGH_PASSES = 3


def check(analysis: Analysis) -> Faults:
    asked, run = analysis.question.leaves, analysis.run
    if not analysis.passes or (analysis.fatal and not asked):
        return
    unused = [leaf for leaf in analysis.unused if leaf in asked or _was_meant_to_learn(leaf, run)]
    # A large part that is never called has many leaves, and is looked into once.
    alike = group_by(unused, lambda leaf: (_idle_part(leaf) or leaf, user_site(leaf.born))).values()
    for blame, groups in group_by_blame(alike, lambda leaves: _blame(leaves[0], analysis)):
        leaves, says = [leaf for group in groups for leaf in group], Says("gets no gradient", blame.message)
        effect, evidence = Effect.UNUSED, [wording.how_long_missing(leaves)]
        if analysis.crashed_with("Expected to have finished reduction"):
            evidence.append("DistributedDataParallel stopped because this gradient never came")
            effect = Effect.FAILED
            blame.hint += "; if it is used only at times, pass find_unused_parameters=True"
        yield Fault.of(blame, effect, says, leaves, *evidence)


def _was_meant_to_learn(leaf: LeafFacts, run: RunFacts) -> bool:
    """Whether it is a fault for this leaf, which has no gradient, to have been in no loss at all."""
    if leaf.gradients or leaf.events["asked for"] or run.optimizers:
        return bool(leaf.optimizers) and not leaf.gradients
    updated_by_hand = parameters.models_of(
        each for each in run.leaves if each.gradients and each.values["changed"]
    )
    return bool(leaf.events["no grad to read"]) or (
        leaf.owner is not None and leaf.owner.root in updated_by_hand
    )


def _idle_part(leaf: LeafFacts) -> ModuleFacts | None:
    """The largest module around the leaf in which nothing was ever called."""
    idle = list(
        itertools.takewhile(lambda each: not (_has_run_inside(each) or _has_gradients(each)), leaf.lineage)
    )
    return idle[-1] if idle else None


def _has_run_inside(module: ModuleFacts) -> bool:
    """Whether the module, or any module inside it, was seen to run."""
    return any(each.has_run for each in module.family())


def _has_gradients(module: ModuleFacts) -> bool:
    return any(leaf.gradients for leaf in parameters.leaves_under(module))


def _blame(leaf: LeafFacts, analysis: Analysis) -> Blame:
    part, run = _idle_part(leaf), analysis.run
    escapes = [
        each
        for each in analysis.passes[-1].escapes
        if leaf in (value.leaf for value in graph.ancestry([each]))
    ]
    if integer := next((each for each in escapes if each.op == "__int__"), None):
        hint = "an index or a count has no derivative: weight by a smooth mask instead"
        blame = Blame(
            locate(integer.site, "the graph is cut here"), hint, [places.of_leaf(leaf)], "used as an integer"
        )
    elif leaf.owner and leaf.owner.calls and not _has_gradients(leaf.owner):
        place = locate(leaf.owner.call_site, "this result does not reach the loss")
        hint = "use the result in the loss, or freeze the layer"
        blame = Blame(place, hint, [places.of_leaf(leaf)], "the output is not used in any loss")
    else:
        blame = _never_used(leaf, part)
    group = _alternatives(leaf)
    ended_early = run.cut_short and (run.crash or len(run.optimizers) > 1 or part is None)
    if _is_spare(leaf, analysis):
        blame.sign = Sign.SPARE
    elif group and (escapes or parameters.is_chosen_from(group) or run.backward_passes < _ENOUGH_PASSES):
        blame.sign = Sign.NOT_CHOSEN
    elif ended_early or (run.compiled_calls and (group or (part and not part.parent))):
        blame.sign = Sign.PARTLY_SEEN
    return blame


def _never_used(leaf: LeafFacts, part: ModuleFacts | None) -> Blame:
    hint = "use it in the forward pass; if it is switched off on purpose, do not make it, or freeze it"
    blame = Blame(places.of_leaf(leaf), hint, message="never used")
    holder, attribute = (part.parent, part.attribute) if part else (leaf.owner, leaf.attribute)
    if holder is not None:
        blame.location = blame.location or places.of_assignment(holder.cls, attribute, "it is made here")
        forward = getattr(inspect.unwrap(holder.cls.forward), "__code__", None)  # type: ignore[attr-defined]
        if holder.whose != "user" and not holder.container and holder.calls and forward:
            blame.related = [places.of_function(forward, f"this runs, and never calls `{attribute}`")]
    return blame


def _is_spare(leaf: LeafFacts, analysis: Analysis) -> bool:
    """Whether the leaf came with a library's or a loaded model that runs, unlike an adapter added later."""
    for module in leaf.lineage:
        others = [other for other in parameters.leaves_under(module) if other not in analysis.missing]
        if others and not module.container:
            came_with_it = _made_by(leaf, module) in (_made_by(other, module) for other in others)
            is_ready_made = module.whose != "user" or bool(leaf.events["loaded"])
            # A spare head occurs once. A part that is unused in every block of a list is a mistake in the block.
            siblings = module.parent.children if module.parent and module.parent.container else []
            blocks = [each for each in siblings if each.cls is module.cls]
            if len(blocks) > 1 and all(map(analysis.any_missing, map(parameters.leaves_under, blocks))):
                return False
            return (
                is_ready_made
                and came_with_it
                and (_has_run_inside(module) or analysis.run.compiled_calls > 0)
            )
    return False


def _made_by(leaf: LeafFacts, model: ModuleFacts) -> tuple[list[Site], bool]:
    """The user's lines that made the leaf, and whether the model's constructor did."""
    constructor = getattr(inspect.unwrap(model.cls.__init__), "__code__", None)  # type: ignore[misc]
    position = next((at for at, site in enumerate(leaf.born) if site.code is constructor), None)
    return user_sites(leaf.born[0 if position is None else position + 1 :]), position is not None


def _alternatives(leaf: LeafFacts) -> ModuleFacts | None:
    """The list or dict of modules in which others are trained, and the one with this leaf is not."""
    fed = next(filter(_has_gradients, leaf.lineage), None)
    return fed if fed and fed.container else None


CAUSE = Cause("unused-parameter", "grad-none", "absence", __doc__, check=check)
