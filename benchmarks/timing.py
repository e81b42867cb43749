"""Interleaved timing, so that a change in the machine's speed falls on every contender alike."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch


class Row(NamedTuple):
    work: str
    against: str
    ratio: float
    target: float | None
    detail: str = ""


def interleaved(contenders: dict[str, Callable[[], object]], seconds: float = 2.0) -> dict[str, list[float]]:
    """Seconds for one call of each contender, in each of many short rounds."""
    calls = {}
    for name, run in contenders.items():
        for _ in range(3):
            run()
        calls[name] = max(1, int(0.004 / _timed(run, 1)))
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    deadline = time.perf_counter() + seconds
    gc.collect()
    while time.perf_counter() < deadline or len(rounds[order[0]]) < 9:
        for name in order:
            rounds[name].append(_timed(contenders[name], calls[name]))
        order.reverse()
    return rounds


def compare(work: str, rounds: dict[str, list[float]], against: str, target: float | None) -> Row:
    """The median over rounds of the rule's time divided by its peer's."""
    ratio = statistics.median(ours / theirs for ours, theirs in zip(rounds["rule"], rounds[against]))
    ours, theirs = (statistics.median(rounds[name]) * 1e6 for name in ("rule", against))
    return Row(work, against, ratio, target, f"{ours:,.1f} / {theirs:,.1f} µs")


def print_table(rows: Iterable[Row]) -> None:
    print("| Work | Against | Ratio | Target | Measured |\n|---|---|---|---|---|")
    for row in rows:
        target = (
            "" if row.target is None else f"{row.target:.2f}{'' if row.ratio <= row.target else ' (missed)'}"
        )
        print(f"| {row.work} | {row.against} | {row.ratio:.3g} | {target} | {row.detail} |", flush=True)


def _timed(run: Callable[[], object], calls: int) -> float:
    _wait_for_device()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _wait_for_device()
    return (time.perf_counter() - start) / calls


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
