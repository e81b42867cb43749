"""Runs the `on_*.py` files beside this one on a GPU or on the stand-in, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.conftest import NEEDS_CUDA

FOLDER = Path(__file__).parent
NEEDS_STAND_IN = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="torch serves one kind of accelerator in a process"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions cannot register it from Python"),
]


@pytest.mark.parametrize(
    "kind", [pytest.param("cuda", marks=NEEDS_CUDA), pytest.param("sim", marks=NEEDS_STAND_IN)]
)
@pytest.mark.parametrize("path", sorted(FOLDER.glob("on_*.py")), ids=lambda path: path.stem)
def test_on_the_accelerator(path, kind):
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-ptests.device.accelerator", path]
    done = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
