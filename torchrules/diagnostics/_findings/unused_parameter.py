"""A parameter is trained, and is in no loss."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.attributes import attribute_uses
from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import ancestry
from torchrules.diagnostics._findings._shared.source import definition_of, locate
from torchrules.diagnostics._findings._shared.starvation import is_wanted
from torchrules.diagnostics._findings._shared.wording import born_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, ModuleFacts, Value, user_site


def check(case: Case) -> Iterator[Finding]:
    if not case.passes or (case.fatal and not case.question.leaves):
        return
    groups: dict[object, list[tuple[Leaf, Blame]]] = {}
    known: dict[object, Blame] = {}
    for leaf in case.unclaimed(case.starved):
        if leaf in case.question.leaves or (not leaf.receipts and is_wanted(leaf, case.run)):
            part = _idle_part(leaf)
            key = part or leaf.owner or leaf, None if part else leaf.attribute, user_site(leaf.born)
            blame = known.get(key) or known.setdefault(key, _blame(leaf, part, case))
            groups.setdefault((blame.location and blame.location.line, blame.excuse), []).append(
                (leaf, blame)
            )
    for group in groups.values():
        leaves, blame = [leaf for leaf, _ in group], group[0][1]
        case.claimed.update(leaves)
        fatal = _stopped_ddp(case)
        excused = blame.excuse and not fatal and case.question.leaves.isdisjoint(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{phrase(leaves, 'gets no gradient', 'get no gradient')}: {blame.message}",
            blame.hint + ("; if it is used only at times, pass find_unused_parameters=True" if fatal else ""),
            blame.location,
            *blame.related,
            severity="note" if excused else "error" if fatal else "warning",
            evidence=[
                case.seen_in(leaves),
                "DistributedDataParallel stopped for want of it" if fatal else blame.excuse,
            ],
        )


def _stopped_ddp(case: Case) -> bool:
    return case.run.crash is not None and "Expected to have finished reduction" in case.run.crash.message


def _idle_part(leaf: Leaf) -> ModuleFacts | None:
    """The largest module around the leaf in which nothing was ever called."""
    part = None
    for module in leaf.owner.lineage if leaf.owner else ():
        if any(
            each.calls or each.ran_directly or any(p.receipts for p in each.leaves)
            for each in module.family()
        ):
            break
        part = module
    return part


def _blame(leaf: Leaf, part: ModuleFacts | None, case: Case) -> Blame:
    owner, born = leaf.owner, born_at(leaf, "it is made here")
    fed = owner is not None and any(each.receipts for module in owner.family() for each in module.leaves)
    if count := _used_as_an_integer(leaf, case):
        hint = "an index or a count has no derivative: weight by a smooth mask instead"
        blame = Blame(
            locate(count.site, "the graph is cut here"), hint, [born], message="it is used as an integer"
        )
    elif part is None and owner is not None and owner.calls and not fed:
        blame = Blame(
            locate(owner.call_site, "this result does not reach the loss"),
            "use the result in the loss, or freeze the layer",
            [born],
        )
        blame.message = "its output is not used in any loss"
    else:
        blame = Blame(born, "use it in the forward pass, or remove it", message="it is never used")
        holder, attribute = (part.parent, part.attribute) if part else (owner, leaf.attribute)
        if holder is not None:
            blame.excuse = _may_be_optional(holder, attribute, case)
            if blame.location is None and holder.whose == "user":
                blame.location = attribute_uses(holder.cls, attribute)[0]
        elif part is not None and case.run.compiled_calls:
            blame.excuse = "compiled code may have used it"
    builder = next((site for site in leaf.born if site.whose != "torch"), None)
    if builder is not None and builder.whose == "library" and builder.code.co_name == "__init__":
        blame.excuse = "it is part of a library's model, which may have more outputs than this loss needs"
    elif (
        case.run.cut_short
        and not blame.excuse
        and (case.run.crash or len(case.run.optimizers) > 1 or part is None)
    ):
        blame.excuse = "the run ended early, and a later step might have used it"
    return blame


def _used_as_an_integer(leaf: Leaf, case: Case) -> Value | None:
    integers = (escape for escape in case.passes[-1].escapes if escape.op == "__int__")
    return next(
        (escape for escape in integers if any(each.leaf is leaf for each in ancestry([escape]))), None
    )


def _may_be_optional(holder: ModuleFacts, attribute: str, case: Case) -> str | None:
    if holder.container is None:
        if holder.whose != "user":
            return "it is part of a library's module"
        return (
            "the code that uses it did not run, which may be on purpose"
            if attribute_uses(holder.cls, attribute)[1]
            else None
        )
    siblings = {frozenset(child.calls) for child in holder.children if child.calls}
    chosen = (
        holder.container == "dict" or len(siblings) > 1 or any(module.branches for module in holder.lineage)
    )
    if chosen or case.run.backward_passes < 3 or case.run.compiled_calls or _is_indexed(holder):
        return "it is one of several to choose from, and may just not have been chosen"
    return None


def _is_indexed(container: ModuleFacts) -> bool:
    """Whether it is indexed by an argument, as a list of heads is by a task's number."""
    forward = getattr(container.parent.cls, "forward", None) if container.parent else None
    function = (
        definition_of(forward.__code__) if forward is not None and hasattr(forward, "__code__") else None
    )
    if function is None:
        return True
    given = {each.arg for each in function.args.args}
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript) and getattr(node.value, "attr", None) == container.attribute:
            names = {each.id for each in ast.walk(node.slice) if isinstance(each, ast.Name)}
            if names & given:
                return True
    return False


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
