"""How long torch.compile takes on a model with a rule in each of 12 layers, with an empty and a filled disk cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.contenders import Classic, SoftplusVjp
from benchmarks.timing import Row, print_table

ACTIVATIONS = {"rule": SoftplusVjp.apply, "classic Function": Classic.apply}
ROUNDS = 3


def first_step(activation):
    """The seconds that the first forward and backward take, in which both are compiled."""
    layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(12))

    @torch.compile(fullgraph=True)
    def model(x):
        for layer in layers:
            x = activation(layer(x))
        return x

    start = time.perf_counter()
    model(torch.randn(32, 64)).sum().backward()
    return time.perf_counter() - start


def in_a_new_process(name, cache):
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.compiling", name]
    return float(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))


def main():
    seconds = {state: {name: [] for name in ACTIVATIONS} for state in ("cold", "warm")}
    for _ in range(ROUNDS):
        for name in ACTIVATIONS:
            with tempfile.TemporaryDirectory() as cache:
                for by_name in seconds.values():
                    by_name[name].append(in_a_new_process(name, cache))
    rows = []
    for state, by_name in seconds.items():
        ours, theirs = by_name.values()
        ratio = statistics.median(a / b for a, b in zip(ours, theirs))
        detail = f"{statistics.median(ours):.1f} / {statistics.median(theirs):.1f} s"
        rows.append(Row(f"compiling 12 layers, {state} cache", "classic Function", ratio, None, detail))
    print_table(rows)


if __name__ == "__main__":
    print(first_step(ACTIVATIONS[sys.argv[1]]))
