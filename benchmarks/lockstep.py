"""Interleaved timing of runs that cannot share a process, as one with the doctor and one without cannot.

Two processes take turns, a few milliseconds each, so that a change in the machine's speed falls on both alike.
"""

import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from unittest import mock

import torch

#: Does a little work between one `yield` and the next, and yields whether that work is to be timed.
Run = Callable[[], Iterator[bool]]
#: Whether glibc hands memory back between steps is luck, and moves a transformer's time by 2% either way.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Lockstep:
    def __enter__(self) -> "Lockstep":
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for _ in range(2):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs,), daemon=True))
            with mock.patch.dict(os.environ, _STEADY_HEAP):
                self._processes[-1].start()
            theirs.close()
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.terminate()
            process.join()

    def ratios(self, ours: Run, theirs: Run, rounds: int) -> list[float]:
        """For each round, our time over theirs. The runs swap processes within it, since one may be slower."""
        self._race(ours, ours)  # Imports and caches.
        found = []
        for _ in range(rounds):
            first, second = self._race(ours, theirs), self._race(theirs, ours)
            found.append(statistics.geometric_mean([first[0] / first[1], second[1] / second[0]]))
        return found

    def _race(self, *runs: Run) -> list[float]:
        for pipe, run in zip(self._pipes, runs):
            pipe.send(run)
        seconds: list[float | None] = [None, None]
        while None in seconds:
            for side, pipe in enumerate(self._pipes):
                if seconds[side] is None:
                    pipe.send("your turn")
                    seconds[side] = pipe.recv()
        return seconds


def _serve(pipe: Connection) -> None:
    torch.set_num_threads(1)
    while True:
        run, seconds = pipe.recv(), 0.0
        gc.collect()
        pipe.recv()
        start = _now()
        for is_timed in run():
            seconds += is_timed * (_now() - start)
            pipe.send(None)
            pipe.recv()
            start = _now()
        pipe.send(seconds)


def _now() -> float:
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()
