"""Each way of installing gives a working doctor, `explain` and plugin, outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE_ONLY = ["--no-deps", "--no-build-isolation", "--no-compile"]

TEST = """
import pathlib, torch, torchrules

class Round(torchrules.Rule):
    def forward(x):
        return x.round()
    def partials():
        return 1

def test_plugin(rules):
    assert pathlib.Path(torchrules.__file__).parents[1].name == "site"
    Round.apply(torch.ones((), requires_grad=True)).backward()
    assert rules.count(Round, "vjp") == 1
    with torchrules.doctor() as report:
        Round.forward(torch.ones((), requires_grad=True)).backward()
    assert "forward-called-directly" in report.render("html")
"""


def source_of(kind, folder):
    if kind == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        return f"git+{ROOT.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", folder], cwd=ROOT, check=True
    )
    return next(folder.iterdir())


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(kind, tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *PACKAGE_ONLY]
    subprocess.run([*pip, "--target", site, source_of(kind, tmp_path / "dist")], check=True)
    assert (site / "torchrules/py.typed").exists()

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    command = next(site.glob("bin/torchrules*"))
    assert "detach" in run(command, "explain", "detached").stdout
    done = run(command, "doctor", "--format", "json", ROOT / "diagnostics/detached/broken.py")
    assert (done.returncode, json.loads(done.stderr)["findings"][0]["code"]) == (1, "detached")
    (tmp_path / "test_installed.py").write_text(TEST)
    done = run(sys.executable, "-m", "pytest", "-q", "test_installed.py")
    assert done.returncode == 0, done.stdout
