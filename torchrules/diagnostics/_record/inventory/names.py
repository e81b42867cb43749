"""Gives modules, leaves and optimizers the names that the user's variables have for them."""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType

from torch import Tensor, nn

from torchrules._torch import dynamo_tracing
from torchrules._torch.functorch import layers
from torchrules.diagnostics._record.facts import LeafFacts, Pass
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.inventory.modules import Modules
from torchrules.diagnostics._record.inventory.optimizers import Optimizers
from torchrules.diagnostics._record.sites import frames_from
from torchrules.diagnostics._record.variables import named_objects

_MOST_SURVEYS = 12


class Names:
    def __init__(self, leaves: Leaves, modules: Modules, optimizers: Optimizers) -> None:
        self._leaves = leaves
        self._modules = modules
        self._optimizers = optimizers
        #: After how many passes the modules have been surveyed.
        self._surveys = 0

    def after_pass(self, record: Pass, inputs: Sequence[tuple[Tensor, LeafFacts]]) -> None:
        """Look for names after the first traced pass, and again when something has none."""
        unnamed = any(
            leaf.name is None and (leaf.is_parameter or self._surveys < 2) for leaf in record.received
        )
        if self._surveys < _MOST_SURVEYS and (not self._surveys or self._modules.grown or unnamed):
            self.take(reversed(frames_from(sys._getframe())), inputs)
        elif self._surveys < 2:
            self._modules.survey()
        else:
            return
        self._surveys += 1
        self._modules.note_modes()

    def take(self, frames: Iterable[FrameType], inputs: Sequence[tuple[Tensor, LeafFacts]] = ()) -> None:
        """Name what the variables of these frames hold, and survey the modules. The first frame's names win."""
        asked = {id(layer): leaf for tensor, leaf in inputs for layer in layers(tensor)}
        for name, thing in named_objects(frames):
            if isinstance(thing, nn.Module):
                self._name_module(name, thing)
            elif isinstance(thing, Tensor):
                leaf = asked.get(id(thing)) or self._leaves.table.get(thing)
                if leaf is not None and leaf.name is None:
                    leaf.name = name
            else:
                facts = self._optimizers.of(thing).facts
                facts.name = facts.name or name
        self._modules.survey()

    def _name_module(self, name: str, root: nn.Module) -> None:
        if self._modules.of(root).name is not None:
            return
        for path, module in root.named_modules(prefix=name):
            facts = self._modules.of(module)
            facts.name = facts.name or dynamo_tracing.plain_path(path)
            for attribute, parameter in module.named_parameters(recurse=False):
                leaf = self._leaves.of(parameter)
                leaf.name = leaf.name or f"{facts.name}.{attribute}"
