"""Where grad mode was turned off."""

from types import FrameType

import torch

from torchrules._torch.tap_points import GRAD_MODE_DECORATOR
from torchrules.diagnostics._record.facts import GradSwitch
from torchrules.diagnostics._record.sites import code_of, nearest_user_site, site_at, variables_of, whose_file

_GRAD_MODE_FILE = torch.autograd.grad_mode.__file__


def describe_switch(caller: FrameType, *, inference: bool, in_libraries: bool) -> GradSwitch | None:
    switch = GradSwitch(None, "inference_mode" if inference else "set_grad_enabled")
    if caller.f_code.co_filename == _GRAD_MODE_FILE and caller.f_back is not None:
        switch.kind, caller = "no_grad", caller.f_back
    if not in_libraries and whose_file(caller.f_code.co_filename) != "user":
        return None
    switch.site = nearest_user_site(caller)
    if caller.f_code.co_name == GRAD_MODE_DECORATOR:
        with variables_of(caller) as variables:
            decorated = code_of(variables.get("func"))
        if decorated is not None and whose_file(decorated.co_filename) in ("user", "library"):
            switch.decorated = site_at(decorated, decorated.co_firstlineno)
    return switch
