"""Notices a `forward` that was called as a plain function, by whatever alias, from the frames of its ops."""

from dataclasses import dataclass
from types import FrameType

import torch

from torchrules._torch.containers import MODULE_CALLERS
from torchrules._torch.op_mode import STAND_IN
from torchrules._torch.patch_points import forward_hooks
from torchrules.diagnostics._record.facts import Bypass
from torchrules.diagnostics._record.inventory.modules import Modules
from torchrules.diagnostics._record.inventory.rule_book import RuleBook
from torchrules.diagnostics._record.sites import (
    KnownCaller,
    first_frame_from,
    is_users,
    nearest_user_site,
    stack_from,
    variables_of,
    whose_file,
)

#: The frames by which the patch on a fused module calls its `forward`.
_RELAYS = ("around", "patched")


@dataclass(eq=False)
class DirectCalls:
    _rules: RuleBook
    _modules: Modules

    def inspect(self, frame: FrameType | None, known: KnownCaller | None) -> Bypass | None:
        """Note each module's `forward` that was called directly above this frame, and return a rule's, if there is one.

        The search goes outwards for as long as the user's code goes on without a break.
        """
        in_user_code = False
        while frame is not None:
            if known and frame is known.frame and not in_user_code:
                return known.bypass
            code, caller = frame.f_code, frame.f_back
            is_own_code = is_users(frame) and code.co_name != STAND_IN
            in_user_code = in_user_code or is_own_code
            if code.co_name == "forward" and caller is not None and not _is_module_call(caller):
                if whose_file(caller.f_code.co_filename) == "ours" and caller.f_code.co_name not in _RELAYS:
                    return None
                rule = self._rules.with_forward(code)
                if rule is not None:
                    return Bypass(rule, stack_from(caller))
                self._note_module(frame, caller)
            elif in_user_code and not is_own_code:
                break
            frame = caller
        return None

    def _note_module(self, frame: FrameType, caller: FrameType) -> None:
        if not frame.f_code.co_argcount or "super" in caller.f_code.co_names:
            return
        with variables_of(frame) as variables:
            module = variables.get(frame.f_code.co_varnames[0])
        if isinstance(module, torch.nn.Module):
            site, has_hooks = nearest_user_site(caller), bool(forward_hooks(module))
            self._modules.of(module).events.add("forward called", site=site, detail=has_hooks)


def _is_module_call(caller: FrameType) -> bool:
    """Whether this caller of a `forward` is `Module.__call__`, perhaps through the patch on a fused module."""
    if caller.f_code.co_name in _RELAYS:
        caller = first_frame_from(caller) or caller
    return caller.f_code.co_name in MODULE_CALLERS
