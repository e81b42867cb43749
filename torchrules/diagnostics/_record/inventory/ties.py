"""Parameters that two modules hold, and whether they are still one when they are stepped."""

import sys
import weakref
from typing import NamedTuple

from torch import Tensor, nn

from torchrules._torch.probes import memory_of
from torchrules.diagnostics._record.facts import LeafFacts
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.patches.listener import Listener
from torchrules.diagnostics._record.sites import nearest_user_site
from torchrules.diagnostics._record.stacks import Site

_MOST_TIES = 1000


class _Registration(NamedTuple):
    """The module and the name under which a parameter was registered."""

    module: weakref.ref[nn.Module]
    name: str

    def parameter(self) -> Tensor | None:
        module = self.module()
        return None if module is None else dict(module.named_parameters(recurse=False)).get(self.name)


class Ties(Listener):
    def __init__(self, leaves: Leaves) -> None:
        self._leaves = leaves
        #: Where each parameter was first registered.
        self._places: weakref.WeakKeyDictionary[LeafFacts, _Registration] = weakref.WeakKeyDictionary()
        self._ties: list[tuple[_Registration, _Registration, Site | None]] = []

    def registered(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        leaf, place = self._leaves.table.get(parameter), _Registration(weakref.ref(module), name)
        first = place if leaf is None else self._places.setdefault(leaf, place)
        if first.module() is not module and len(self._ties) < _MOST_TIES and first.parameter() is parameter:
            self._ties.append((first, place, nearest_user_site(sys._getframe(1))))

    def inspect(self, parameters: list[Tensor]) -> None:
        """At a step, note the parameters that are listed twice, that share memory, or that are no longer tied."""
        seen: dict[tuple[int, int, int], LeafFacts] = {}
        listed: set[LeafFacts] = set()
        for parameter in (p for p in parameters if p.grad is not None):
            leaf = self._leaves.of(parameter)
            if leaf in listed:
                leaf.events.add("listed twice")
            listed.add(leaf)
            if (memory := memory_of(parameter)) is not None and parameter.numel():
                other = seen.setdefault(
                    (id(memory), int(parameter.storage_offset()), parameter.numel()), leaf
                )
                if other is not leaf:
                    leaf.events.add("shares memory", detail=other)
        for *places, site in self._ties:
            first, second = (place.parameter() for place in places)
            if (
                first is not None
                and second is not None
                and first is not second
                and first.shape == second.shape
            ):
                self._leaves.of(second).events.add("untied", site=site, detail=self._leaves.of(first))
