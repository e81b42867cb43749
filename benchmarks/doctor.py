"""What the doctor costs, beside a plain run and `detect_anomaly`."""

import contextlib
import itertools
import statistics
import warnings
from functools import partial

import torch

from benchmarks.lockstep import Lockstep
from benchmarks.scale import in_new_process
from benchmarks.timing import Row, print_table
from benchmarks.training import (
    doctor,
    tiny_mlp,
    tiny_mlp_with_functions,
    tiny_mlp_with_rules,
    transformer,
    transformer_with_functions,
)

plain = contextlib.nullcontext
traced = partial(doctor, trace_all=True)


@contextlib.contextmanager
def detect_anomaly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.detect_anomaly():
            yield


def whole_run(make, device, steps, per_turn, context):
    """From before the model is built until the report is made."""
    torch.manual_seed(0)
    with context():
        train = make(device)
        for _ in range(steps // per_turn):
            train(per_turn)
            yield True
    yield True


def steady_steps(make, device, steps, per_turn, context):
    """Without the first steps, in which the doctor also names everything and measures every op."""
    torch.manual_seed(0)
    with context():
        train = make(device)
        train(3)
        yield False
        for _ in range(steps // per_turn):
            train(per_turn)
            yield True


def speed_rows(device, rounds):
    comparisons = [
        ("5,000 steps of a tiny MLP", partial(whole_run, tiny_mlp, device, 5000, 25), doctor, 1.10),
        (
            "the same with a Function after each hidden layer",
            partial(whole_run, tiny_mlp_with_functions, device, 5000, 25),
            doctor,
            1.10,
        ),
        (
            "the same with rules in their place",
            partial(whole_run, tiny_mlp_with_rules, device, 5000, 25),
            doctor,
            1.10,
        ),
        ("60 steps of a 4-layer transformer", partial(whole_run, transformer, device, 60, 1), doctor, 1.03),
        (
            "the same with a Function in each layer",
            partial(whole_run, transformer_with_functions, device, 60, 1),
            doctor,
            1.03,
        ),
        ("a fully traced step, tiny MLP", partial(steady_steps, tiny_mlp, device, 300, 10), traced, 0.70),
        ("a fully traced step, transformer", partial(steady_steps, transformer, device, 8, 1), traced, 0.70),
    ]
    with Lockstep() as lockstep:
        for work, run, ours, target in comparisons:
            peer, theirs = (
                ("the plain run", plain) if ours is doctor else ("`detect_anomaly`", detect_anomaly)
            )
            ratios = lockstep.ratios(partial(run, ours), partial(run, theirs), rounds)
            spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
            yield Row(work, peer, statistics.median(ratios), target, spread)


def train_for(make, steps):
    make("cpu")(steps)


def memory_rows():
    for work, make in (
        ("transformer", transformer),
        ("with a Function in each layer", transformer_with_functions),
    ):
        run = partial(train_for, make)
        ours, theirs = (in_new_process(run, 60, watched).peak_bytes for watched in (True, False))
        detail = f"{ours / 1e6:.0f} / {theirs / 1e6:.0f} MB"
        yield Row(f"peak memory of the process, {work}", "the plain run", ours / theirs, 1.05, detail)


def main(device="cpu"):
    # A step on a GPU is mostly the launching of kernels, and one round keeps that job short.
    rows = speed_rows(device, 5 if device == "cpu" else 1), memory_rows() if device == "cpu" else ()
    print_table(itertools.chain(*rows))
