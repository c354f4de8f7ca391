"""Device memory in which the programs of one launch exchange the parts of a cut sequence."""

import torch

from mixed_mla.device import DeviceInfo, describe_device
from mixed_mla.problem import VALUE_WIDTH

SYNC_SLOT_WORDS = 8  # a program's counter and its note to a merging launch; 32 bytes, so that no two share a sector


def workspace_rows(device_info: DeviceInfo) -> int:
    """Query rows that may be in progress at once: four programs of 16 a processor, up to 48 MiB of parts."""
    return min(device_info.processors * 64, 12288)


class Workspace:
    """Each call has its own."""

    def __init__(self, device: torch.device) -> None:
        rows = workspace_rows(describe_device(device))
        # A program leaves at most two parts: the end of one sequence and the start of another.
        # Old contents of these two are never read.
        self.parts = torch.empty((2 * rows, VALUE_WIDTH), dtype=torch.float32, device=device)
        self.stats = torch.empty((2 * rows, 2), dtype=torch.float32, device=device)  # largest score, sum of weights
        # Each launch leaves the counters ready for the next.
        self.counters = torch.zeros((rows // 16, SYNC_SLOT_WORDS), dtype=torch.int32, device=device)
