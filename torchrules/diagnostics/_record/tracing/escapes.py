"""The values that left torch for Python or NumPy."""

from types import FrameType

from torchrules.diagnostics._record.facts import Site, Value
from torchrules.diagnostics._record.sites import nearest_user_site, stack_from
from torchrules.diagnostics._record.tracing.provenance import Provenance

_MOST_IN_A_PASS = 4096


class Escapes:
    def __init__(self, values: Provenance) -> None:
        self._values = values
        self._recent: list[Value] = []
        self._earlier: dict[Site | None, Value] = {}

    def any(self) -> bool:
        return bool(self._recent or self._earlier)

    def add(self, name: str, source: Value | None, caller: FrameType) -> None:
        if source is not None and source.live and len(self._recent) < _MOST_IN_A_PASS:
            value = self._values.new(name, nearest_user_site(caller), (source,), False)
            value.stack, value.scalar = stack_from(caller), source.scalar
            self._recent.append(value)

    def take(self) -> list[Value]:
        """Those since the last pass, and the latest at each other line."""
        recent, self._recent = self._recent, []
        for escape in recent:
            self._earlier[escape.site] = escape
        return list(dict.fromkeys([*self._earlier.values(), *recent]))

    def clear(self) -> None:
        self._recent, self._earlier = [], {}
