"""The doctor, for use in code: `with doctor() as report:`, then `report.findings`."""

from torchrules.diagnostics._block import Report, doctor
from torchrules.diagnostics._model import Finding

__all__ = ["Finding", "Report", "doctor"]
