"""Runs scripts and functions under a session, in this process."""

import contextlib
import io
import json
import runpy
import sys
import warnings

import torch

from tests.cli.runner import Running
from tests.conftest import LOOPBACK
from torchrules.diagnostics._model import Finding, Location, Report
from torchrules.diagnostics._session import Session


def examine(run, **options):
    """The report on `run()`, and the exception that ended it."""
    session, error = Session(**options), None
    session.start()
    try:
        run()
    except BaseException as raised:
        error = raised
    finally:
        torch.set_grad_enabled(True)
    report = session.stop(error)
    assert report.failure is None, report.failure
    return report, error


def examine_on_one_rank(run, **options):
    """What `examine` gives, inside a process group that holds this process alone."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        return examine(run, **options)
    finally:
        torch.distributed.destroy_process_group()


def examine_processes(path):
    """The merged report on a script that calls `mp.spawn`. Only its findings are read."""
    done = Running(
        "doctor", "--format", "json", "--output", "-", str(path), spawn_forks=True, **LOOPBACK
    ).wait()
    assert "{" in done.stdout, done
    report = json.loads(done.stdout[done.stdout.index("{") :])  # In torch 2.10 gloo prints a greeting first.
    assert (report["failure"], report["script_exit"]) == (None, 0), done.stderr
    findings = [Finding(**each) for each in report["findings"]]
    for finding in findings:
        finding.location = finding.location and Location(**finding.location)
        finding.related = [Location(**place) for place in finding.related]
    return Report(findings=findings)


def run_script(path):
    """What it prints."""
    if "torch._dynamo" in sys.modules and "compile" in path.read_text():
        torch.compiler.reset()
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def codes(report):
    return [finding.code for finding in alarms(report)]
