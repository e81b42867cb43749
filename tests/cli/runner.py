"""Running the command in a process of its own, forked from one that has already imported torch."""

import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "COLUMNS": "100"}

MODEL = """\
import torch

class Net(torch.nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.first, self.second, self.cut = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1), cut

    def forward(self, x):
        hidden = self.first(x)
        if self.cut:
            hidden = torch.tensor(hidden.tolist())
        return self.second(hidden)

def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 3)).square().sum().backward()
        optimizer.step()

"""
CUT_LINE = 11
CUT_CODE = "left-through-python"
HEALTHY = MODEL + "model = Net(cut=False)\ntrain(model)\n"
BROKEN = MODEL + "model = Net(cut=True)\ntrain(model)\n"


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str


def write(name, *parts):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return name


def read_report(name="report.json"):
    return json.loads(Path(name).read_text())


def wait_for(name, seconds=60):
    deadline = time.monotonic() + seconds
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never appeared"
        time.sleep(0.02)


def python(*arguments, stdin="", **variables):
    """A new interpreter."""
    done = subprocess.run(
        [sys.executable, *arguments],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env={**os.environ, **ENVIRONMENT, **variables},
        timeout=120,
    )
    return Result(done.returncode, done.stdout, done.stderr)


class Running:
    def __init__(self, *arguments, stdin="", terminal=None, spawn_forks=False, **variables):
        """With `spawn_forks`, the script's `mp.spawn` forks, so that its ranks need not import torch again."""
        self._streams = tempfile.TemporaryDirectory()
        Path(self._streams.name, "stdin").write_text(stdin)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torchrules.diagnostics._session", "pytest"])
        variables = {**ENVIRONMENT, **variables}
        self.process = context.Process(
            target=_main, args=(arguments, self._streams.name, terminal, spawn_forks, variables)
        )
        self.process.start()

    def wait(self):
        self.process.join(120)
        self.process.kill()
        with self._streams as folder:
            output = [Path(folder, name).read_text("utf-8") for name in ("stdout", "stderr")]
        return Result(self.process.exitcode, *output)


def torchrules(*arguments, **options):
    return Running(*arguments, **options).wait()


def doctor(*arguments, **options):
    """The finished command and its JSON report."""
    result = torchrules("doctor", "--output", "report.json", *arguments, **options)
    return result, read_report()


def _main(arguments, folder, terminal, spawn_forks, variables):
    from torchrules._cli import main

    if spawn_forks:
        launcher = sys.modules["torch.multiprocessing"]
        launcher.spawn = functools.partial(launcher.start_processes, start_method="fork")
    os.environ.update(variables)
    tempfile.tempdir = None  # Forget the one that the parent chose.
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_RDWR | os.O_CREAT), fd)
        if terminal and fd:
            os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), fd)
        setattr(sys, name, os.fdopen(fd, "w" if fd else "r", encoding="utf-8", closefd=False))
    sys.path.insert(0, os.getcwd())
    sys.exit(main(arguments))
