"""A short, seeded run of the fuzzer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def count_right(seed, count, *options):
    """How many programs were right. None may be wrong, or fail with a raw error."""
    command = [sys.executable, "-m", "tests.rule.fuzz", str(seed), str(count), "--shrink=0", *options]
    said = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    totals = re.search(r"(\d+) right, \d+ refused, (\d+) raw errors, (\d+) wrong$", said.stdout)
    assert totals, said.stderr
    right, raw, wrong = map(int, totals.groups())
    assert (raw, wrong) == (0, 0), said.stdout
    return right


@pytest.mark.parametrize(("seed", "count", "traced"), [(0, 200, 0), (1, 12, 0.4)])
def test_random_programs_are_right_or_refused(seed, count, traced):
    assert count_right(seed, count, f"--traced={traced}", "--nested=1") > count / 2


def test_so_are_higher_derivatives_in_compiled_code():
    # Many of the rules keep a residual or are opaque, and so have none.
    assert count_right(2, 9, "--traced=0.6") >= 3
