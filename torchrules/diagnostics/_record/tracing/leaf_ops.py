"""The ops that make a leaf, or touch its gradient instead of its values."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from torchrules._torch import functorch
from torchrules._torch.frames import never_compile
from torchrules._torch.patch_points import PARAMETER_COPIER
from torchrules.diagnostics._record.facts import Hook
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.patches.listener import Finish
from torchrules.diagnostics._record.sites import (
    frames_from,
    is_users,
    nearest_user_site,
    site_of,
    sites_of,
    stack_from,
    variables_of,
)
from torchrules.diagnostics._record.stacks import Stack, user_site
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.variables import variable_name


class LeafOps:
    """Records the ops named in `handlers`. Each handler takes the arguments and the caller."""

    def __init__(self, inventory: Inventory, values: Provenance) -> None:
        self._run, self._leaves, self._journal = inventory.run, inventory.leaves, inventory.journal
        self._values = values
        self.handlers: dict[str, Callable[..., Finish | None]] = {
            "grad": self._read_grad,
            "grad=": self._set_grad,
            "register_hook": self._register_hook,
            "requires_grad_": self._set_requires_grad,
            "requires_grad=": self._set_requires_grad,
        }

    def wrapped(self, source: Any, tensor: Tensor, *, traced: bool) -> None:
        """Record that `nn.Parameter(source)` or `Variable(source)` made `tensor`."""
        values, is_parameter = self._values, isinstance(tensor, torch.nn.Parameter)
        frames = frames_from(sys._getframe())
        op, stack = "Parameter" if is_parameter else "Variable", sites_of(frames)
        if copier := next((frame for frame in frames if frame.f_code is PARAMETER_COPIER), None):
            with variables_of(copier) as variables:
                op, source = "__deepcopy__", variables["self"]
        parent = values.of(source) if traced and isinstance(source, Tensor) else None
        parents, site = () if parent is None else (parent,), user_site(stack)
        if is_parameter or tensor.requires_grad:
            leaf = self._leaves.of(tensor, stack)
            leaf.born_in = values.here.module
            if _is_loading(stack):
                leaf.events.add("loaded")
            if traced:
                values.new_leaf(tensor, op, site, parents, stack).foreign = None if parents else "data"
        elif parents:
            value = values.new(op, site, parents, False)
            value.stack = stack
            values.assign(tensor, value)

    def _read_grad(self, args: tuple[Any, ...], caller: FrameType) -> Finish | None:
        """Note the user's read of `.grad`, and give the gradient a value so that its uses can be followed."""
        tensor = args[0]
        if not is_users(caller) or not tensor.requires_grad:
            return None
        source = self._values.of(tensor)
        if source is None:
            return None

        def finish(gradient: Tensor | None) -> None:
            leaf, site = source.leaf, site_of(caller)
            if not tensor.is_leaf:
                if gradient is None and not tensor.retains_grad and self._run.backward_passes > source.epoch:
                    self._run.non_leaf_reads.setdefault(site, (source, variable_name([tensor], [caller])))
            elif leaf is not None and gradient is None:
                if self._run.backward_passes:
                    self._leaves.enlist(leaf).events.add("no grad to read")
            elif leaf is not None and gradient is not None:
                leaf.events.add("grad read")
                if not gradient.requires_grad:
                    value = self._values.new("grad", site, (), False)
                    value.gradient_of, value.live, value.stack = leaf, True, stack_from(caller)
                    self._values.assign(gradient, value)

        return finish

    def _set_grad(self, args: tuple[Any, ...], caller: FrameType) -> None:
        leaf = self._leaves.table.get(args[0])
        if leaf is not None and (len(args) < 2 or args[1] is None):
            by_hand = is_users(caller)
            leaf.events.add("grad cleared", self._run.backward_passes, nearest_user_site(caller), by_hand)
        elif leaf is not None and (value := self._values.known(args[1])) and value.gradient_of:
            self._journal.note_source(value.gradient_of, leaf)

    def _register_hook(self, args: tuple[Any, ...], caller: FrameType) -> None:
        value = self._values.of(args[0])
        if value is not None:
            value.hook = nearest_user_site(caller)
            if value.leaf is not None:
                value.leaf.events.add("hooked", site=value.hook)
            elif value.hook and value.tracked and site_of(caller).whose == "user" and not functorch.depth():
                hook = self._run.hooks.setdefault(value.hook, Hook(value, self._run.backward_passes))
                if not hook.fired:
                    args[0].register_hook(_marking_hook(hook))

    def _set_requires_grad(self, args: tuple[Any, ...], caller: FrameType) -> Finish | None:
        """Note a leaf that is frozen, or a tensor that becomes a new leaf."""
        tensor = args[0]
        if tensor.requires_grad:
            if len(args) > 1 and not args[1] and (leaf := self._leaves.table.get(tensor)):
                leaf.events.add("frozen", site=nearest_user_site(caller))
            return None
        before = self._values.known(tensor)

        def finish(_: Any) -> None:
            if tensor.requires_grad:
                parents = () if before is None else before.parents if before.leaf else (before,)
                value = self._values.new_leaf(
                    tensor, "requires_grad_", nearest_user_site(caller), parents, stack_from(caller)
                )
                value.foreign = "data" if before is None else None

        return finish


def _marking_hook(hook: Hook) -> Any:
    """A hook that marks `hook` as fired. It runs whenever the script's own does, traced or not."""

    def note(gradient: Tensor | None) -> None:
        hook.fired = hook.fired or gradient is not None

    return unserializable_hook(never_compile(note))


def _is_loading(stack: Stack) -> bool:
    """Whether a parameter is made by torch's loaders, or by a library outside any constructor or copy."""
    names = {site.code.co_name for site in stack if site.whose == "torch"}
    maker = next((site.whose for site in stack if site.whose != "torch"), None)
    return not names.isdisjoint(("load", "load_state_dict")) or (
        maker == "library" and not any(site.code.co_name in ("__init__", "__deepcopy__") for site in stack)
    )
