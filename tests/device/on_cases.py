"""The broken and the healthy cases get the CPU's verdicts on a device."""

import pytest
import torch

from tests.device.accelerator import DEVICE
from tests.doctor.running import alarms, examine, run_script
from tests.doctor.test_cases import CASES, EXPECTED, assert_is_named

#: These do not run on the stand-in as they do on the CPU: they call `.numpy()`, or need a kernel that it lacks.
CANNOT_RUN = {
    *("jacobian-through-numpy-backward", "numpy-in-backward-differentiated", "numpy-slice-assignment"),
    *("numpy-under-vmap", "per-sample-term-detached", "scipy-filter", "bandwidth-from-the-median"),
    *("gaussian-policy-gradient", "lazy-tied-sparse-and-parametrized", "learned-initial-state"),
    *("truncated-recurrence", "fused-evaluation-skips-quantiser"),
}


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in CANNOT_RUN])
def test_a_fault(name):
    with torch.device(DEVICE):
        assert_is_named(name)


@pytest.mark.parametrize("name", sorted({path.stem for path in CASES.glob("healthy/*.py")} - CANNOT_RUN))
def test_a_correct_script(name):
    with torch.device(DEVICE):
        report, error = examine(lambda: run_script(CASES / "healthy" / f"{name}.py"))
    assert (error, alarms(report)) == (None, [])
