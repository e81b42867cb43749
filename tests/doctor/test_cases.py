"""Faults in many shapes, and correct scripts that look like them. The fair lines are model-labelled."""

import functools
import json
import runpy
from pathlib import Path

import pytest
import torch

from tests.doctor.running import alarms, examine, run_script

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.usefixtures("model_size")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_fault_is_named_once_at_a_fair_line(name):
    assert_is_named(name)


def assert_is_named(name):
    path, want = CASES / "broken" / f"{name}.py", EXPECTED[name]
    report, _ = examine(lambda: run_script(path), verify=want["needs_verify"])
    # The doctor sees the very same ops in a correct script, so it cannot do more than a note.
    (finding,) = report.findings if want.get("is_a_note") else alarms(report)
    assert finding.symptom in [want["symptom"], *want["also"]]
    assert finding.location.file == str(path)
    assert finding.location.line in want["lines"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cache-filled-during-evaluation", "compute it again in each step"),
        ("checkpoint-returns-a-dict", "flat tuple"),
        ("generator-detached-in-own-loss", "remove .detach()"),
        ("straight-through-starves-the-scale", "leave this straight-through estimator as it is"),
        ("gradients-never-assigned", "leaves .grad alone"),
        ("log-softmax-of-a-masked-row", "masked entirely"),
        ("parameter-generator-used-up", "read only once"),
        ("penalty-over-state-dict", "named_parameters()"),
        ("perturbation-rebound", "in place"),
        ("rounded-in-place", "x.round() - x"),
        ("softmax-over-one", "check its dim"),
        ("state-kept-on-the-class", "on ctx"),
        ("style-image-rebound", "the optimizer holds the tensor that this replaces"),
    ],
)
def test_the_hint_fits_the_case(name, words):
    path = CASES / "broken" / f"{name}.py"
    report, _ = examine(lambda: run_script(path), verify=EXPECTED[name]["needs_verify"])
    (finding,) = alarms(report)
    assert words in finding.hint


def test_a_constant_term_names_every_parameter_behind_it():
    report, _ = examine(lambda: run_script(CASES / "broken" / "penalty-over-state-dict.py"))
    (finding,) = alarms(report)
    assert finding.subjects == ["model.0.weight", "model.0.bias", "model.2.weight", "model.2.bias"]


def test_faults_at_the_same_line_of_two_files_are_two_findings(tmp_path):
    source = (
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.used, self.spare = nn.Linear(2, 2), nn.Linear(2, 2)\n"
        "    def forward(self, x):\n"
        "        return self.used(x)\n"
    )
    paths = [tmp_path / "encoder.py", tmp_path / "decoder.py"]
    for path in paths:
        path.write_text(source)

    def train():
        model = torch.nn.Sequential(*(runpy.run_path(str(path))["Net"]() for path in paths))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    report, _ = examine(train)
    assert [finding.location.file for finding in alarms(report)] == list(map(str, paths))


def outcome_of(path):
    return run_script(path), torch.get_rng_state().tolist()


unobserved_outcome = functools.cache(outcome_of)


@pytest.mark.usefixtures("model_size")
@pytest.mark.parametrize("path", sorted(CASES.glob("healthy/*.py")), ids=lambda path: path.stem)
def test_a_correct_script_raises_no_alarm_and_is_not_disturbed(path):
    expected, outcomes = unobserved_outcome(path), []
    report, error = examine(lambda: outcomes.append(outcome_of(path)), verify=True)
    assert error is None
    assert alarms(report) == []
    assert outcomes == [expected]


def test_a_script_that_is_edited_and_run_again_is_quoted_anew(tmp_path):
    path, source = tmp_path / "train.py", (CASES / "broken" / "backbone-under-no-grad.py").read_text()
    for blank_lines in (0, 3):
        path.write_text("\n" * blank_lines + source)
        (finding,) = alarms(examine(lambda: run_script(path))[0])
        assert finding.location.source.strip() == "with torch.no_grad():"
