"""A gradient is lost in code that the doctor did not trace.

The doctor does not look inside compiled or TorchScript code, and traces only some steps of a long run.

Run it again with `TORCH_COMPILE_DISABLE=1`, or with `--trace all`, to get the line.
"""

import ast
import re
from typing import TypeGuard

from torchrules._words import word_set
from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect, syntax
from torchrules.diagnostics._analysis.escapes import SourceFlow
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import LeafFacts, Pass
from torchrules.diagnostics._record.stacks import user_sites
from torchrules.diagnostics._writing import (
    Cause,
    Fault,
    Faults,
    Says,
    group_by_blame,
    locate,
    places,
    wording,
)

_IF_COMPILED = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the line"
#: Attributes that usually cut a graph.
_CUTTING = word_set("detach data item tolist numpy argmax argmin long int tensor")
_NOTE = "the graph is probably cut here"


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if cut.value.op != "unseen" and (call is None or call.rule.whose != "torch"):
        return None
    site = next((value.site for value in cut.path if value.site), None)
    hint = _IF_COMPILED if call else "run this part as plain Python, on the training thread, to see the line"
    inside = locate(site, "the graph is cut somewhere inside this")
    suspect = next(filter(None, map(_suspect, cut.leaves)), None)
    return Blame(suspect or inside, hint, [inside])


def check(analysis: Analysis) -> Faults:
    if analysis.run.compiled_calls and not analysis.fatal:
        yield from _cuts_in_compiled_code(analysis)
    if analysis.fatal and analysis.fatal.graphless and not analysis.cuts:
        yield _loss_without_graph(analysis.fatal, analysis)


def _loss_without_graph(fatal: Pass, analysis: Analysis) -> Fault:
    hint = "check that the loss is computed from the model's output, and from tensors that require grad"
    suspect = None
    if analysis.run.compiled_calls:
        hint = _IF_COMPILED
    elif fatal.index > 1 and not fatal.traced:
        hint = "run the doctor with --trace all to see where this step lost its graph"
        suspect = _new_cut(fatal, analysis)
    return Fault(
        Effect.FAILED,
        "the loss has no graph",
        hint,
        suspect or places.of_backward(fatal),
        [places.of_backward(fatal)],
        evidence=["probable: this step was not traced, and that line is new in it" if suspect else None],
        about=[fatal],
        explains=analysis.missing,
    )


def _new_cut(fatal: Pass, analysis: Analysis) -> Location | None:
    """An expression that would cut a graph, feeds the loss, and was not seen to run in the traced passes."""
    sites = user_sites(fatal.stack)
    escapes = (escape for during in analysis.passes for escape in during.escapes)
    traced = {value.site for value in (*analysis.loss_values(), *escapes) if value.site}
    files = {site.code.co_filename for site in (*sites, *traced)}
    innocent = {(site.code.co_filename, site.line) for site in traced}
    for file in sorted(files) if sites else ():
        for node in filter(_looks_like_a_cut, syntax.nodes_in(syntax.tree_of(file))):
            if (file, node.lineno) not in innocent and SourceFlow([node], [], files).reaches(sites[0]):
                return places.of_node(file, node, _NOTE)
    return None


def _cuts_in_compiled_code(analysis: Analysis) -> Faults:
    """The faults of leaves that look unused because a compiled graph leaves out what gets no gradient."""
    for found, leaves in group_by_blame(analysis.unused, _blame_for_unseen):
        doubt = "probable: compiled code is not traced, so its source was read"
        yield Fault.of(
            found, Effect.UNUSED, Says("gets no gradient"), leaves, wording.how_long_missing(leaves), doubt
        )


def _blame_for_unseen(leaf: LeafFacts) -> Blame | None:
    is_unseen = leaf.owner is not None and leaf.owner.training and not leaf.owner.calls
    if is_unseen and leaf.optimizers and not leaf.gradients and (place := _suspect(leaf)):
        return Blame(place, _IF_COMPILED)
    return None


def _suspect(leaf: LeafFacts) -> Location | None:
    """Where the source of a module around the leaf seems to cut what is computed from it."""
    if leaf.owner is None:
        return None
    holders = [(leaf.owner, leaf.attribute), *((each.parent, each.attribute) for each in leaf.lineage)]
    found = (_cut_after(holder.cls, name) for holder, name in holders if holder and holder.whose == "user")
    return next(filter(None, found), None)


def _cut_after(cls: type, attribute: str) -> Location | None:
    """The first statement that seems to cut what came from `self.attribute`."""
    for code, function in syntax.methods_of(cls):
        if function.name != "__init__" and (node := _cut_in(function, attribute)):
            return places.of_node(code.co_filename, node, _NOTE)
    return None


def _cut_in(function: syntax.Function, attribute: str) -> ast.AST | None:
    """The first seeming cut of `self.attribute` among the function's statements that always run."""
    carriers: set[str] = set()

    def carries(node: ast.AST) -> bool:
        return bool(carriers & syntax.variables_in(node) or syntax.attributes_in(node, attribute))

    for statement in function.body:
        if isinstance(statement, ast.With):
            switch = statement.items[0].context_expr
            turns_grad_off = re.search("no_grad|inference_mode", ast.dump(switch))
            if turns_grad_off and carriers & syntax.variables_in(statement):
                return switch
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) and carries(statement):
            for node in ast.walk(statement):
                if _looks_like_a_cut(node) and carries(node.value):
                    return node
            carriers |= syntax.variables_in(statement, ast.Store)
    return None


def _looks_like_a_cut(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and (node.attr in _CUTTING or isinstance(node.value, ast.Compare))


CAUSE = Cause("cut-out-of-sight", "grad-none", "cut unseen", __doc__, check=check, blame=blame)
