"""A gradient arrives, and is zero in every element."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.terms import spine
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.grouping import group_by
from torchrules.diagnostics._findings._writing.names import leaf_names, op_name, say
from torchrules.diagnostics._findings._writing.places import backward_returns_at, made_at
from torchrules.diagnostics._model import Finding, Severity
from torchrules.diagnostics._record.facts import Leaf, Origin, Site

#: Zero whatever their input.
_STEPS = re.compile(r"(Round|Floor|Ceil|Trunc|Sign|Sgn|Heaviside)Backward|DivBackward[23]")
_DRAWS = re.compile(r"(Normal|Bernoulli|Poisson)Backward")
#: Zero when the other factor is, which is how gates, warm-ups and zero-initialised adapters work.
_PRODUCTS = re.compile(
    r"(Mul|Div|Mm|Addmm|Bmm|Baddbmm|Mv|Dot|Convolution|Linear|Addcmul|Lerp|\w*Rnn\w*|Prod)Backward"
)
#: Zero for what was not chosen, or where terms cancel.
_SELECTIONS = re.compile(
    r"(Where|Masked|Index|Gather|Scatter|Select|Slice|Split|Unbind|Cat|Stack|Embedding|Max|Min|Amax|Topk|Sort|Copy"
    r"|NllLoss|Sum|Mean|Add|Sub|Expand|Repeat|Native(Dropout|BatchNorm|GroupNorm)|Accumulate)"
)
#: Zeros in a row that count, from the start of training, and after there was a gradient.
_ENOUGH_PASSES = 3
_ENOUGH_LATE_PASSES = 8


class _Verdict(NamedTuple):
    severity: Severity
    note: str
    hint: str


class _Zeros:
    """Leaves whose gradients become zero at the same op."""

    def __init__(self, origin: Origin, leaves: list[Leaf]) -> None:
        self.origin = origin
        self.leaves = leaves
        self.op = op_name(origin.value) if origin.value else origin.node
        self.call = origin.value.call if origin.value else None
        self.hook = origin.value.hook if origin.value and origin.before_node else None
        self.streak = max(leaf.zero_streak for leaf in leaves)
        self.always_zero = [leaf for leaf in leaves if leaf.zero_streak == leaf.measured]
        # One row of a Jacobian, or one input's saliency, may well be zero.
        self.trained = any(leaf.optimizers or leaf.is_parameter or not leaf.asked for leaf in leaves)
        # Accumulated passes all see the same weights, so a zero-initialised gain has had no chance to move.
        steps = max((optimizer.steps for leaf in leaves for optimizer in leaf.optimizers), default=0)
        chances = min(self.streak, steps) if steps else self.streak
        self.lasting = self.trained and bool(self.always_zero) and chances >= _ENOUGH_PASSES


def check(case: Case) -> Iterator[Finding]:
    leaves = [leaf for leaf in case.unclaimed(case.run.leaves) if leaf.zero_streak and case.is_trained(leaf)]
    origins = {
        leaf: origin for leaf in leaves if (origin := leaf.zero_origin) and not _is_higher_order(origin)
    }
    for group in group_by(origins, lambda leaf: (origins[leaf].node, _site_of(origins[leaf]))).values():
        zeros = _Zeros(origins[group[0]], group)
        if verdict := _judge(zeros, case):
            yield _finding(zeros, verdict)


def _site_of(origin: Origin) -> Site | None:
    return origin.value.site if origin.value else None


def _is_higher_order(origin: Origin) -> bool:
    """The second derivative of `abs` or `relu` is rightly zero."""
    return origin.value is not None and origin.value.derivative is not None


def _finding(zeros: _Zeros, verdict: _Verdict) -> Finding:
    leaves, note = zeros.leaves, verdict.note
    in_rule = backward_returns_at(zeros.call.rule, note) if zeros.call else None
    streak, checked = min(leaf.zero_streak for leaf in leaves), max(leaf.measured for leaf in leaves)
    return CAUSE.finding(
        leaf_names(leaves),
        say(leaves, "gets a gradient of zero"),
        verdict.hint,
        locate(zeros.hook, note) or in_rule or locate(_site_of(zeros.origin), note),
        made_at(leaves[0]) if verdict.severity != "error" else None,
        severity=verdict.severity,
        evidence=[f"seen in the last {streak} of {checked} backward passes that were checked"],
    )


def _judge(zeros: _Zeros, case: Case) -> _Verdict | None:
    node = zeros.origin.node
    if zeros.origin.before_node:
        return _after_a_hook(zeros)
    if _STEPS.match(node) or _DRAWS.match(node):
        return _at_a_flat_op(zeros)
    if _PRODUCTS.match(node):
        return _at_a_product(zeros)
    if zeros.call is not None and zeros.call.rule.whose == "torch":
        return _in_compiled_code(zeros, case)
    if _SELECTIONS.match(node):
        verdict = _Verdict("note", f"{zeros.op} passes no gradient to it", "check that it is ever chosen")
        return verdict if zeros.lasting else None
    return _at_a_saturated_op(zeros, case)


def _after_a_hook(zeros: _Zeros) -> _Verdict | None:
    if zeros.hook is None:
        return None  # Gradients cancelled each other.
    severity: Severity = "warning" if zeros.lasting else "note"
    return _Verdict(severity, "the gradient is zero after this hook", "check what the hook returns")


def _at_a_flat_op(zeros: _Zeros) -> _Verdict | None:
    if not zeros.always_zero and (zeros.streak == 1 or not zeros.trained):
        return None
    step = "floor" if zeros.origin.node.startswith("Div") else zeros.op
    hint = f"use a straight-through estimator, x + (x.{step}() - x).detach(), or a Rule with a surrogate derivative"
    if _DRAWS.match(zeros.origin.node):
        hint = "reparameterise the draw, as in mean + std * torch.randn_like(std), or use .rsample()"
    return _Verdict("error", f"the derivative of {zeros.op} is zero everywhere", hint)


def _at_a_product(zeros: _Zeros) -> _Verdict | None:
    if not zeros.lasting:
        return None
    if any(leaf.all_zero and len(leaf.shape) > 1 for leaf in zeros.always_zero):
        return _Verdict(
            "warning", "both factors start at zero, so neither can move", "initialise one of them at random"
        )
    return _Verdict("note", "the other factor is zero here", "check the weight or mask that multiplies it")


def _in_compiled_code(zeros: _Zeros, case: Case) -> _Verdict | None:
    if not zeros.lasting or not case.run.compiled_calls:
        return None
    hint = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the op"
    return _Verdict("warning", "the gradient becomes zero inside this", hint)


def _at_a_saturated_op(zeros: _Zeros, case: Case) -> _Verdict | None:
    others_learn = any(leaf.measured and not leaf.zero_streak for leaf in case.run.leaves)
    if others_learn and _is_a_hinge(zeros.origin, case):
        verdict = _Verdict("note", "this penalty is zero", "nothing to do if its constraint is met")
        return verdict if zeros.lasting else None
    is_long = zeros.streak >= _ENOUGH_LATE_PASSES
    # A loss that becomes zero has only converged.
    is_a_layer = zeros.trained and len(zeros.leaves) > 1 and "Loss" not in zeros.origin.node
    has_died = is_long and is_a_layer and others_learn
    if not zeros.always_zero and not is_long:
        return None
    severity: Severity = "warning" if zeros.lasting or has_died else "note"
    return _Verdict(severity, f"{zeros.op} has no slope at any of its inputs", _saturation_hint(zeros))


def _saturation_hint(zeros: _Zeros) -> str:
    if "Softmax" in zeros.origin.node:
        return "a softmax over one element, or of huge logits, is constant: check its dim and its input"
    if "Loss" in zeros.origin.node:
        return "check that the target is not the prediction itself, and that not every element is ignored"
    return f"start its input inside the range where {zeros.op} has a slope, or use a smooth function in its place"


def _is_a_hinge(origin: Origin, case: Case) -> bool:
    """A `relu` that is itself one of several terms of the loss."""
    if origin.value is None or not origin.node.startswith("Relu"):
        return False
    terms = (term for during in case.passes for term in spine(during)[1:])
    return any(term.site is origin.value.site and term.scalar for term in terms)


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
