"""The scratch of the library calls, which may be in flight on several streams or captured in graphs."""

import functools
import threading

import torch

from mixed_mla.runtime.workspace import Workspace

MAX_WORKSPACES = 8


def workspace_for_stream(device: torch.device) -> Workspace:
    """A scratch that no overlapping launch uses. `device` must be the current one."""
    if device.type != "cuda":
        return _kept_workspace(device, 0, threading.get_ident())
    if torch.cuda.is_current_stream_capturing():
        # It comes from the graph's own pool, which outlives it, and each replay zeroes its counters again.
        return Workspace(device)
    # The public torch.cuda.current_stream takes several microseconds.
    return _kept_workspace(device, torch._C._cuda_getCurrentRawStream(device.index), threading.get_ident())


@functools.lru_cache(maxsize=MAX_WORKSPACES)
def _kept_workspace(device: torch.device, stream: int, thread: int) -> Workspace:
    """Threads on one stream each get their own, since a call may be several launches and theirs can interleave.

    Eviction is safe with work in flight: torch reuses the memory only on the stream that allocated it.
    """
    return Workspace(device)
