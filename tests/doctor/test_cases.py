"""Faults in many shapes, and correct scripts that look like them. The fair lines are model-labelled."""

import json
from pathlib import Path

import pytest
import torch

from tests.doctor.running import alarms, examine, run_script

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_fault_is_named_once_at_a_fair_line(name):
    path, want = CASES / "broken" / f"{name}.py", EXPECTED[name]
    report, _ = examine(lambda: run_script(path), verify=want["needs_verify"])
    (finding,) = alarms(report)
    assert finding.symptom in [want["symptom"], *want["also"]]
    assert finding.location.file == str(path)
    assert finding.location.line in want["lines"]


@pytest.mark.parametrize("path", sorted(CASES.glob("healthy/*.py")), ids=lambda path: path.stem)
def test_a_correct_script_raises_no_alarm_and_is_not_disturbed(path):
    outcomes = []

    def run():
        outcomes.append((run_script(path), torch.get_rng_state().tolist()))

    run()
    report, error = examine(run, verify=True)
    assert error is None
    assert alarms(report) == []
    assert outcomes[0] == outcomes[1]
