"""A gradient is lost in code that the doctor did not trace.

The doctor does not look inside compiled or TorchScript code, and traces only some steps of a long run.

Run it again with `TORCH_COMPILE_DISABLE=1`, or with `--trace all`, to get the line.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import TypeGuard

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Blame, Cut
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.flow import Flow
from torchrules.diagnostics._findings._source.syntax import (
    Function,
    attributes_in,
    locate,
    locate_node,
    methods_of,
    nodes_in,
    tree_of,
    variables_in,
)
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank, Says, group_by_blame
from torchrules.diagnostics._findings._writing.cuts import how_long_starved
from torchrules.diagnostics._findings._writing.wording import backward_ran_at
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Leaf, Pass, Site, user_sites

_IF_COMPILED = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the line"


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if cut.value.op != "unseen" and (call is None or call.rule.whose != "torch"):
        return None
    site = next((value.site for value in cut.path if value.site), None)
    hint = _IF_COMPILED if call else "run this part as plain Python, on the training thread, to see the line"
    inside = locate(site, "the graph is cut somewhere inside this")
    suspect = next(filter(None, map(_suspect, cut.leaves)), None)
    return Blame(suspect or inside, hint, [inside])


def check(case: Case) -> Iterator[Fault]:
    if case.run.compiled_calls and not case.fatal:
        yield from _cuts_in_compiled_code(case)
    if case.fatal and case.fatal.graphless and not case.cuts:
        yield _loss_without_graph(case.fatal, case)


def _loss_without_graph(fatal: Pass, case: Case) -> Fault:
    hint = "check that the loss is computed from the model's output, and from tensors that require grad"
    suspect = None
    if case.run.compiled_calls:
        hint = _IF_COMPILED
    elif fatal.index > 1 and not fatal.traced:
        hint = "run the doctor with --trace all to see where this step lost its graph"
        suspect = _new_cut(fatal, case)
    return Fault(
        Effect.FAILED,
        "the loss has no graph",
        hint,
        suspect or backward_ran_at(fatal),
        [backward_ran_at(fatal)],
        evidence=["probable: this step was not traced, and that line is new in it" if suspect else None],
        about=[fatal],
        explains=case.starved,
    )


def _new_cut(fatal: Pass, case: Case) -> Location | None:
    """An expression that would cut a graph, feeds the loss, and was not seen to run while all was well."""
    sites = user_sites(fatal.stack)
    escapes = (escape for during in case.passes for escape in during.escapes)
    traced = {value.site for value in (*case.loss_values(), *escapes) if value.site}
    files = {site.code.co_filename for site in (*sites, *traced)}
    innocent = {(site.code.co_filename, site.line) for site in traced}
    return cut_before(sites[0], files, innocent) if sites else None


def _cuts_in_compiled_code(case: Case) -> Iterator[Fault]:
    """A compiled graph leaves out what gets no gradient, so that it looks merely unused."""
    for found, leaves in group_by_blame(case.unused, _blame_for_unseen):
        evidence = [how_long_starved(leaves), "probable: compiled code is not traced, so its source was read"]
        yield Fault(
            Effect.UNUSED,
            Says("gets no gradient"),
            found.hint,
            found.location,
            leaves=leaves,
            evidence=evidence,
        )


def _blame_for_unseen(leaf: Leaf) -> Blame | None:
    is_unseen = leaf.owner is not None and leaf.owner.training and not leaf.owner.calls
    if is_unseen and leaf.optimizers and not leaf.gradients.times and (place := _suspect(leaf)):
        return Blame(place, _IF_COMPILED)
    return None


def _suspect(leaf: Leaf) -> Location | None:
    """Where the source of a module around the leaf seems to cut what is computed from it."""
    if leaf.owner is None:
        return None
    holders = [(leaf.owner, leaf.attribute), *((each.parent, each.attribute) for each in leaf.owner.lineage)]
    found = (cut_after(holder.cls, name) for holder, name in holders if holder and holder.whose == "user")
    return next(filter(None, found), None)


_CUTTING = frozenset(
    {"detach", "data", "item", "tolist", "numpy", "argmax", "argmin", "long", "int", "tensor"}
)
_NOTE = "the graph is probably cut here"


def cut_after(cls: type, attribute: str) -> Location | None:
    """The first statement that seems to cut what came from `self.attribute`."""
    for code, function in methods_of(cls):
        if function.name != "__init__" and (node := _cut_in(function, attribute)):
            return locate_node(code.co_filename, node, _NOTE)
    return None


def _cut_in(function: Function, attribute: str) -> ast.AST | None:
    """Looks only at the statements that always run."""
    carriers: set[str] = set()

    def carries(node: ast.AST) -> bool:
        return bool(carriers & variables_in(node) or attributes_in(node, attribute))

    for statement in function.body:
        if isinstance(statement, ast.With):
            switch = statement.items[0].context_expr
            if re.search("no_grad|inference_mode", ast.dump(switch)) and carriers & variables_in(statement):
                return switch
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) and carries(statement):
            for node in ast.walk(statement):
                if _looks_like_a_cut(node) and carries(node.value):
                    return node
            carriers |= variables_in(statement, ast.Store)
    return None


def cut_before(
    target: Site, files: Collection[str], innocent: Collection[tuple[str, int]]
) -> Location | None:
    """An expression that would cut a graph, and whose value flows to `target`, outside the innocent lines."""
    for file in sorted(files):
        for node in filter(_looks_like_a_cut, nodes_in(tree_of(file))):
            if (file, node.lineno) not in innocent and Flow([node], [], files).reaches(target):
                return locate_node(file, node, _NOTE)
    return None


def _looks_like_a_cut(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and (node.attr in _CUTTING or isinstance(node.value, ast.Compare))


CAUSE = Cause("cut-out-of-sight", "grad-none", Rank.CUT_UNSEEN, __doc__, check=check, blame=blame)
