"""The modules: how they nest, what they hold, and when they were called."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchrules._torch.dynamo_tracing import plain_path
from torchrules._torch.patch_points import averaging_of, forward_hooks, has_own_call, is_program
from torchrules.diagnostics._record.facts import Averaging, ModuleFacts, RunFacts
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.inventory.rule_book import RuleBook
from torchrules.diagnostics._record.sites import whose_class
from torchrules.diagnostics._record.stacks import Site, Whose
from torchrules.diagnostics._record.weak_table import WeakTable

#: Scripts that build modules on every step must not fill the memory.
MOST_MODULES = 50_000
_MOST_EPOCHS = 16
_BUILT_IN = frozenset(vars(nn.Module()))


class Modules:
    def __init__(self, run: RunFacts, leaves: Leaves, rules: RuleBook) -> None:
        self.table: WeakTable[ModuleFacts] = WeakTable()
        #: Whether a module was met since the last survey.
        self.grown = False
        self._run = run
        self._leaves = leaves
        self._rules = rules
        self._whose: dict[type, Whose] = {}

    def of(self, module: nn.Module) -> ModuleFacts:
        """The facts of a module, made when it is first met."""
        facts = self.table.get(module)
        if facts is None:
            cls = type(module)
            facts = ModuleFacts(cls, self._whose.get(cls) or self._whose.setdefault(cls, whose_class(cls)))
            facts.training = module.training
            facts.is_program = is_program(module)
            if isinstance(module, nn.ModuleDict | nn.ParameterDict):
                facts.container = "dict"
            elif isinstance(module, nn.ModuleList | nn.ParameterList | nn.Sequential):
                facts.container = "list"
            if has_own_call(module):
                facts.calls = None
            self.table.set(module, facts)
            self.grown = True
            if len(self._run.modules) < MOST_MODULES:
                self._run.modules.append(facts)
        return facts

    def called(self, module: nn.Module, site: Site | None) -> ModuleFacts:
        """Note a call of the module, and return its facts."""
        facts = self.of(module)
        facts.call_site, facts.called_in_training = site, module.training
        if torch.is_grad_enabled():
            facts.last_called = self._run.backward_passes
        if facts.calls is not None and len(facts.calls) < _MOST_EPOCHS:
            facts.calls.add(self._run.backward_passes)
        return facts

    def note_modes(self) -> None:
        """Note each module's mode during a backward pass, since its mode at the script's end says nothing."""
        for module, facts in self.table.items():
            if not facts.mode_is_known or module.training:
                facts.training, facts.mode_is_known = module.training, True

    def survey(self) -> None:
        """Bring every module's facts up to date, while the modules are still alive."""
        seen: set[int] = set()
        waiting = [module for module, _ in self.table.items()]
        for module in waiting:
            if id(module) not in seen:
                seen.add(id(module))
                waiting += self._survey(module)
        self.grown = False

    def _survey(self, module: nn.Module) -> list[nn.Module]:
        """Read one module's children, parameters and mentions of rules, and return the modules that it holds."""
        facts = self.of(module)
        facts.children, facts.leaves = [], []
        related = []
        if isinstance(module, nn.parallel.DistributedDataParallel) and facts.averages is None:
            facts.averages = Averaging(*averaging_of(module))
        for name, child in module.named_children():
            record = self.of(child)
            # A list made only to hand parameters to an optimizer is a poorer parent than a real one.
            if record.parent in (None, facts) or (
                record.parent and record.parent.container and not facts.container
            ):
                record.parent, record.attribute = facts, name
                facts.children.append(record)
            if not plain_path(f".{name}"):  # A wrapper goes by the name of its module.
                facts.name = record.name or facts.name
            related.append(child)
        for name, parameter in module.named_parameters(recurse=False):
            leaf = self._leaves.of(parameter)
            leaf.trainable = parameter.requires_grad
            if not leaf.trainable and not leaf.events["frozen"]:
                leaf.events.add("frozen")
            if leaf.owner is None or not leaf.owner.calls:
                leaf.owner, leaf.attribute = facts, name
            facts.leaves.append(self._leaves.enlist(leaf))
        if facts.whose != "torch":
            related += self._survey_attributes(module, facts)
            facts.mention = self._rules.mention(type(module).forward, module, in_hook=False)
        for hook in forward_hooks(module):
            facts.mention = self._rules.mention(hook, None, in_hook=True) or facts.mention
        return related

    def _survey_attributes(self, module: nn.Module, facts: ModuleFacts) -> list[nn.Module]:
        """Note the leaves that the module keeps without registering them, and return the modules that it so keeps."""
        kept = []
        for name, attribute in vars(module).items():
            if name in _BUILT_IN:
                continue
            for item in _contents(attribute, 2):
                if isinstance(item, nn.Module):
                    kept.append(item)
                tensors = item.parameters() if isinstance(item, nn.Module) else [item]
                for tensor in tensors:
                    if tensor.requires_grad and tensor.is_leaf:
                        leaf = self._leaves.of(tensor)
                        leaf.keeper, leaf.kept_as = facts, name
        return kept


def _contents(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, nn.Module | torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | set | dict):
        for item in list(value.values() if isinstance(value, dict) else value)[:1000]:
            yield from _contents(item, depth - 1)
