"""A short, seeded run of the fuzzer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("seed", "count", "traced"), [(0, 200, 0), (1, 18, 0.4)])
def test_random_programs_are_right_or_refused(seed, count, traced):
    command = [
        sys.executable,
        "-m",
        "tests.rule.fuzz",
        str(seed),
        str(count),
        f"--traced={traced}",
        "--shrink=0",
    ]
    said = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    totals = re.search(r"(\d+) right, \d+ refused, (\d+) raw errors, (\d+) wrong$", said.stdout)
    assert totals, said.stderr
    right, raw, wrong = map(int, totals.groups())
    assert (raw, wrong) == (0, 0) and right > count / 2, said.stdout
