"""Finds the op where a NaN or an infinity began."""

from typing import Literal, NamedTuple

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, by_age
from torchrules.diagnostics._record.facts import Health, Pass, Run, Site, Value

#: They put an infinity in on purpose, as a mask does.
FILLS = frozenset(
    {"masked_fill", "masked_fill_", "where", "full", "full_like", "__setitem__", "triu", "fill_"}
)


class Birth(NamedTuple):
    site: Site | None
    op: str
    #: What of the op was first seen not to be finite.
    part: Literal["operand", "result", "derivative"]
    #: The pass was not traced.
    guessed: bool = False


def birth_in(during: Pass, run: Run) -> Birth:
    origin = during.nonfinite_origin
    loss_is_finite = during.loss is Health.FINITE
    if origin is not None and origin.guessed is not None:
        size, number = origin.guessed
        sites = run.node_sites.get(size)
        op = origin.node.partition("Backward")[0].lower()
        return Birth(sites[number] if sites else None, op, "derivative" if loss_is_finite else "result", True)
    node = origin.value if origin else None
    if node is not None and loss_is_finite:
        return _birth_behind(node)
    return _birth_in_forward(during, node)


def _birth_behind(node: Value) -> Birth:
    """The op whose derivative was not finite may only have been handed a value that was not."""
    born = _first_born(_spoiled([node], node))
    if born is not None and born is not node and _operand_health(node):
        return Birth(born.site, born.op, "result")
    return Birth(node.site, node.op, "derivative")


def _birth_in_forward(during: Pass, node: Value | None) -> Birth:
    spoiled = _spoiled(during.roots, node)
    born = _first_born(spoiled)
    handed = next((value for value in spoiled if _operand_health(value) and _may_be_spoiled(value)), None)
    # An infinity that came in earlier may be a harmless mask, and a NaN never is.
    if handed and (born is None or (handed.serial < born.serial and _operand_health(handed) is Health.NAN)):
        return Birth(handed.site, handed.op, "operand")
    if born is not None:
        return Birth(born.site, born.op, "result")
    return Birth(node.site, node.op, "derivative") if node else Birth(None, "an op", "derivative")


def _spoiled(start: list[Value], node: Value | None) -> list[Value]:
    """Back from `start` as far as values that were measured to be finite, oldest first."""
    return sorted(ancestry(start, lambda value, _: value is node or _may_be_spoiled(value)), key=by_age)


def _first_born(values: list[Value]) -> Value | None:
    worsening = (value for value in values if value.reading and value.reading.health > _operand_health(value))
    return next((value for value in worsening if value.op not in FILLS), None)


def _may_be_spoiled(value: Value) -> bool:
    return value.reading is None or value.reading.health is not Health.FINITE


def _operand_health(value: Value) -> Health:
    return max((reading.health for reading in value.operand_readings), default=Health.FINITE)
