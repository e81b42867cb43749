"""A gradient is NaN or infinite.

The finding names the op where it began: in the forward pass, as with `log(0)`, or only in backward, as
with `sqrt(0)`. `torch.where` does not protect the branch it discards, since zero times NaN is NaN: make
the input safe before the op.

Overflows that a `GradScaler` skips are not reported.
"""

import re
from typing import Literal, NamedTuple

from torchrules._words import word_set
from torchrules.diagnostics._analysis import Analysis, Effect, Sign, graph, nodes
from torchrules.diagnostics._record.facts import Health, LeafFacts, Pass, RunFacts, Value
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, group_by, locate, places

#: Passes in a row, before a gradient that is not finite counts as more than a bad batch.
_PATIENCE = 3
#: A loss scaler halves its scale on each overflow, and starts at 2**16.
_SCALER_PATIENCE = 18
#: The hint is that of the first pattern that is found in the op's name.
_HINTS = {
    "softmax|attention": "make sure that no row is masked entirely",
    "log(?!it)": "keep the argument above zero with clamp(min=eps), or use log_softmax, logsigmoid or log1p",
    "sqrt|pow|std|norm|dist|hypot": "keep the argument above zero, by adding a small epsilon or clamping it",
    "(?<!kl_)div|reciprocal": "keep the divisor away from zero, by adding a small epsilon or clamping it",
    "exp(?!and)": "subtract the maximum first, or use logsumexp or softplus",
    "acos|asin|atan": "clamp the argument strictly inside its range",
}
_NOTES = {
    "operand": "a non-finite value goes into {} here",
    "result": "{} first gives a non-finite value here",
    "derivative": "the derivative of {} is not finite here",
}
#: The ops that put an infinity in on purpose, as a mask does.
_FILLS = word_set("masked_fill masked_fill_ where full full_like __setitem__ triu fill_")


class _Onset(NamedTuple):
    """The op at which values first stopped being finite."""

    site: Site | None
    op: str
    #: The part of the op that was first seen not to be finite.
    part: Literal["operand", "result", "derivative"]
    #: The pass was not traced.
    guessed: bool = False
    #: The op that put an infinity into its operand on purpose.
    fill: Value | None = None


def check(analysis: Analysis) -> Faults:
    affected = (leaf for leaf in analysis.run.leaves if _should_be_finite(leaf, analysis))
    by_pass: dict[Pass, list[LeafFacts]] = group_by(affected, lambda leaf: leaf.gradients["nonfinite"].detail)
    lasting = [during for during, leaves in by_pass.items() if _lasts(during, leaves, analysis)]
    # Once a NaN is in the weights it is everywhere, so only its first appearance says anything.
    during = min(lasting or by_pass, key=lambda each: each.index, default=None)
    if during is None:
        return
    if not lasting and (_is_scaled(during, analysis) or not any(map(analysis.is_trained, by_pass[during]))):
        return
    onset = _onset_in(during, analysis.run)
    yield Fault(
        Effect.NONFINITE,
        Says("gets a gradient that is not finite"),
        _hint(onset, during, analysis),
        locate(onset.site, _NOTES[onset.part].format(onset.op.strip("_"))) or places.of_backward(during),
        [
            locate(onset.fill.site if onset.fill else None, "the infinity is put in here"),
            places.of_backward(during),
        ],
        by_pass[during],
        evidence=[
            f"first seen in backward pass {during.index}",
            "probable: that pass was not traced, and --trace all would make sure" if onset.guessed else None,
        ],
        signs=[not lasting and Sign.RECOVERED],
    )


def _is_scaled(during: Pass, analysis: Analysis) -> bool:
    """Whether a `GradScaler` is in use. A subclass may scale in its own way, but steps as its base does."""
    return during.scaled or any(optimizer.events["scaler step"] for optimizer in analysis.run.optimizers)


def _should_be_finite(leaf: LeafFacts, analysis: Analysis) -> bool:
    """Whether the leaf has had a gradient that is not finite, and the script needs it to be."""
    nonfinite = leaf.gradients["nonfinite"]
    # A sharded trainer computes with gathered parameters, and hands their gradients to others.
    is_handed_on = nonfinite and leaf.is_parameter and analysis.run.assigns_gradients
    if not nonfinite or is_handed_on or analysis.is_trained(leaf) or leaf in analysis.question.leaves:
        return bool(nonfinite)
    # A sampler or a search tries points that are out of bounds, and turns back.
    return analysis.is_wanted(leaf) and nonfinite.streak == nonfinite.times


