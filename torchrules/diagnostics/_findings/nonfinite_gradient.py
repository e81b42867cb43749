"""A gradient is NaN or infinite."""

import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.nonfinite import FILLS, Birth, birth_in
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.grouping import group_by
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._findings._writing.places import backward_ran_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Health, Leaf, Pass

#: Passes in a row, before a gradient that is not finite counts as more than a bad batch.
_PATIENCE = 3
#: A loss scaler halves its scale on each overflow, and starts at 2**16.
_SCALER_PATIENCE = 18
#: By the first pattern that is found in the op's name.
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


def check(case: Case) -> Iterator[Finding]:
    watched = (leaf for leaf in case.run.leaves if case.is_trained(leaf) or leaf in case.question.leaves)
    by_pass = group_by(watched, lambda leaf: leaf.nonfinite_pass)
    spoiled = [during for during in by_pass if during is not None]
    lasting = [during for during in spoiled if _lasts(during, by_pass[during], case)]
    # Once a NaN is in the weights it is everywhere, so only its first appearance says anything.
    during = min(lasting or spoiled, key=lambda each: each.index, default=None)
    if during is None or (during.scaled and not lasting):
        return
    leaves, birth = by_pass[during], birth_in(during, case.run)
    case.claimed.update(leaves)
    yield CAUSE.finding(
        leaf_names(leaves),
        say(leaves, "gets a gradient that is not finite"),
        _hint(birth, during, case),
        locate(birth.site, _NOTES[birth.part].format(birth.op.strip("_"))) or backward_ran_at(during),
        backward_ran_at(during),
        evidence=[
            f"first seen in backward pass {during.index}",
            "probable: that pass was not traced, and --trace all would make sure" if birth.guessed else None,
        ],
        excuse=None if lasting else "later gradients were finite again",
    )


def _lasts(during: Pass, leaves: list[Leaf], case: Case) -> bool:
    if not case.question.leaves.isdisjoint(leaves):
        return True
    streak = max(leaf.nonfinite_streak for leaf in leaves)
    if during.scaled:
        return streak >= (_SCALER_PATIENCE if during.loss is Health.FINITE else _PATIENCE)
    in_most_passes = any(leaf.nonfinite_total > leaf.measured / 2 for leaf in leaves)
    did_harm = case.run.crash is not None or any(leaf.nonfinite_applied for leaf in leaves)
    return in_most_passes or streak >= _PATIENCE or (streak > 0 and did_harm)


def _hint(birth: Birth, during: Pass, case: Case) -> str:
    if birth.part == "operand":
        return "check the data and the weights that go into this op, and the learning rate"
    known = (hint for pattern, hint in _HINTS.items() if re.search(pattern, birth.op.lower()))
    hint = next(known, "check this op's inputs, and the learning rate")
    if birth.part == "derivative" and any(value.op in FILLS for value in case.history(during).values):
        hint += "; torch.where and masks do not stop a NaN in the gradient of the branch they discard"
    return hint


CAUSE = Cause(
    "nonfinite-gradient",
    "grad-nonfinite",
    "A gradient is NaN or infinite.",
    """
    The finding names the op where it began: in the forward pass, as with `log(0)`, or only in backward, as
    with `sqrt(0)`. `torch.where` does not protect the branch it discards, since zero times NaN is NaN: make
    the input safe before the op.

    Overflows that a `GradScaler` skips are not reported.
    """,
    check=check,
)
