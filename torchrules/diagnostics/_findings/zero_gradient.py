"""A gradient is exactly zero, pass after pass.

`round`, `floor` and `sign` have no slope anywhere. `clamp`, `relu` and `sigmoid` have none once every
input is outside their range. The finding names the op where a gradient that was not zero became so.

A zero that goes away, as behind a zero-initialised adapter, is not reported.
"""

import math
from typing import NamedTuple

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, graph, losses, nodes, rules
from torchrules.diagnostics._record.facts import LeafFacts, Origin
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, group_by, locate, places, wording

#: Zeros in a row that count, from the start of training, and after there was a gradient.
_ENOUGH_PASSES = 3
_ENOUGH_LATE_PASSES = 8


def check(analysis: Analysis) -> Faults:
    wanted = (
        leaf for leaf in analysis.run.leaves if leaf.gradients["zero"].streak and analysis.is_wanted(leaf)
    )
    origins: dict[LeafFacts, Origin] = {
        leaf: origin for leaf in wanted if (origin := leaf.gradients["zero"].detail)
    }
    for leaves in group_by(origins, lambda leaf: (origins[leaf].node, origins[leaf].site)).values():
        origin = origins[leaves[0]]
        # The second derivative of `abs` or `relu` is rightly zero.
        if not (origin.value and origin.value.derivative) and (fault := _fault(origin, leaves, analysis)):
            yield fault


def _fault(origin: Origin, leaves: list[LeafFacts], analysis: Analysis) -> Fault | None:
    node, value = origin.node, origin.value
    streaks = [leaf.gradients["zero"].streak for leaf in leaves]
    always_zero = [leaf for leaf, streak in zip(leaves, streaks) if streak == leaf.gradients.times]
    is_trained = any(analysis.is_trained(leaf) or not leaf.events["asked for"] for leaf in leaves)
    is_flat = nodes.is_a_step_function(origin)
    # Accumulated passes all see the same weights, so a zero-initialised gain has had no chance to move.
    steps = max((optimizer.steps for leaf in leaves for optimizer in leaf.optimizers), default=0)
    is_lasting = bool(always_zero) and min(max(streaks), steps or math.inf) >= _ENOUGH_PASSES
    others_learn = any(leaf.gradients["finite"].streak for leaf in analysis.run.leaves)
    # A loss that becomes zero has only converged, but a layer that does has died.
    has_died = max(streaks) >= _ENOUGH_LATE_PASSES and len(leaves) > 1 and "Loss" not in node and others_learn
    reason = _reason(origin, always_zero, others_learn, analysis)
    if is_flat:
        is_shown = bool(always_zero) or (is_trained and max(streaks) > 1)
    else:  # One row of a Jacobian, or one input's saliency, may well be zero.
        is_saturated = reason is not None and reason.is_saturated
        is_shown = is_trained and (is_lasting or (is_saturated and (has_died or bool(always_zero))))
    if reason is None or not is_shown:
        return None
    hook = locate(value.hook, reason.note) if value and origin.before_node else None
    call = rules.custom_call(value) if value else None
    in_rule = places.of_derivative(call.rule, reason.note) if call else None
    checked = max(leaf.gradients.times for leaf in leaves)
    return Fault(
        Effect.NO_GRADIENT if is_flat else Effect.ZERO,
        Says("gets a gradient of zero"),
        reason.hint,
        hook or in_rule or locate(origin.site, reason.note),
        [] if is_flat else [places.of_leaf(leaves[0])],
        leaves,
        evidence=[f"seen in the last {min(streaks)} of {checked} backward passes that were checked"],
        signs=[reason.sign, not (is_lasting or has_died) and Sign.BRIEF],
    )


class _Reason(NamedTuple):
    note: str
    hint: str
    sign: Sign | None = None
    is_saturated: bool = False


def _reason(
    origin: Origin, always_zero: list[LeafFacts], others_learn: bool, analysis: Analysis
) -> _Reason | None:
    node, value = origin.node, origin.value
    op = wording.op_name(value) if value else node
    if origin.before_node:  # With no hook there, gradients cancelled each other.
        hooked = _Reason("the gradient is zero after this hook", "check what the hook returns")
        return hooked if value and value.hook else None
    if nodes.DRAWS.match(node):
        hint = "reparameterise the draw, as in mean + std * torch.randn_like(std), or use .rsample()"
        if not node.startswith("Normal"):
            hint = "a discrete draw has no derivative: relax it, as F.gumbel_softmax does, or score it with log_prob"
        return _Reason(f"the derivative of {op} is zero everywhere", hint)
    if nodes.STEP_FUNCTIONS.match(node):
        step = "floor" if node.startswith("Div") else op
        hint = f"use a straight-through estimator, x + (x.{step}() - x).detach(), or a Rule with a surrogate derivative"
        return _Reason(f"the derivative of {op} is zero everywhere", hint)
    if nodes.PRODUCTS.match(node):
        if value and len(graph.tracked_parents(value)) > 1 and any(map(_is_a_zero_matrix, always_zero)):
            return _Reason(
                "both factors start at zero, so neither can move", "initialise one of them at random"
            )
        return _Reason(
            "the other factor is zero here", "check the weight or mask that multiplies it", Sign.SWITCHED_OFF
        )
    if value and value.call and value.call.rule.whose == "torch":
        hint = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the op"
        return _Reason("the gradient becomes zero inside this", hint) if analysis.run.compiled_calls else None
    if nodes.SELECTIONS.match(node):
        return _Reason(f"{op} passes no gradient to it", "check that it is ever chosen", Sign.SWITCHED_OFF)
    terms = (term for during in analysis.passes for term in losses.summands(during, per_sample=True)[1:])
    if others_learn and value and any(term.site is value.site and term.op == value.op for term in terms):
        return _Reason("this term of the loss is flat", "check its margin or bound", Sign.SWITCHED_OFF)
    hint = f"start its input inside the range where {op} has a slope, or use a smooth function in its place"
    if "Softmax" in node:
        hint = "a softmax over one element, or of huge logits, is constant: check its dim and its input"
    elif "Loss" in node:
        hint = "check that the target is not the prediction itself, and that not every element is ignored"
    return _Reason(f"{op} has no slope at any of its inputs", hint, is_saturated=True)


def _is_a_zero_matrix(leaf: LeafFacts) -> bool:
    return len(leaf.shape) > 1 and leaf.events["all zero"].last >= max(1, leaf.values.last)


CAUSE = Cause("zero-gradient", "grad-zero", "value", __doc__, check=check)
