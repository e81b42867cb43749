"""An optimizer's parameters get gradients, and it does not step."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import (
    Function,
    ancestors,
    definition_of,
    locate,
    locate_node,
    tree_of,
)
from torchrules.diagnostics._findings._shared.wording import leaf_names, optimizer_name, phrase
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts, user_site, user_sites

_STEPS_WITHOUT_RATE = 8


def check(case: Case) -> Iterator[Finding]:
    yield from _without_rate(case)
    run = case.run
    for optimizer in run.optimizers:
        if optimizer.scaler_steps:
            continue
        waiting = [
            leaf for leaf in case.unclaimed(optimizer.leaves) if leaf.last_receipt > optimizer.last_step_after
        ]
        leaves = (
            _stopped(optimizer, waiting, case)
            if optimizer.steps
            else _never_started(optimizer, waiting, case)
        )
        if not leaves:
            continue
        case.claimed.update(leaves)
        name = optimizer_name(optimizer)
        made = locate(user_site(optimizer.born), "this optimizer does not step")
        cleared = (
            locate(optimizer.cleared.site, "its gradients are cleared here") if optimizer.cleared else None
        )
        state = (
            f"has not stepped since backward pass {optimizer.last_step_after}"
            if optimizer.steps
            else "never steps"
        )
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{phrase(leaves, 'is not updated', 'are not updated')}: {name} {state}",
            f"call {optimizer.name or 'optimizer'}.step() after backward, in every process",
            locate(optimizer.step_site, "this is no longer reached")
            or _written_step(optimizer, case)
            or made
            or cleared,
            made,
            cleared,
            evidence=[f"after {run.backward_passes} backward passes"],
        )


def _never_started(optimizer: OptimizerFacts, waiting: list[Leaf], case: Case) -> list[Leaf]:
    discards = len(optimizer.recent_discards)
    if case.run.cut_short and (discards < 2 or (len(case.run.optimizers) > 1 and discards < 12)):
        return []
    enough = 2 if discards else 3
    still = (
        leaf
        for leaf in waiting
        if leaf.last_change is None and (leaf.comparisons or not case.run.compiled_calls)
    )
    return [
        leaf
        for leaf in still
        if leaf.receipts >= enough and not any(other.steps for other in leaf.optimizers)
    ]


def _stopped(optimizer: OptimizerFacts, waiting: list[Leaf], case: Case) -> list[Leaf]:
    """Training goes on at the same line, and nothing is updated any more."""
    pause = case.run.backward_passes - max(other.last_step_after for other in case.run.optimizers)
    same_line = any(stack in optimizer.applied for stack in optimizer.recent_discards)
    explains = any(leaf.grad_read and not leaf.optimizers for leaf in case.run.leaves)  # As saliency does.
    return (
        waiting
        if same_line
        and not explains
        and pause > max(8, 3 * optimizer.longest_pause)
        and not case.run.compiled_calls
        else []
    )


def _written_step(optimizer: OptimizerFacts, case: Case) -> Location | None:
    """A `.step` in the source that never ran: under a condition, or without its parentheses."""
    short = (optimizer.name or "").rpartition(".")[2]
    ran = {other.step_site.line for other in case.run.optimizers if other.step_site}
    training = {site.code for during in case.run.passes for site in user_sites(during.stack)}
    running = {definition_of(code) for code in training}
    for file in {code.co_filename for code in training}:
        tree = tree_of(file)
        for node in ast.walk(tree) if tree and short else ():
            if isinstance(node, ast.Attribute) and node.attr == "step" and node.lineno not in ran:
                owner = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
                if owner == short and not _is_anothers_local(node.value, running):
                    return locate_node(file, node, "this is never called")
    return None


def _is_anothers_local(name: ast.AST, running: set[Function | None]) -> bool:
    """A function that takes no part in this training may have its own optimizer of the same name."""
    function = next((node for node in ancestors(name) if isinstance(node, Function)), None)
    if not isinstance(name, ast.Name) or function is None or function in running:
        return False
    return any(
        isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Store)
        for node in ast.walk(function)
    )


def _without_rate(case: Case) -> Iterator[Finding]:
    """One optimizer or group may be held at zero on purpose, but not all of them for a whole run."""
    stepping = [optimizer for optimizer in case.run.optimizers if optimizer.steps]
    if case.run.cut_short or any(optimizer.had_rate for optimizer in stepping):
        return
    for optimizer in stepping:
        leaves = [leaf for leaf in case.unclaimed(optimizer.leaves) if leaf.applied]
        if leaves and optimizer.steps >= _STEPS_WITHOUT_RATE:
            yield CAUSE.finding(
                leaf_names(leaves),
                f"{phrase(leaves, 'is not updated', 'are not updated')}: "
                f"{optimizer_name(optimizer)} has a learning rate of zero",
                "check lr, and that a scheduler which starts at zero is stepped",
                locate(user_site(optimizer.born), "this optimizer changes nothing"),
                locate(optimizer.step_site, "it steps here"),
                severity="warning",
                evidence=[f"in {optimizer.steps} of {optimizer.steps} optimizer steps"],
            )


CAUSE = Cause(
    "optimizer-idle",
    "not-updated",
    "An optimizer's parameters get gradients, and it never steps.",
    """
    The call to `step()` is missing, lacks its parentheses, or sits under a condition such as `if rank == 0`.
    With several optimizers, each needs its own. A learning rate that is zero for the whole run counts too.
    """,
    check=check,
)
