"""The exit status and the last line say what was found, and what was not checked."""

import json
from pathlib import Path

import pytest

from tests.cli.runner import BROKEN, CUT_LINE, HEALTHY, MODEL, doctor, torchrules, write

WARNING = HEALTHY.replace("train(model)", "model.spare = torch.nn.Linear(1, 1)\ntrain(model)")
NOTE = BROKEN.replace("torch.tensor(hidden.tolist())", "hidden.detach()").replace(
    "train(model)", "model.first.eval()\ntrain(model)"
)
FUNCTION = """
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(2 * x.detach().numpy())
        @staticmethod
        def backward(ctx, grad):
            return 2 * grad
    Double.apply(torch.ones(2, requires_grad=True)).sum().backward()
"""


@pytest.mark.parametrize(
    ("least", "statuses"), [("note", [0, 1, 1, 1]), ("warning", [0, 0, 1, 1]), ("error", [0, 0, 0, 1])]
)
def test_fail_on(least, statuses):
    scripts = [write(f"{at}.py", text) for at, text in enumerate([HEALTHY, NOTE, WARNING, BROKEN])]
    assert [doctor("--fail-on", least, script)[0].status for script in scripts] == statuses


def test_fail_on_in_the_configuration_yields_to_the_option_and_to_a_crash():
    write("pyproject.toml", '[tool.torchrules]\nfail-on = "error"\n')
    assert doctor(write("a.py", WARNING))[0].status == 0
    assert doctor("--fail-on", "warning", "a.py")[0].status == 1
    assert doctor(write("b.py", WARNING, "1 / 0"))[0].status == 3


@pytest.mark.parametrize("source", ["torch", "no/such/folder"])
def test_a_source_that_cannot_be_one_is_refused(source):
    result = torchrules("doctor", "--source", source, write("a.py", HEALTHY))
    assert result.status == 2 and repr(source) in result.stderr


@pytest.mark.parametrize("source", [[], ["--source", "my-kit"], ["--source", "site-packages/my_kit"]])
def test_a_source_moves_the_location_into_the_package(source):
    write("site-packages/my_kit/__init__.py", MODEL)
    write(
        "a.py",
        "import sys; sys.path.append(sys.path[0] + '/site-packages')\nfrom my_kit import *\ntrain(Net(True))",
    )
    (finding,) = doctor(*source, "a.py")[1]["findings"]
    inner = finding["location"] if source else finding["related"][0]
    assert (inner["file"], inner["line"]) == ("site-packages/my_kit/__init__.py", CUT_LINE)


def test_a_backward_that_nobody_tested_is_owned_up_to():
    result, report = doctor(write("a.py", HEALTHY, FUNCTION))
    assert (result.status, len(report["unseen"])) == (0, 1)
    assert "Double" in report["unseen"][0] and "--verify" in report["unseen"][0]
    assert "not checked" in torchrules("doctor", "a.py").stderr.splitlines()[-1]
    assert doctor("--verify", "a.py")[1]["unseen"] == []


@pytest.mark.parametrize(("ending", "is_successful"), [("", True), ("import absent_package", False)])
def test_a_crashed_script_is_no_successful_sarif_run(ending, is_successful):
    torchrules("doctor", "--output", "a.sarif", write("a.py", HEALTHY, ending))
    (invocation,) = json.loads(Path("a.sarif").read_text())["runs"][0]["invocations"]
    assert invocation["executionSuccessful"] is is_successful
    assert len(invocation["toolExecutionNotifications"]) == (not is_successful)


@pytest.mark.parametrize("edited", ["a.py", "early.py", "late.py"])
def test_source_is_quoted_as_it_was_when_it_ran(edited):
    edit = f"import pathlib\nfile = pathlib.Path({edited!r})\nfile.write_text('# new\\n' * 3 + file.read_text())\n"
    write("early.py", MODEL), write("late.py", MODEL)
    imports = {
        "a.py": MODEL,
        "early.py": "from early import *\n",
        "late.py": "import torch\nfrom late import *\n",
    }
    (finding,) = doctor(write("a.py", imports[edited], edit, "train(Net(True))"))[1]["findings"]
    place = finding["location"]
    assert place["source"][place["column"] - 1 : place["end_column"] - 1] == "hidden.tolist()"


def test_a_very_long_expression():
    script = write("a.py", BROKEN.replace("hidden.tolist()", "hidden.tolist()" + " + []" * 900))
    result, report = doctor(script)
    assert (result.status, report["findings"][0]["location"]["line"]) == (1, CUT_LINE)


@pytest.mark.parametrize("length", [3_000, 30_000])
def test_a_deep_graph_on_a_small_stack(length):
    script = f"""
        import threading, torch
        def job():
            w = torch.ones(2, requires_grad=True)
            for _ in range(2):
                y = w
                for step in range({length}):
                    y = y + 0.001 * y.sin() if step % 50 == 0 else y * 1.0
                    kept = y if step < {length} * 0.9 else kept
                y.sum().backward()
                del y, kept
            print("done")
        threading.stack_size(256 * 1024)
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()
    """
    result = torchrules("doctor", write("a.py", script))
    assert (result.status, result.stdout) == (0, "done\n")
