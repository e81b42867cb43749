"""`with torchrules.doctor()`."""

import json

import pytest
import torch

import torchrules
from tests.cli.runner import CUT_CODE
from tests.reports.samples import broken_step
from torchrules.diagnostics import Finding, Report


def test_the_report_is_filled_when_the_block_ends(capsys):
    with torchrules.doctor() as report:
        broken_step()
    (finding,) = report.findings
    assert isinstance(report, Report) and isinstance(finding, Finding)
    assert (finding.code, report.backward_passes, report.script_exit) == (CUT_CODE, 1, 0)
    assert finding.location.line == broken_step.__code__.co_firstlineno + 3
    assert f"error[{CUT_CODE}]" in str(report)
    assert list(json.loads(report.render("json"))) == list(vars(report))
    assert capsys.readouterr() == ("", "")


def test_an_exception_passes_through():
    with pytest.raises(KeyError), torchrules.doctor() as report:
        broken_step()
        raise KeyError
    assert (len(report.findings), report.script_exit) == (1, 1)


def test_blocks_nest_with_their_own_options():
    with torchrules.doctor() as outer, torchrules.doctor(ignore=[CUT_CODE]) as inner:
        broken_step()
    assert (len(outer.findings), inner.findings) == (1, [])


@pytest.mark.parametrize("options", [{"ignore": ["no-such-code"]}, {"trace": "everything"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"doctor\(\)"), torchrules.doctor(**options):
        pass


@pytest.mark.parametrize(
    ("ending", "status"), [(SystemExit(0), 0), (SystemExit(7), 7), (KeyboardInterrupt(), 130)]
)
def test_script_exit_is_the_status_python_would_give(ending, status):
    with pytest.raises(type(ending)), torchrules.doctor() as report:
        raise ending
    assert report.script_exit == status


@pytest.mark.parametrize(
    ("clears", "severity"), [("nothing", "note"), ("model", "note"), ("optimizer", "error")]
)
def test_an_optimizer_may_step_after_the_block_unless_its_gradients_are_thrown_away(clears, severity):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torchrules.doctor() as report:
        for _ in range(4):
            if clears != "nothing":
                (model if clears == "model" else optimizer).zero_grad()
            model(torch.randn(4)).square().sum().backward()
    assert [(each.code, each.severity) for each in report.findings] == [("optimizer-idle", severity)]
