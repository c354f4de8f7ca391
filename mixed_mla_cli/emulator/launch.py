"""What one launch did."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.hazards import Hazard
from mixed_mla_cli.emulator.kernel import Kernel
from mixed_mla_cli.emulator.numerics import Array


@dataclass(frozen=True, eq=False, repr=False)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    hazards: list[Hazard]
    visits: Array  # (workgroups, waves, blocks): how often each wave ran each block; x varies fastest

    def __repr__(self) -> str:
        return f"<launch of {self.name} on {self.grid}>"

    @property
    def name(self) -> str:
        return self.kernel.name

    def instructions(self, opcode: str = "", source: str = "") -> Array:
        """(workgroups, waves): how many each wave ran.

        Only those count whose opcode starts with a match of the pattern `opcode`, and that come from the file named
        `source` or from a function that it calls.
        """

        def counts(instruction: Instruction) -> bool:
            files = [place.partition(":")[0] for place in instruction.source]
            return bool(re.match(opcode, instruction.opcode)) and (not source or source in files)

        return self.visits @ self._in_each_block(counts)

    def opcodes(self) -> Counter[str]:
        """How often each was run, by all waves together."""
        lengths = self._in_each_block(lambda instruction: True)
        totals: Counter[str] = Counter()
        runs = np.repeat(self.visits.sum((0, 1)), lengths).tolist()
        for instruction, count in zip(self.kernel.code, runs, strict=True):
            totals[instruction.opcode] += count
        return +totals

    def _in_each_block(self, counts: Callable[[Instruction], bool]) -> Array:
        return np.add.reduceat(np.array(list(map(counts, self.kernel.code)), np.int64), self.kernel.block_starts)
