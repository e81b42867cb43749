"""Backward fails because a tensor that it needs was changed in place.

An op saves some of its inputs or its result for its derivative. `+=`, assigning to a slice, `inplace=True` and an
optimizer's step all change a tensor in place, and torch then refuses to use it. The finding names the line that
changed the tensor and the line that had saved it.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, graph, nodes
from torchrules.diagnostics._record.facts import Origin, Overwritten, Write
from torchrules.diagnostics._record.op_kinds import node_kind
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places, wording


def check(analysis: Analysis) -> Faults:
    during = analysis.fatal
    if during is None or "modified by an inplace operation" not in during.error:
        return
    found = during.overwritten or Overwritten(Origin("", None), None, None, True)
    saver, leaf, write = found.saver.value, found.leaf, found.write
    op = wording.op_name(saver) if saver else node_kind(found.saver.node) or "an op"
    what = wording.leaf_name(leaf) if leaf else "a tensor"
    saved = locate(nodes.site_of_origin(found.saver, analysis.run), f"{op} saves it here, for its derivative")
    stepped = [each for each in leaf.optimizers if each.steps] if leaf and found.missed_a_write else []
    related, evidence = [saved, places.of_backward(during)], [None if during.traced else wording.NOT_TRACED]
    message = f"{what} was changed in place after {op} had saved it for backward"
    if stepped:
        optimizer = max(stepped, key=lambda each: each.last_step_after)
        message = (
            f"{wording.step_name(optimizer)} changed {what} before a backward pass that needs its old values"
        )
        place = locate(optimizer.step_site, "this changes it in place")
        hint = "run every backward pass before the step, or compute this loss again after it"
        if saver and (carried := graph.carried_over(during, saver)):
            place, related = places.of_carrying(during, *carried), [place, *related]
            hint = (
                "detach what is carried into the next step, or compute it again; then drop retain_graph=True"
            )
    elif write:
        place, hint = locate(write.site, "this changes it in place"), _hint(write)
    else:
        place = saved or related[1]
        hint = "clone the tensor before it is changed"
        if during.traced:
            evidence.append(
                "the write was made by no op that the doctor sees, as in compiled code, a collective or a backward pass"
            )
    yield Fault(Effect.FAILED, message, hint, place or saved, related, evidence=evidence)


def _hint(write: Write) -> str:
    if write.op == "__setitem__":
        return "clone the tensor before assigning into it, or collect the parts in a list and stack them"
    if write.op in ("add_", "sub_", "mul_", "div_") or write.op.startswith("__i"):
        return "make a new tensor, as `x = x + y` does where `x += y` does not"
    if not write.op.endswith("_"):
        return f"give {write.op} neither inplace=True nor out="
    return f"use {write.op.removesuffix('_')} in place of {write.op}, or change a clone"


CAUSE = Cause("modified-in-place", "backward-failed", "crash or checkpoint", __doc__, check=check)
