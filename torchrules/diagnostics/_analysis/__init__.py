"""Works out what the recorded facts mean, for any cause to use. Nothing here words a finding."""

from torchrules.diagnostics._analysis.analysis import Analysis, Question
from torchrules.diagnostics._analysis.cuts import Blame, Cut, CutSearch
from torchrules.diagnostics._analysis.severity import Effect, Sign

__all__ = ["Analysis", "Blame", "Cut", "CutSearch", "Effect", "Question", "Sign"]
