"""The catalogue gives the CPU's reports on a device."""

import re

import pytest
import torch

from tests.device.accelerator import DEVICE
from tests.doctor.catalogue import CATALOGUE, examine_example, needs_ranks, report_text
from torchrules.diagnostics._findings import CODES

ONE_PROCESS = [code for code in CODES if not needs_ranks(code)]


def without_figures(text):
    """Slopes and sizes depend on the order of the random draws."""
    return re.sub(r"= along one direction.*", "", text)


@pytest.mark.parametrize("code", ONE_PROCESS)
def test_the_broken_script(code):
    with torch.device(DEVICE):
        report, _ = examine_example(code, "broken")
    assert without_figures(report_text(report)) == without_figures(
        (CATALOGUE / code / "report.txt").read_text()
    )


@pytest.mark.parametrize("code", ONE_PROCESS)
def test_the_fixed_script(code):
    with torch.device(DEVICE):
        report, error = examine_example(code, "fixed")
    assert (error, report.findings) == (None, [])
