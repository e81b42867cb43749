"""An optimizer's parameters get gradients, and it does not step."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate, locate_node, tree_of
from torchrules.diagnostics._findings._shared.wording import leaf_names, optimizer_name, phrase
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts, user_site, user_sites


def check(case: Case) -> Iterator[Finding]:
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
    return (
        waiting
        if same_line and pause > max(8, 3 * optimizer.longest_pause) and not case.run.compiled_calls
        else []
    )


def _written_step(optimizer: OptimizerFacts, case: Case) -> Location | None:
    """A `.step` in the source that never ran: under a condition, or without its parentheses."""
    short = (optimizer.name or "").rpartition(".")[2]
    ran = {other.step_site.line for other in case.run.optimizers if other.step_site}
    for file in {site.code.co_filename for during in case.run.passes for site in user_sites(during.stack)}:
        tree = tree_of(file)
        for node in ast.walk(tree) if tree and short else ():
            if isinstance(node, ast.Attribute) and node.attr == "step" and node.lineno not in ran:
                owner = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
                if owner == short:
                    return locate_node(file, node, "this is never called")
    return None


CAUSE = Cause(
    "optimizer-idle",
    "not-updated",
    "An optimizer's parameters get gradients, and it never steps.",
    """
    The call to `step()` is missing, lacks its parentheses, or sits under a condition such as `if rank == 0`.
    With several optimizers, each needs its own.
    """,
    check=check,
)
