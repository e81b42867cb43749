import random
import subprocess
import sys

import pytest
import torch

from tests.conftest import NEEDS_CUDA
from tests.doctor.catalogue import CATALOGUE, PAGE, ROOT, examine_example, needs_ranks, page_text, report_text
from torchrules.diagnostics import _findings, _session
from torchrules.diagnostics._findings import CODES

REWRITE = "if the change is meant, run `python -m tests.doctor.catalogue`"


def test_every_code_has_a_folder_and_every_folder_a_code():
    assert {folder.name for folder in CATALOGUE.iterdir() if folder.is_dir()} == set(CODES)


@pytest.fixture
def in_any_order(monkeypatch):
    """Diagnose each run again with the causes shuffled. A difference makes the session fail."""
    shuffled = dict(random.Random(0).sample(list(CODES.items()), len(CODES)))

    def diagnose_twice(analysis):
        findings = _findings.diagnose(analysis)
        with monkeypatch.context() as patched:
            patched.setattr(_findings, "CODES", shuffled)
            assert _findings.diagnose(_findings.analyse(analysis.run)) == findings
        return findings

    monkeypatch.setattr(_session, "diagnose", diagnose_twice)


@pytest.mark.usefixtures("in_any_order")
@pytest.mark.parametrize("code", CODES)
def test_the_broken_script_gives_its_finding_alone(code):
    report, _ = examine_example(code, "broken")
    assert [finding.code for finding in report.findings] == [code]
    assert report_text(report) == (CATALOGUE / code / "report.txt").read_text(), REWRITE


@pytest.mark.parametrize("code", CODES)
def test_the_fixed_script_is_clean(code):
    report, error = examine_example(code, "fixed")
    assert error is None
    assert report.findings == []


@NEEDS_CUDA
@pytest.mark.parametrize("kind", ["broken", "fixed"])
@pytest.mark.parametrize("code", [code for code in CODES if not needs_ranks(code)])
def test_cuda_gives_the_same_findings(code, kind):
    def summary():
        findings = examine_example(code, kind)[0].findings
        return [(each.code, each.severity, each.subjects, each.location) for each in findings]

    on_cpu = summary()
    with torch.device("cuda"):
        assert summary() == on_cpu


def test_the_page_is_current():
    assert PAGE.read_text() == page_text(), REWRITE


def test_explanations_need_no_torch():
    check = "import sys, torchrules.diagnostics._findings; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_no_cause_imports_another():
    paths = list((ROOT / "torchrules/diagnostics/_findings").glob("[a-z]*.py"))
    assert len(paths) == len(CODES)
    assert [path.name for path in paths if "._findings" in path.read_text()] == []