def _lasts(during: Pass, leaves: list[LeafFacts], analysis: Analysis) -> bool:
    """Whether the non-finite gradients that began in this pass are more than one bad batch or overflow."""
    if not analysis.question.leaves.isdisjoint(leaves):
        return True
    streak = max(leaf.gradients["nonfinite"].streak for leaf in leaves)
    if _is_scaled(during, analysis):
        return streak >= (_SCALER_PATIENCE if during.loss is Health.FINITE else _PATIENCE)
    in_most_passes = any(leaf.gradients["nonfinite"].times > leaf.gradients.times / 2 for leaf in leaves)
    did_harm = analysis.run.crash is not None or any(
        optimizer.last_step_after >= during.index for leaf in leaves for optimizer in leaf.optimizers
    )
    return in_most_passes or streak >= _PATIENCE or (streak > 0 and did_harm)


def _hint(onset: _Onset, during: Pass, analysis: Analysis) -> str:
    if onset.fill:
        return "mask after this op, or with a large finite number: its derivative multiplies the infinity by zero"
    if onset.part == "operand":
        return "check the data and the weights that go into this op, and the learning rate"
    if onset.part == "result" and re.search("pow|square|norm|std", onset.op):
        return "keep its input in range: a large one overflows, and a root or a negative power needs one above zero"
    known = (hint for pattern, hint in _HINTS.items() if re.search(pattern, onset.op.lower()))
    hint = next(known, "check this op's inputs, and the learning rate")
    if onset.part == "derivative" and any(value.op in _FILLS for value in analysis.values_in(during)):
        hint += "; torch.where and masks do not stop a NaN in the gradient of the branch they discard"
    return hint


def _onset_in(during: Pass, run: RunFacts) -> _Onset:
    origin = during.nonfinite_origin
    loss_is_finite = during.loss is Health.FINITE
    if origin is not None and origin.guessed is not None:
        op = origin.node.partition("Backward")[0].lower()
        return _Onset(
            nodes.site_of_origin(origin, run), op, "derivative" if loss_is_finite else "result", True
        )
    node = origin.value if origin else None
    if node is not None and loss_is_finite:
        return _onset_behind(node)
    return _onset_in_forward(during, node)


def _onset_behind(node: Value) -> _Onset:
    """The onset for an op whose derivative was not finite: itself, or the op that gave it such a value."""
    nonfinite = _nonfinite_behind([node], node)
    first = _first_to_worsen(nonfinite)
    if first is not None and first is not node and _operand_health(node):
        return _Onset(first.site, first.op, "result")
    handed = next((value for value in nonfinite if _operand_health(value) is Health.NAN), None)
    if first is None and handed:
        return _Onset(handed.site, handed.op, "operand")
    fills = (
        each for each in reversed(nonfinite) if each.op in _FILLS and each.reading and each.reading.health
    )
    fill = next(fills, None) if first is None and _operand_health(node) else None
    return _Onset(node.site, node.op, "derivative", fill=fill)


def _onset_in_forward(during: Pass, node: Value | None) -> _Onset:
    nonfinite = _nonfinite_behind(during.roots, node)
    first = _first_to_worsen(nonfinite)
    handed = next((value for value in nonfinite if _operand_health(value) and _may_be_nonfinite(value)), None)
    # An infinity that came in earlier may be a harmless mask, and a NaN never is.
    if handed and (first is None or (handed.serial < first.serial and _operand_health(handed) is Health.NAN)):
        return _Onset(handed.site, handed.op, "operand")
    if first is not None:
        return _Onset(first.site, first.op, "result")
    return _Onset(node.site, node.op, "derivative") if node else _Onset(None, "an op", "derivative")


def _nonfinite_behind(start: list[Value], node: Value | None) -> list[Value]:
    """The values from `start` back to those that were measured to be finite, oldest first."""
    return sorted(
        graph.ancestry(start, lambda value, _: value is node or _may_be_nonfinite(value)), key=graph.by_age
    )


def _first_to_worsen(values: list[Value]) -> Value | None:
    """The first of the values that is less finite than its operands, unless a mask made it so."""
    worsening = (value for value in values if value.reading and value.reading.health > _operand_health(value))
    return next((value for value in worsening if value.op not in _FILLS), None)


def _may_be_nonfinite(value: Value) -> bool:
    return value.reading is None or value.reading.health is not Health.FINITE


def _operand_health(value: Value) -> Health:
    return max((reading.health for reading in value.operand_readings), default=Health.FINITE)


CAUSE = Cause("nonfinite-gradient", "grad-nonfinite", "nonfinite", __doc__, check=check)
