"""`with torchrules.doctor()`, in code and in a notebook."""

import json

import pytest
import torch
from jupyter_client.manager import start_new_kernel

import torchrules
from tests.cli.runner import CUT_CODE, CUT_LINE, MODEL
from torchrules.diagnostics import Finding, Report


def broken_step():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[1](torch.tensor(model[0](torch.ones(2)).tolist())).backward()
    optimizer.step()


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


def test_in_a_real_kernel(tmp_path):
    manager, client = start_new_kernel(cwd=tmp_path)

    def run(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)["content"]
        return reply, [message["content"]["data"] for message in messages if "data" in message["content"]]

    try:
        run(MODEL)
        _, (shown,) = run("import torchrules\nwith torchrules.doctor() as report:\n    train(Net(cut=True))")
        assert f"--> In[1]:{CUT_LINE}" in shown["text/plain"] and f"In[1]:{CUT_LINE}" in shown["text/html"]

        run("%load_ext torchrules")
        _, (shown, value) = run(f"%%doctor --trace all\n\n{MODEL}model = Net(cut=True)\ntrain(model)\n6 * 7")
        assert f"--> In[4]:{CUT_LINE + 2}" in shown["text/plain"] and value["text/plain"] == "42"

        reply, (shown,) = run(f"%%doctor --ignore {CUT_CODE}\ntrain(model)\n1 / 0")
        assert reply["ename"] == "ZeroDivisionError" and "no errors or warnings" in shown["text/plain"]
        assert run("%%doctor --verfy\npass")[0]["ename"] == "UsageError"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("ending", "status"), [(SystemExit(0), 0), (SystemExit(7), 7), (KeyboardInterrupt(), 130)]
)
def test_script_exit_is_the_status_python_would_give(ending, status):
    with pytest.raises(type(ending)), torchrules.doctor() as report:
        raise ending
    assert report.script_exit == status
