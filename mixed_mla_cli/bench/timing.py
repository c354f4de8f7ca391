"""Timing a call as the leaderboard's runner does. All times are in microseconds."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Call = Callable[[], torch.Tensor]


class Stopwatch(NamedTuple):
    device: torch.device
    flush: Callable[[], None]
    repeats: int

    def once(self, call: Call) -> float:
        """A GPU's time for one call on cold caches, or a CPU's wall time."""
        if self.device.type != "cuda":
            return _wall_time(call)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        self.flush()  # not waited for: the host's work hides behind it, unless the call syncs
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) * 1e3

    def samples(self, call: Call) -> list[float]:
        self.once(call)  # compiles, and allocates the flush's memory
        return [self.once(call) for _ in range(self.repeats)]

    def median(self, call: Call) -> float:
        return statistics.median(self.samples(call))

    def host_time(self, call: Call) -> float:
        """How long a warm call holds the host, with calls queued back to back."""
        calls = 200 if self.device.type == "cuda" else self.repeats  # many more could fill the GPU's queue
        return statistics.median(_wall_time(call) for _ in range(calls))


def _wall_time(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6
