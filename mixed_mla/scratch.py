"""Device memory in which the programs of one launch exchange the parts of a cut sequence."""

import torch

from mixed_mla.machine import machine_of
from mixed_mla.problem import VALUE_WIDTH

_ROWS_PER_PROCESSOR = 64  # query rows in progress at once: four programs of 16, or two of 32
_MOST_SCRATCH_ROWS = 12288  # 48 MiB of partial outputs


class Scratch:
    """Its size depends on the device alone, so it never moves. Launches that share one must not overlap."""

    def __init__(self, device: torch.device) -> None:
        self.rows = min(machine_of(device).processors * _ROWS_PER_PROCESSOR, _MOST_SCRATCH_ROWS)
        # A program leaves at most two parts: the end of one sequence and the start of another.
        # A row of a part is its output, its largest score and its sum of weights. Old contents are never read.
        self.parts = torch.empty(2 * self.rows * (VALUE_WIDTH + 2), dtype=torch.float32, device=device)
        # Eight words a program, of which the first is a counter that each launch returns to zero.
        self.counters = torch.zeros(self.rows // 16 * 8, dtype=torch.int32, device=device)
