"""One file a cause: its check, its message and its documentation. Nothing here imports torch or knows a format."""

import importlib
import pkgutil
from collections.abc import Mapping

from torchrules.diagnostics._analysis import Analysis, Question
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RunFacts
from torchrules.diagnostics._writing import Cause, cut_faults
from torchrules.diagnostics._writing.resolver import resolve

_FILES = sorted(each.name for each in pkgutil.iter_modules(__path__))
_CAUSES: list[Cause] = [importlib.import_module(f"{__name__}.{name}").CAUSE for name in _FILES]
CODES: Mapping[str, Cause] = {cause.code: cause for cause in _CAUSES}


def analyse(run: RunFacts, question: Question | None = None) -> Analysis:
    return Analysis(run, question or Question(), lambda cut: cut_faults.recognise(cut, CODES.values())[1])


def diagnose(analysis: Analysis) -> list[Finding]:
    """The run's findings, the gravest first."""
    checked = [(cause, fault) for cause in CODES.values() if cause.check for fault in cause.check(analysis)]
    return resolve([*cut_faults.of_cuts(analysis, CODES.values()), *checked], analysis)
