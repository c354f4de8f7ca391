"""Device memory in which the programs of one launch exchange the parts of a cut sequence."""

import torch

from mixed_mla.device import Machine, machine_of
from mixed_mla.problem import VALUE_WIDTH

SLATE_WORDS = 8  # a program's counter and its note to a merging launch; 32 bytes, so that no two share a sector


def scratch_rows(machine: Machine) -> int:
    """Query rows that may be in progress at once: four programs of 16 a processor, up to 48 MiB of parts."""
    return min(machine.processors * 64, 12288)


class Scratch:
    """Its size depends on the device alone, so it never moves. Launches that share one must not overlap."""

    def __init__(self, device: torch.device) -> None:
        rows = scratch_rows(machine_of(device))
        # A program leaves at most two parts: the end of one sequence and the start of another.
        # Old contents of these two are never read.
        self.parts = torch.empty((2 * rows, VALUE_WIDTH), dtype=torch.float32, device=device)
        self.stats = torch.empty((2 * rows, 2), dtype=torch.float32, device=device)  # largest score, sum of weights
        # Each launch leaves the counters ready for the next.
        self.counters = torch.zeros((rows // 16, SLATE_WORDS), dtype=torch.int32, device=device)
