"""An optimizer's parameters get gradients, and it never steps.

The call to `step()` is missing, lacks its parentheses, or sits under a condition such as `if rank == 0`.
With several optimizers, each needs its own. A learning rate that is always zero counts too, and so does a step that
raises an exception which the script catches.
"""

import ast

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, parameters, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import LeafFacts, OptimizerFacts, RunFacts
from torchrules.diagnostics._record.stacks import user_sites
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording

#: Passes or steps that may go by with no update, in a warm-up or while gradients accumulate.
_PATIENCE = 8
#: With several optimizers, one may sit out this many rounds, as a generator does while its critic trains.
_TURNS_TO_WAIT = 12
#: A pause counts once it is this many times the optimizer's longest.
_PAUSE_FACTOR = 3


def check(analysis: Analysis) -> Faults:
    yield from _without_rate(analysis)
    for optimizer in analysis.run.optimizers:
        # It is right to skip the steps whose gradients overflow.
        overflows = any(leaf.gradients["nonfinite"].streak for leaf in optimizer.leaves)
        may_skip = overflows or optimizer.events["scaler step"]
        if leaves := _left_by_a_failure(optimizer, analysis.run):
            yield Fault(
                Effect.NOT_APPLIED,
                Says("is not updated", f"{wording.step_name(optimizer)} raises, and the script goes on"),
                "let that exception through to see what it is, and catch only the errors that you expect here",
                locate(optimizer.step_site, "this raises"),
                [locate(optimizer.born, "the optimizer is made here")],
                leaves,
                evidence=[f"seen since backward pass {optimizer.raising_since}"],
            )
        elif not may_skip and (leaves := _left_waiting(optimizer, analysis)):
            yield _not_stepping(optimizer, leaves, analysis)


def _left_by_a_failure(optimizer: OptimizerFacts, run: RunFacts) -> list[LeafFacts]:
    """The leaves that go on getting gradients after the optimizer's steps began to raise, with no other to step."""
    since = optimizer.raising_since
    if not optimizer.raised or run.backward_passes < since + _PATIENCE:
        return []
    return [
        leaf
        for leaf in optimizer.leaves
        if (optimizer.raised >= _PATIENCE or leaf.gradients.last >= since + _PATIENCE)
        and all(other.raised or other.last_step_after < since for other in leaf.optimizers)
    ]


def _not_stepping(optimizer: OptimizerFacts, leaves: list[LeafFacts], analysis: Analysis) -> Fault:
    made, cleared = locate(optimizer.born, "this optimizer does not step"), places.of_clearing(optimizer)
    step = locate(optimizer.step_site, "this is no longer reached") or _written_step(optimizer, analysis)
    state = (
        f"has not run since backward pass {optimizer.last_step_after}" if optimizer.steps else "never runs"
    )
    if is_excerpt := _may_step_elsewhere(optimizer, analysis.run):
        step, state = None, "does not run in the code that was watched"
    return Fault(
        Effect.NOT_APPLIED,
        Says("is not updated", f"{wording.step_name(optimizer)} {state}"),
        f"call {optimizer.name or 'optimizer'}.step() after backward, in every process",
        step or made or cleared,
        [made, cleared],
        leaves,
        evidence=[f"seen after {analysis.run.backward_passes} backward passes"],
        signs=[is_excerpt and Sign.EXCERPT],
    )


def _may_step_elsewhere(optimizer: OptimizerFacts, run: RunFacts) -> bool:
    """Whether the optimizer may step outside the watched block, since that does not discard its gradients."""
    is_in_use = bool(optimizer.born or optimizer.steps or optimizer.events["own zero_grad"])
    return run.is_excerpt and not (is_in_use and len(optimizer.recent_discards) > 1)


