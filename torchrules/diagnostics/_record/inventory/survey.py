"""Names things and sees how they nest, while they are still alive."""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType

from torch import Tensor, nn

from torchrules._torch import dynamo_taps
from torchrules._torch.functorch import layers
from torchrules.diagnostics._record.facts import Leaf, Pass
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.inventory.modules import Modules
from torchrules.diagnostics._record.inventory.naming import named_objects
from torchrules.diagnostics._record.inventory.optimizers import Optimizers
from torchrules.diagnostics._record.sites import frames_from

_MOST_SURVEYS = 12


class Survey:
    def __init__(self, leaves: Leaves, modules: Modules, optimizers: Optimizers) -> None:
        self._leaves = leaves
        self._modules = modules
        self._optimizers = optimizers
        self._taken = 0

    def after_pass(self, record: Pass, inputs: Sequence[tuple[Tensor, Leaf]]) -> None:
        unnamed = any(leaf.name is None and leaf.is_parameter for leaf in record.received)
        if self._taken < _MOST_SURVEYS and (self._taken < 2 or self._modules.grown or unnamed):
            self._taken += 1
            self.take(reversed(frames_from(sys._getframe())), inputs)
            self._modules.note_modes()

    def take(self, frames: Iterable[FrameType], inputs: Sequence[tuple[Tensor, Leaf]] = ()) -> None:
        """Frames go from the outermost in."""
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
            facts.name = facts.name or dynamo_taps.plain_path(path)
            for attribute, parameter in module.named_parameters(recurse=False):
                leaf = self._leaves.of(parameter)
                leaf.name = leaf.name or f"{facts.name}.{attribute}"
