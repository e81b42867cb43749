"""The examples of kernels, collectives and deployment. Each asserts its own results."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.conftest import IS_OLDEST_TORCH, LOOPBACK

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed_by(script):
    environment = {**os.environ, **LOOPBACK}
    done = subprocess.run(
        [sys.executable, EXAMPLES / script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "prints"),
    [
        ("linear_cross_entropy", "has the gradients of linear + cross_entropy"),
        ("rms_norm_and_rope", "Rope passed in backward, vmap, jvp, hessian"),
    ],
)
def test_a_kernel(name, prints, capsys):
    torch.compiler.reset()
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert prints in capsys.readouterr().out


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.skipif(IS_OLDEST_TORCH, reason="torch cannot trace an in-place collective")
def test_tensor_parallel():
    assert printed_by("tensor_parallel.py").count("matches one process") == 2


def test_the_digits_network_is_as_accurate_in_onnxruntime():
    for package in ("onnxruntime", "onnxscript", "sklearn"):
        pytest.importorskip(package)
    ours, theirs = map(float, re.findall(r"([\d.]+)%", printed_by("digits/deploy.py")))
    assert ours == theirs > 90
