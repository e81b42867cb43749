"""Describes the exception that ended the script, from its traceback."""

import traceback
from types import FrameType

import torch

from torchrules._torch.autograd_graph import function_of, written_function
from torchrules._torch.op_mode import STAND_IN
from torchrules._torch.patch_points import TRANSFORM_FILES
from torchrules.diagnostics._record.facts import Crash
from torchrules.diagnostics._record.inventory.rule_book import RuleBook
from torchrules.diagnostics._record.patches import functions
from torchrules.diagnostics._record.sites import site_at, whose_file

_APPLY_FILES = (torch.autograd.function.__file__, functions.__file__)


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames of an exception's traceback, outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def describe_crash(error: BaseException, rules: RuleBook) -> Crash:
    """The exception's stack, and the Function in whose method it was raised."""
    sites = []
    crash = Crash(type(error), str(error), ())
    entry = error.__traceback__
    while entry is not None:
        frame, code = entry.tb_frame, entry.tb_frame.f_code
        if whose_file(code.co_filename) != "ours" and code.co_name != STAND_IN:
            sites.append(site_at(code, entry.tb_lineno, entry.tb_lasti))
        path = code.co_filename.replace("\\", "/")
        crash.under_transform |= any(part in path for part in TRANSFORM_FILES)
        if code.co_filename in _APPLY_FILES and code.co_name.startswith("apply"):
            owner = frame.f_locals.get(code.co_varnames[0])
            cls = written_function(owner) if isinstance(owner, type) else function_of(owner)
            if cls is not None:
                crash.rule = rules.of(cls)
                crash.method = (
                    "apply" if isinstance(owner, type) else "jvp" if "jvp" in code.co_name else "backward"
                )
        entry = entry.tb_next
    crash.stack = tuple(reversed(sites))
    return crash