def _left_waiting(optimizer: OptimizerFacts, analysis: Analysis) -> list[LeafFacts]:
    """The optimizer's leaves that have gradients for which a step is overdue."""
    waiting = [leaf for leaf in optimizer.leaves if leaf.gradients.last > optimizer.last_step_after]
    if optimizer.steps:
        return waiting if _has_stopped(optimizer, analysis.run) else []
    # An attack or a saliency map reads an input's gradient, and fills those of the parameters only in passing.
    feeding = analysis.stacks_feeding(waiting)
    probing = {
        during.stack
        for during in analysis.passes
        if any(map(parameters.is_an_input_that_is_read, during.received))
    }
    if feeding and feeding <= probing:
        return []
    # Gradients that were cleared show that a step was due. Without that, they may be accumulating.
    discards = len(optimizer.recent_discards)
    enough_discards = _TURNS_TO_WAIT if len(analysis.run.optimizers) > 1 else 2
    if analysis.run.cut_short and discards < enough_discards:
        return []
    enough_gradients = 2 if discards else 3
    filled = analysis.ledger.filled_from_outside
    fed = (leaf for leaf in optimizer.leaves if leaf.gradients.times + filled[leaf] >= enough_gradients)
    return [leaf for leaf in fed if _nothing_updates(leaf, analysis.run)]


def _nothing_updates(leaf: LeafFacts, run: RunFacts) -> bool:
    change_would_show = leaf.values.times > 0 or not run.compiled_calls
    is_stepped = any(other.steps for other in leaf.optimizers)
    return change_would_show and not leaf.values["changed"] and not is_stepped


def _has_stopped(optimizer: OptimizerFacts, run: RunFacts) -> bool:
    """Whether backward passes go on at a line whose gradients were once applied, and no optimizer steps."""
    takes_saliency = any(map(parameters.is_an_input_that_is_read, run.leaves))
    if takes_saliency or run.compiled_calls:
        return False
    pause = run.backward_passes - max(other.last_step_after for other in run.optimizers)
    same_line = any(stack in optimizer.applied for stack in optimizer.recent_discards)
    return same_line and pause > max(_PATIENCE, _PAUSE_FACTOR * optimizer.longest_pause)


def _written_step(optimizer: OptimizerFacts, analysis: Analysis) -> Location | None:
    """A `.step` in the source that never ran: under a condition, or without its parentheses."""
    if not optimizer.name:
        return None
    variable = optimizer.name.rpartition(".")[2]
    stepped = (other.step_site for other in analysis.run.optimizers if other.step_site)
    ran = {(site.code.co_filename, site.line) for site in stepped}
    training = {site.code for during in analysis.run.passes for site in user_sites(during.stack)}
    running = set(map(syntax.definition_of, training))
    for file in sorted({code.co_filename for code in training}):
        for node in syntax.attributes_in(syntax.tree_of(file), "step"):
            is_ours = syntax.last_name(node.value) == variable and not _is_anothers_local(node.value, running)
            if is_ours and (file, node.lineno) not in ran:
                return places.of_node(file, node, "this is never called")
    return None


def _is_anothers_local(name: ast.AST, running: set[syntax.Function | None]) -> bool:
    """Whether the name is a local of a function outside this training, and so another optimizer."""
    function = syntax.function_around(name)
    if not isinstance(name, ast.Name) or function is None or function in running:
        return False
    return name.id in syntax.variables_in(function, ast.Store)


def _without_rate(analysis: Analysis) -> Faults:
    """The faults of optimizers whose rate is always zero. That may be meant in a sweep, or if another learns on."""
    optimizers = () if analysis.run.cut_short else analysis.run.optimizers
    last_update = max(
        (each.last_step_after for each in optimizers if each.events["nonzero rate"]), default=-1
    )
    swept = {each.born for each in optimizers if each.events["nonzero rate"]}
    for optimizer in (each for each in optimizers if each.born not in swept):
        leaves = [leaf for leaf in optimizer.leaves if leaf.steps["applied"]]
        if leaves and optimizer.steps >= _PATIENCE and optimizer.first_step_after > last_update:
            yield Fault(
                Effect.NOT_APPLIED,
                Says("is not updated", f"{wording.optimizer_name(optimizer)} has a learning rate of zero"),
                "check lr, and that a scheduler which starts at zero is stepped",
                locate(optimizer.born, "this optimizer changes nothing"),
                [places.of_step(optimizer)],
                leaves,
                evidence=[f"seen in {optimizer.steps} of {optimizer.steps} optimizer steps"],
            )


CAUSE = Cause("optimizer-idle", "not-updated", "absence", __doc__, check=check)
