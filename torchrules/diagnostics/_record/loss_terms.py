"""Splits a loss at its sums."""

from typing import NamedTuple

from torchrules.diagnostics._record.facts import Value
from torchrules.diagnostics._record.op_kinds import JOINS, SCALINGS, SUMS


class LossPart(NamedTuple):
    """One term of a loss: the value that goes into the sum, and the value beneath its weight."""

    weighted: Value
    value: Value


def split_loss(losses: list[Value]) -> list[LossPart]:
    """The terms of these losses, oldest first. A term without a graph is among them if it was computed from one."""
    waiting, parts, seen = [LossPart(loss, loss) for loss in losses], [], set()
    for weighted, value in waiting:
        if value in seen:
            continue
        seen.add(value)
        operands = [each for each in value.parents if each.tracked or (each.live and value.op in SUMS)]
        is_made_of_terms = (
            value.tracked and not value.leaf and all(each.scalar or each.op in JOINS for each in operands)
        )
        if is_made_of_terms and len(operands) == 1 and (value.op in SCALINGS or value.op in SUMS):
            waiting.append(LossPart(weighted, operands[0]))
        elif is_made_of_terms and operands and value.op in SUMS:
            waiting += [LossPart(each, each) for each in operands]
        else:
            parts.append(LossPart(weighted, value))
    return sorted(parts, key=lambda part: part.value.serial)
