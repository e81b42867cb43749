"""A parameter is trained, and is in no loss."""

import ast
import itertools
from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.ancestry import ancestry
from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import leaves_under, models_of
from torchrules.diagnostics._findings._source.attributes import locate_assignment, may_be_read
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._source.stacks import caller_of_torch
from torchrules.diagnostics._findings._source.syntax import (
    attributes_in,
    definition_of,
    parameters_of,
    parent_of,
    variables_in,
)
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.cuts import how_long_starved
from torchrules.diagnostics._findings._writing.grouping import group_by, group_by_blame
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._findings._writing.places import made_at
from torchrules.diagnostics._model import Finding, Severity
from torchrules.diagnostics._record.facts import Leaf, ModuleFacts, Run, user_site

#: Before this many passes, a member of a list may just not have had its turn.
_ENOUGH_PASSES = 3


def check(case: Case) -> Iterator[Finding]:
    asked = case.question.leaves
    if not case.passes or (case.fatal and not asked):
        return
    unused = [
        leaf for leaf in case.unclaimed(case.starved) if leaf in asked or _was_meant_to_learn(leaf, case.run)
    ]
    # A large part that is never called has many leaves, and is looked into once.
    alike = group_by(unused, lambda leaf: (_idle_part(leaf) or leaf, user_site(leaf.born))).values()
    for blame, groups in group_by_blame(alike, lambda leaves: _blame(leaves[0], case)):
        leaves = [leaf for group in groups for leaf in group]
        case.claimed.update(leaves)
        yield _finding(blame, leaves, case)


def _finding(blame: Blame, leaves: list[Leaf], case: Case) -> Finding:
    severity: Severity = "note" if blame.excuse and case.question.leaves.isdisjoint(leaves) else "warning"
    hint, remark = blame.hint, blame.excuse
    if case.crashed_with("Expected to have finished reduction"):
        severity, remark = "error", "DistributedDataParallel stopped because this gradient never came"
        hint += "; if it is used only at times, pass find_unused_parameters=True"
    return CAUSE.finding(
        leaf_names(leaves),
        f"{say(leaves, 'gets no gradient')}: {blame.message}",
        hint,
        blame.location,
        *blame.related,
        severity=severity,
        evidence=[how_long_starved(leaves), remark],
    )


def _was_meant_to_learn(leaf: Leaf, run: Run) -> bool:
    """Whether it is a fault for this starved leaf to have been in no loss at all."""
    if leaf.receipts:
        return False
    if leaf.asked or run.optimizers:
        return bool(leaf.optimizers)
    updated_by_hand = (each for each in run.leaves if each.receipts and each.last_change)
    return leaf.grad_was_missing or (leaf.owner is not None and leaf.owner.root in models_of(updated_by_hand))


def _idle_part(leaf: Leaf) -> ModuleFacts | None:
    """The largest module around the leaf in which nothing was ever called."""
    idle = list(itertools.takewhile(_is_idle, leaf.owner.lineage if leaf.owner else ()))
    return idle[-1] if idle else None


def _is_idle(module: ModuleFacts) -> bool:
    return not any(each.calls or each.ran_directly for each in module.family()) and not _is_fed(module)


def _is_fed(module: ModuleFacts) -> bool:
    return any(leaf.receipts for leaf in leaves_under(module))


def _blame(leaf: Leaf, case: Case) -> Blame:
    part = _idle_part(leaf)
    blame = _used_as_an_integer(leaf, case) or _result_dropped(leaf, case) or _never_used(leaf, part, case)
    builder, run = caller_of_torch(leaf.born), case.run
    if builder is not None and builder.whose == "library" and builder.code.co_name == "__init__":
        blame.excuse = "it is part of a library's model, which may have more outputs than this loss needs"
    elif run.cut_short and (run.crash or len(run.optimizers) > 1 or part is None):
        blame.excuse = blame.excuse or "the run ended early, and a later step might have used it"
    return blame


def _used_as_an_integer(leaf: Leaf, case: Case) -> Blame | None:
    for escape in case.passes[-1].escapes:
        if escape.op == "__int__" and any(value.leaf is leaf for value in ancestry([escape])):
            hint = "an index or a count has no derivative: weight by a smooth mask instead"
            return Blame(
                locate(escape.site, "the graph is cut here"), hint, [made_at(leaf)], "used as an integer"
            )
    return None


def _result_dropped(leaf: Leaf, case: Case) -> Blame | None:
    if leaf.owner is None or not leaf.owner.calls or _is_fed(leaf.owner):
        return None
    return Blame(
        locate(leaf.owner.call_site, "this result does not reach the loss"),
        "use the result in the loss, or freeze the layer",
        [made_at(leaf)],
        message="the output is not used in any loss",
        excuse="its result helps to choose the loss, so it may just have lost"
        if _competes(leaf, case)
        else None,
    )


def _competes(leaf: Leaf, case: Case) -> bool:
    """Whether it is in a list whose members' results are read as numbers, to pick the one that is trained."""
    if leaf.owner is None or not any(module.container for module in leaf.owner.lineage):
        return False
    during = case.passes[-1]
    deciding = (escape for escape in during.escapes if case.links.flows_to(escape, during.stack, depth=1))
    return any(value.leaf is leaf for value in ancestry(deciding))


def _never_used(leaf: Leaf, part: ModuleFacts | None, case: Case) -> Blame:
    blame = Blame(made_at(leaf), "use it in the forward pass, or remove it", message="never used")
    holder, attribute = (part.parent, part.attribute) if part else (leaf.owner, leaf.attribute)
    if holder is not None:
        blame.excuse = _why_optional(holder, attribute, case.run)
        if blame.location is None and holder.whose == "user":
            blame.location = locate_assignment(holder.cls, attribute, "it is made here")
    elif part is not None and case.run.compiled_calls:
        blame.excuse = "compiled code may have used it"
    return blame


def _why_optional(holder: ModuleFacts, attribute: str, run: Run) -> str | None:
    if holder.container is not None:
        too_little_seen = run.backward_passes < _ENOUGH_PASSES or run.compiled_calls
        if too_little_seen or _is_chosen_from(holder):
            return "it is one of several to choose from, and may just not have been chosen"
    elif holder.whose != "user":
        return "it is part of a library's module"
    elif may_be_read(holder.cls, attribute):
        return "the code that uses it did not run, which may be on purpose"
    return None


def _is_chosen_from(container: ModuleFacts) -> bool:
    run_in_different_steps = len({frozenset(child.calls) for child in container.children if child.calls}) > 1
    steered_by_data = any(module.branches for module in container.lineage)
    return (
        container.container == "dict" or run_in_different_steps or steered_by_data or _is_indexed(container)
    )


def _is_indexed(container: ModuleFacts) -> bool:
    """Whether it may be indexed by an argument, as a list of heads is by a task's number."""
    forward = getattr(container.parent.cls, "forward", None) if container.parent else None
    code = getattr(forward, "__code__", None)
    if code is None or (function := definition_of(code)) is None:
        return True
    uses = map(parent_of, attributes_in(function, container.attribute))
    indices = {name for use in uses if isinstance(use, ast.Subscript) for name in variables_in(use.slice)}
    return not indices.isdisjoint(parameters_of(function))


CAUSE = Cause(
    "unused-parameter",
    "grad-none",
    "A parameter that is being trained takes no part in any loss.",
    """
    The layer is never called, or its result is dropped. It keeps its initial values, and
    `DistributedDataParallel` stops with "Expected to have finished reduction".

    An expert that was not chosen, or a branch that is switched off, gets a note.
    """,
    check=check,
)
