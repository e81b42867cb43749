"""A gradient is NaN or infinite."""

import re
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import ancestry
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Health, Leaf, Pass, Site, Value

#: A loss scaler halves its scale on each overflow, and starts at 2**16.
_SCALER_PATIENCE = 18
_FILLS = frozenset(
    {"masked_fill", "masked_fill_", "where", "full", "full_like", "__setitem__", "triu", "fill_"}
)
_HINTS = {
    "log|xlogy": "keep the argument above zero with clamp(min=eps), or use log_softmax, logsigmoid or log1p",
    "sqrt|pow|std|norm|dist|hypot": "keep the argument above zero, by adding a small epsilon or clamping it",
    "div|reciprocal": "keep the divisor away from zero, by adding a small epsilon or clamping it",
    "exp": "subtract the maximum first, or use logsumexp or softplus",
    "acos|asin|atan": "clamp the argument strictly inside its range",
    "softmax|attention": "make sure that no row is masked entirely",
}


def check(case: Case) -> Iterator[Finding]:
    groups: dict[Pass, list[Leaf]] = {}
    for leaf in case.run.leaves:
        if leaf.nonfinite_pass is not None and (case.is_trained(leaf) or leaf in case.question.leaves):
            groups.setdefault(leaf.nonfinite_pass, []).append(leaf)
    if not groups:
        return
    # Once a NaN is in the weights it is everywhere, so only its first appearance says anything.
    lasting = [during for during, leaves in groups.items() if _lasts(during, leaves, case)]
    during = min(lasting or groups, key=lambda each: each.index)
    leaves = groups[during]
    if during.scaled and not lasting:
        return
    site, op, where, probable = _birth(during, case)
    hint = next(
        (text for names, text in _HINTS.items() if re.search(names, op.lower())),
        "check this op's inputs, and the learning rate",
    )
    if where == "arrives":
        hint = "check the data and the weights that go into this op, and the learning rate"
    if where == "backward" and any(value.op in _FILLS for value in case.history(during).values):
        hint += "; torch.where and masks do not stop a NaN in the gradient of the branch they discard"
    notes = {
        "forward": f"{op} first gives a non-finite value here",
        "backward": f"the derivative of {op} is not finite here",
        "arrives": f"a non-finite value goes into {op} here",
    }
    case.claimed.update(leaves)
    yield CAUSE.finding(
        leaf_names(leaves),
        phrase(leaves, "gets a gradient that is not finite", "get gradients that are not finite"),
        hint,
        locate(site, notes[where]) or backward_ran_at(during),
        backward_ran_at(during),
        severity="error" if lasting else "note",
        evidence=[
            f"first seen in backward pass {during.index}",
            "probable: that pass was not traced, and --trace all would make sure" if probable else None,
            None if lasting else "later gradients were finite again",
        ],
    )


def _lasts(during: Pass, leaves: list[Leaf], case: Case) -> bool:
    streak = max(leaf.nonfinite_streak for leaf in leaves)
    if not case.question.leaves.isdisjoint(leaves):
        return True
    if during.scaled:
        return streak >= (3 if during.loss else _SCALER_PATIENCE)
    mostly = any(2 * leaf.nonfinite_total > leaf.measured for leaf in leaves)
    return (
        mostly
        or streak > 2
        or (streak > 0 and (case.run.crash is not None or any(leaf.nonfinite_applied for leaf in leaves)))
    )


def _birth(during: Pass, case: Case) -> tuple[Site | None, str, str, bool]:
    origin = during.nonfinite_origin
    if origin is not None and origin.guessed is not None:
        size, number = origin.guessed
        sites = case.run.node_sites.get(size)
        op = origin.node.partition("Backward")[0].lower()
        return sites[number] if sites else None, op, "forward" if during.loss else "backward", True
    backward = origin.value if origin else None
    start = during.roots if during.loss or backward is None else [backward]
    spoiled = ancestry(
        start, lambda value, parent: value.reading is None or value.reading.health > 0 or value is backward
    )
    spoiled.sort(key=lambda value: value.serial)
    born = next((v for v in spoiled if _health(v) > _operand_health(v) and v.op not in _FILLS), None)
    arrived = next((v for v in spoiled if _operand_health(v) and (v.reading is None or _health(v))), None)
    if arrived and (
        born is None or (arrived.serial < born.serial and _operand_health(arrived) is Health.NAN)
    ):
        in_forward = backward is None or during.loss
        if in_forward:
            return arrived.site, arrived.op, "arrives", False
    if born is not None and (during.loss or backward is None):
        return born.site, born.op, "forward", False
    if born is not None and backward is not None and born is not backward and _operand_health(backward):
        return born.site, born.op, "forward", False
    return (backward.site, backward.op, "backward", False) if backward else (None, "an op", "backward", False)


def _health(value: Value) -> Health:
    return value.reading.health if value.reading else Health.FINITE


def _operand_health(value: Value) -> Health:
    return max((reading.health for reading in value.operand_readings), default=Health.FINITE)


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
