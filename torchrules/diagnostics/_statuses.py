"""Exit statuses: the doctor's own, and the one that Python would have given the script."""

import enum
import os
import signal

from torchrules.diagnostics._model import Report, Severity, alarms


class ExitStatus(enum.IntEnum):
    CLEAN = 0
    ALARMS = 1
    WRONG_USAGE = 2
    SCRIPT_FAILED = 3
    DOCTOR_FAILED = 4


def doctor_status(report: Report, fail_on: Severity) -> ExitStatus:
    if report.failure:
        return ExitStatus.DOCTOR_FAILED
    if alarms(report.findings, fail_on):
        return ExitStatus.ALARMS
    return ExitStatus.SCRIPT_FAILED if report.script_exit else ExitStatus.CLEAN


def status_after(error: BaseException | None) -> int:
    """The status with which Python exits when `error` is not caught."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code & 0xFF if os.name == "posix" else error.code
        return int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return status_after_signal(signal.SIGINT)
    return int(error is not None)


def status_after_signal(number: int) -> int:
    """The status that a shell reports for a process that this signal ended."""
    return 128 + number
