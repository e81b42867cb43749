"""Each example asserts its own results."""

import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "prints"),
    [
        ("one_rule_however_called", "Tanh in forward mode"),
        ("function_by_reference", "SumOfByAutograd of sqrt: 0.5 everywhere"),
        ("own_matrix_type", "MyMat(m="),
        ("closures_and_attributes", "does not depend on `traj.initial_state`"),
        ("mutable_objects", "-1.92"),
        ("implicit_differentiation", "closure: the loss fell"),
    ],
)
def test_example(name, prints, capsys):
    torch.compiler.reset()
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert prints in capsys.readouterr().out
