"""What a cause writes its faults with, and how faults become findings."""

from torchrules.diagnostics._collections import group_by
from torchrules.diagnostics._writing.cause import Cause, Fault, Faults, Says, group_by_blame
from torchrules.diagnostics._writing.places import locate

__all__ = ["Cause", "Fault", "Faults", "Says", "group_by", "group_by_blame", "locate"]
