"""What the doctor costs, beside a plain run and `detect_anomaly`, and how that grows with the run.

Times are CPU times of this process, taken in turns so that each side meets the same conditions.
"""

import argparse
import contextlib
import gc
import multiprocessing
import resource
import statistics
import sys
import time
import warnings

import torch
from torch import nn

from torchrules.diagnostics._session import Session


def trainer(model, x, y, optimizer):
    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

    return train


def tiny_mlp(device):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).to(
        device
    )
    x, y = torch.randn(32, 16, device=device), torch.randn(32, 4, device=device)
    return trainer(model, x, y, torch.optim.Adam(model.parameters()))


def transformer(device):
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 4).to(device)
    x = torch.randn(8, 32, 128, device=device)
    return trainer(model, x, x.flip(1), torch.optim.Adam(model.parameters()))


@contextlib.contextmanager
def doctor(**options):
    session = Session(**options)
    session.start()
    yield
    report = session.stop()
    if report.failure or any(finding.severity != "note" for finding in report.findings):
        raise RuntimeError(report.failure or report.findings)


@contextlib.contextmanager
def detect_anomaly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.detect_anomaly():
            yield


def now(device):
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def whole_run(make, device, steps, context):
    """From before the model is built until the report is made."""
    torch.manual_seed(0)
    start = now(device)
    with context():
        make(device)(steps)
    return now(device) - start


def steady_steps(make, device, steps, context):
    """Without the first steps, in which the doctor also names everything and measures every op."""
    torch.manual_seed(0)
    with context():
        train = make(device)
        train(3)
        start = now(device)
        train(steps)
        return now(device) - start


def ratio(measure, ours, theirs, rounds):
    measure(theirs)
    ratios = []
    for turn in range(rounds):
        times = {context: measure(context) for context in ([ours, theirs] if turn % 2 else [theirs, ours])}
        ratios.append(times[ours] / times[theirs])
    return statistics.median(ratios)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure_here(work, size, watched):
    torch.set_num_threads(1)
    tiny_mlp("cpu")(2)
    gc.collect()
    start = time.process_time()
    with doctor() if watched else contextlib.nullcontext():
        work(size)
    return time.process_time() - start, peak_bytes()


def in_new_process(work, size, watched):
    """Seconds, and the peak memory of a process that did nothing else."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_here, (work, size, watched))


def transformer_steps(steps):
    transformer("cpu")(steps)


def long_run(steps):
    tiny_mlp("cpu")(steps)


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


def speed(device, rounds):
    def traced():
        return doctor(trace_all=True)

    plain = contextlib.nullcontext
    rows = [
        ("5,000 steps of a tiny MLP", "the plain run", 1.10, whole_run, tiny_mlp, 5000, doctor, plain),
        (
            "60 steps of a 4-layer transformer",
            "the plain run",
            1.03,
            whole_run,
            transformer,
            60,
            doctor,
            plain,
        ),
        (
            "a fully traced step, tiny MLP",
            "detect_anomaly",
            0.70,
            steady_steps,
            tiny_mlp,
            300,
            traced,
            detect_anomaly,
        ),
        (
            "a fully traced step, transformer",
            "detect_anomaly",
            0.70,
            steady_steps,
            transformer,
            10,
            traced,
            detect_anomaly,
        ),
    ]
    for work, peer, target, timer, make, steps, ours, theirs in rows:
        measured = ratio(
            lambda context, t=timer, m=make, s=steps: t(m, device, s, context), ours, theirs, rounds
        )
        print(f"| doctor, {work} ({device}) | {peer} | {measured:.2f} | {target:.2f} |", flush=True)


def memory():
    watched, plain = (in_new_process(transformer_steps, 10, watched)[1] for watched in (True, False))
    print(
        f"| doctor, peak memory of the process, transformer (cpu) | the plain run | {watched / plain:.2f} | 1.05 |"
    )


def scale():
    print("\n| Scale | Plain seconds | Doctor's extra seconds | Doctor's extra MB |\n|---|---|---|---|")
    for name, work, size in [
        ("graph nodes", deep_graph, 100_000),
        ("parameter tensors", many_parameters, 1_000),
        ("steps", long_run, 5_000),
    ]:
        for count in (size, 10 * size):
            (seconds, peak), (plain_seconds, plain_peak) = (
                in_new_process(work, count, each) for each in (True, False)
            )
            extra = f"{seconds - plain_seconds:.1f} | {(peak - plain_peak) / 1e6:.0f}"
            print(f"| {count:,} {name} | {plain_seconds:.1f} | {extra} |", flush=True)


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory", "scale"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    print("| Work | Against | Ratio | At most |\n|---|---|---|---|")
    if options.only in (None, "speed"):
        for device in ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]:
            speed(device, options.rounds)
    if options.only in (None, "memory"):
        memory()
    if options.only in (None, "scale"):
        scale()


if __name__ == "__main__":
    main(sys.argv[1:])
