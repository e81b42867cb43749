"""The gradient was lost where the doctor does not trace."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.attributes import cut_after, looks_like_a_cut
from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.flow import Flow
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.source import locate, locate_node, tree_of
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import Leaf, Pass, user_sites

_COMPILED = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the line"


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if cut.value.op != "unseen" and (call is None or call.rule.whose != "torch"):
        return None
    site = next((value.site for value in cut.path if value.site), None)
    hint = _COMPILED if call else "run this part as plain Python, on the training thread, to see the line"
    inside = locate(site, "the graph is cut somewhere inside this")
    return Blame(next(filter(None, map(_suspect, cut.leaves)), inside), hint, [inside])


def check(case: Case) -> Iterator[Finding]:
    yield from _cuts_in_compiled_code(case)
    fatal = case.fatal
    if fatal is None or not fatal.graphless or case.fatal_is_explained():
        return
    case.claimed.update(case.starved)
    hint, suspect = (
        "check that the loss is computed from the model's output, and from tensors that require grad",
        None,
    )
    if case.run.compiled_calls:
        hint = _COMPILED
    elif fatal.index > 1 and not fatal.traced:
        hint, suspect = (
            "run the doctor with --trace all to see where this step lost its graph",
            _new_cut(fatal, case),
        )
    yield CAUSE.finding(
        [],
        "the loss has no graph",
        hint,
        suspect or backward_ran_at(fatal),
        backward_ran_at(fatal),
        evidence=["probable: this step was not traced, and that line is new in it" if suspect else None],
    )


def _new_cut(fatal: Pass, case: Case) -> Location | None:
    """An expression that would cut a graph, feeds the loss, and was not seen to run while all was well."""
    sites = user_sites(fatal.stack)
    traced = {
        value.site
        for each in case.passes
        for value in (*case.history(each).values, *each.escapes)
        if value.site
    }
    seen = {(site.code.co_filename, site.line) for site in traced}
    files = {site.code.co_filename for site in (*sites, *traced)}
    for file in sorted(files) if sites else ():
        tree = tree_of(file)
        for node in ast.walk(tree) if tree else ():
            if (
                looks_like_a_cut(node)
                and (file, node.lineno) not in seen
                and Flow(node, [], files).reaches(sites[0])
            ):
                return locate_node(file, node, "the graph is probably cut here")
    return None


def _suspect(leaf: Leaf) -> Location | None:
    """Where the source of a module around the leaf seems to cut what is computed from it."""
    if leaf.owner is None:
        return None
    holders = [(leaf.owner, leaf.attribute), *((each.parent, each.attribute) for each in leaf.owner.lineage)]
    found = (cut_after(holder.cls, name) for holder, name in holders if holder and holder.whose == "user")
    return next(filter(None, found), None)


def _cuts_in_compiled_code(case: Case) -> Iterator[Finding]:
    """A compiled graph leaves out what gets no gradient, so that it looks merely unused."""
    groups: dict[tuple[str, int], tuple[Location, list[Leaf]]] = {}
    for leaf in case.unclaimed(case.starved) if case.run.compiled_calls and not case.fatal else ():
        unseen = leaf.owner is not None and leaf.owner.training and not leaf.owner.calls
        if unseen and leaf.optimizers and not leaf.receipts and (place := _suspect(leaf)):
            groups.setdefault((place.file, place.line), (place, []))[1].append(leaf)
    for place, leaves in groups.values():
        case.claimed.update(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            phrase(leaves, "gets no gradient", "get no gradient"),
            _COMPILED,
            place,
            severity="warning",
            evidence=[case.seen_in(leaves), "probable: compiled code is not traced, so its source was read"],
        )


CAUSE = Cause(
    "cut-out-of-sight",
    "grad-none",
    "A gradient is lost in code that the doctor did not trace.",
    """
    The doctor does not look inside compiled or TorchScript code, and traces only some steps of a long run.

    Run it again with `TORCH_COMPILE_DISABLE=1`, or with `--trace all`, to get the line.
    """,
    check=check,
    blame=blame,
)
