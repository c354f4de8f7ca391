"""The scratch of the library calls, which may be in flight on several streams or captured in graphs."""

import functools
import threading

import torch

from mixed_mla.runtime.workspace import Scratch

MOST_SCRATCHES = 8


def scratch_for_stream(device: torch.device) -> Scratch:
    """A scratch that no overlapping launch uses. `device` must be the current one."""
    if device.type != "cuda":
        return _kept_scratch(device, 0, threading.get_ident())
    if torch.cuda.is_current_stream_capturing():
        # It comes from the graph's own pool, which outlives it, and each replay zeroes its counters again.
        return Scratch(device)
    # The public torch.cuda.current_stream takes several microseconds.
    return _kept_scratch(device, torch._C._cuda_getCurrentRawStream(device.index), threading.get_ident())


@functools.lru_cache(maxsize=MOST_SCRATCHES)
def _kept_scratch(device: torch.device, stream: int, thread: int) -> Scratch:
    """Threads on one stream each get their own, since a call may be several launches and theirs can interleave.

    Eviction is safe with work in flight: torch reuses the memory only on the stream that allocated it.
    """
    return Scratch(device)
