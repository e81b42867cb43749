"""How the doctor's time and memory grow with the graph, the model and the run."""

import contextlib
import gc
import multiprocessing
import resource
import sys
import time
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.training import doctor, tiny_mlp


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def in_new_process(work, size, watched):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (work, size, watched))


def _measure(work, size, watched):
    torch.set_num_threads(1)
    tiny_mlp("cpu")(2)
    gc.collect()
    start = time.process_time()
    with doctor() if watched else contextlib.nullcontext():
        work(size)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.process_time() - start, peak)


def deep_graph(nodes):
    x = y = torch.ones(2, requires_grad=True)
    for _ in range(nodes):
        y = y + 1
    y.sum().backward()
    assert x.grad is not None


def many_parameters(count):
    model = nn.ParameterList(nn.Parameter(torch.ones(2)) for _ in range(count))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        optimizer.zero_grad()
        torch.stack([p.square().sum() for p in model]).sum().backward()
        optimizer.step()


def long_run(steps):
    tiny_mlp("cpu")(steps)


def main():
    print("| Scale | Plain seconds | Doctor's extra seconds | Doctor's extra MB |\n|---|---|---|---|")
    for name, work, size in [
        ("graph nodes", deep_graph, 100_000),
        ("parameter tensors", many_parameters, 1_000),
        ("steps", long_run, 5_000),
    ]:
        for count in (size, 10 * size):
            ours, plain = (in_new_process(work, count, watched) for watched in (True, False))
            extra = f"{ours.seconds - plain.seconds:.1f} | {(ours.peak_bytes - plain.peak_bytes) / 1e6:.0f}"
            print(f"| {count:,} {name} | {plain.seconds:.1f} | {extra} |", flush=True)
