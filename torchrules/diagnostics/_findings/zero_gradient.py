"""A gradient arrives, and is zero in every element."""

import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.terms import spine
from torchrules.diagnostics._findings._shared.wording import backward_returns_at, born_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding, Severity
from torchrules.diagnostics._record.facts import Leaf, Origin

#: Zero whatever their input.
_FLAT = re.compile(
    r"(Round|Floor|Ceil|Trunc|Sign|Sgn|Heaviside|Normal|Bernoulli|Poisson)Backward|DivBackward[23]"
)
#: Zero when the other factor is, which is how gates, warm-ups and zero-initialised adapters work.
_PRODUCTS = re.compile(
    r"(Mul|Div|Mm|Addmm|Bmm|Baddbmm|Mv|Dot|Convolution|Linear|Addcmul|Lerp|\w*Rnn\w*|Prod)Backward"
)
#: Zero for what was not chosen, or where terms cancel.
_SELECTIONS = re.compile(
    r"(Where|Masked|Index|Gather|Scatter|Select|Slice|Split|Unbind|Cat|Stack|Embedding|Max|Min|Amax|Topk|Sort|Copy"
    r"|NllLoss|Sum|Mean|Add|Sub|Expand|Repeat|Native(Dropout|BatchNorm|GroupNorm)|Accumulate)"
)
_ENOUGH_PASSES = 3
_ENOUGH_LATE_PASSES = 8


def check(case: Case) -> Iterator[Finding]:
    groups: dict[object, list[Leaf]] = {}
    for leaf in case.unclaimed(case.run.leaves):
        origin = leaf.zero_origin
        if origin is not None and leaf.zero_streak and case.is_trained(leaf) and not _is_higher_order(origin):
            groups.setdefault((origin.node, origin.value and origin.value.site), []).append(leaf)
    for leaves in groups.values():
        origin = leaves[0].zero_origin
        verdict = origin and _judge(origin, leaves, case)
        if origin and verdict:
            severity, note, hint = verdict
            value = origin.value
            hook = value.hook if value and origin.before_node else None
            returned = (
                backward_returns_at(value.call.rule, note) if value and value.call and not hook else None
            )
            streak = min(leaf.zero_streak for leaf in leaves)
            yield CAUSE.finding(
                leaf_names(leaves),
                phrase(leaves, "gets a gradient of zero", "get a gradient of zero"),
                hint,
                returned or locate(hook or (value.site if value else None), note),
                born_at(leaves[0], "it is made here") if severity != "error" else None,
                severity=severity,
                evidence=[
                    f"in the last {streak} of {max(leaf.measured for leaf in leaves)} backward passes that were checked"
                ],
            )


def _is_higher_order(origin: Origin) -> bool:
    """The second derivative of `abs` or `relu` is rightly zero."""
    return origin.value is not None and origin.value.derivative is not None


def _judge(origin: Origin, leaves: list[Leaf], case: Case) -> tuple[Severity, str, str] | None:
    op = origin.value.op if origin.value else origin.node
    streak = max(leaf.zero_streak for leaf in leaves)
    always = [leaf for leaf in leaves if leaf.zero_streak == leaf.measured]
    # One row of a Jacobian, or one input's saliency, may well be zero.
    trained = any(leaf.optimizers or leaf.is_parameter or not leaf.asked for leaf in leaves)
    # Accumulated passes all see the same weights, so a zero-initialised gain has had no chance to move.
    steps = max((optimizer.steps for leaf in leaves for optimizer in leaf.optimizers), default=0)
    lasting = trained and bool(always) and min(streak, steps or streak) >= _ENOUGH_PASSES
    if origin.before_node:
        hooked = origin.value is not None and origin.value.hook is not None
        severity: Severity = "warning" if lasting else "note"
        return (
            (severity, "the gradient is zero after this hook", "check what the hook returns")
            if hooked
            else None
        )
    if _FLAT.match(origin.node):
        if not always and (streak < 2 or not trained):
            return None
        step = "floor" if origin.node.startswith("Div") else op
        hint = f"use a straight-through estimator, x + (x.{step}() - x).detach(), or a Rule with a surrogate derivative"
        if origin.node.startswith(("Normal", "Bernoulli", "Poisson")):
            hint = "reparameterise the draw, as in mean + std * torch.randn_like(std), or use .rsample()"
        return "error", f"the derivative of {op} is zero everywhere", hint
    if _PRODUCTS.match(origin.node):
        if lasting and any(leaf.all_zero and len(leaf.shape) > 1 for leaf in always):
            return (
                "warning",
                "both factors start at zero, so neither can move",
                "initialise one of them at random",
            )
        return (
            ("note", "the other factor is zero here", "check the weight or mask that multiplies it")
            if lasting
            else None
        )
    if origin.value is not None and origin.value.call is not None and origin.value.call.rule.whose == "torch":
        hint = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the op"
        return (
            ("warning", "the gradient becomes zero inside this", hint)
            if lasting and case.run.compiled_calls
            else None
        )
    hint = _saturation_hint(origin, op)
    note = f"{op} has no slope at any of its inputs"
    if _SELECTIONS.match(origin.node):
        return ("note", f"{op} passes no gradient to it", "check that it is ever chosen") if lasting else None
    others_learn = any(leaf.measured and not leaf.zero_streak for leaf in case.run.leaves)
    died = (
        trained
        and streak >= _ENOUGH_LATE_PASSES
        and others_learn
        and len(leaves) > 1
        and "Loss" not in origin.node
    )
    if others_learn and _is_a_hinge(origin, case):
        return ("note", "this penalty is zero", "nothing to do if its constraint is met") if lasting else None
    if lasting or died:
        return "warning", note, hint
    return ("note", note, hint) if always or streak >= _ENOUGH_LATE_PASSES else None


def _saturation_hint(origin: Origin, op: str) -> str:
    if "Softmax" in origin.node:
        return "a softmax over one element, or of huge logits, is constant: check its dim and its input"
    if "Loss" in origin.node:
        return "check that the target is not the prediction itself, and that not every element is ignored"
    return f"start its input inside the range where {op} has a slope, or use a smooth function in its place"


def _is_a_hinge(origin: Origin, case: Case) -> bool:
    """A `relu` that is itself one of several terms of the loss."""
    if origin.value is None or not origin.node.startswith("Relu"):
        return False
    return any(
        term.site is origin.value.site and term.scalar for during in case.passes for term in spine(during)[1:]
    )


CAUSE = Cause(
    "zero-gradient",
    "grad-zero",
    "A gradient is exactly zero, pass after pass.",
    """
    `round`, `floor` and `sign` have no slope anywhere. `clamp`, `relu` and `sigmoid` have none once every
    input is outside their range. The finding names the op where a gradient that was not zero became so.

    A zero that goes away, as behind a zero-initialised adapter, is not reported.
    """,
    check=check,
)
