from torchrules.diagnostics._findings._analysis.ancestry import ancestry
from torchrules.diagnostics._findings._analysis.escapes import Links
from torchrules.diagnostics._findings._analysis.history import History

__all__ = ["History", "Links", "ancestry"]
