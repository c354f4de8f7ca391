"""Timing a call as the leaderboard's runner does, or layers as an engine runs them. All times are in microseconds."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[..., torch.Tensor]
Step = Callable[[], list[torch.Tensor]]  # runs every layer, and returns their outputs


class Stopwatch(NamedTuple):
    device: torch.device
    flush: Callable[[], None]
    repeats: int

    def once(self, call: Callable[[], object]) -> float:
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

    def samples(self, call: Callable[[], object]) -> list[float]:
        self.once(call)  # compiles, and allocates the flush's memory
        return [self.once(call) for _ in range(self.repeats)]

    def median(self, call: Callable[[], object]) -> float:
        return statistics.median(self.samples(call))

    def host_time(self, call: Callable[[], object], gpu_calls: int) -> float:
        """How long a warm call holds the host, with calls queued back to back. Many hundreds could fill the queue."""
        calls = gpu_calls if self.device.type == "cuda" else self.repeats
        return statistics.median(_wall_time(call) for _ in range(calls))


def _wall_time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


class Method(NamedTuple):
    """How the calls that are timed together are launched."""

    layers: int = 1  # each with a cache of its own
    is_graph: bool = False
    has_separator: bool = False  # a small unrelated kernel runs before each layer

    def step(self, calls: Sequence[Call], device: torch.device) -> Step:
        unrelated = torch.zeros(1024, device=device)

        def run() -> list[torch.Tensor]:
            outputs = []
            for call in calls:
                if self.has_separator:
                    unrelated.add_(1)
                outputs.append(call())
            return outputs

        return _captured(run) if self.is_graph and device.type == "cuda" else run


def _captured(run: Step) -> Step:
    run()  # compiles, which capture forbids
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")  # a sync inside the capture would leave torch unable to go on
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would also empty the allocator's cache, slowly
        graph.capture_begin()
        try:
            outputs = run()
        finally:
            graph.capture_end()

    def replay(_inputs: Step = run) -> list[torch.Tensor]:  # the graph holds only their addresses
        graph.replay()
        return outputs

    return replay
