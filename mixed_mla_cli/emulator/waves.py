"""The state of running workgroups, and the cohort of waves on which one instruction acts."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mixed_mla_cli.emulator.assembly import EXEC, M0, SGPRS, VGPRS, Instruction
from mixed_mla_cli.emulator.hazards import Hazard, HazardKind, HazardLog
from mixed_mla_cli.emulator.hazards.ordering import Ordering
from mixed_mla_cli.emulator.memory import POISON, Bytes, GlobalMemory
from mixed_mla_cli.emulator.numerics import Array

LANES = 64
LANE = np.arange(LANES)
MAX_LDS_BYTES = 160 * 1024


class Status(IntEnum):
    RUNNING = 0
    AT_BARRIER = 1
    ENDED = 2


class Resources(NamedTuple):
    """What each workgroup of a launch has."""

    waves: int
    lds_bytes: int
    scratch_bytes: int  # a lane's


class Shared(NamedTuple):
    """What all workgroups of a launch share."""

    memory: GlobalMemory
    ordering: Ordering
    log: HazardLog


class Batch:
    """Workgroups whose registers lie side by side, so that one numpy call runs an instruction for all their waves."""

    def __init__(self, workgroups: Array, resources: Resources, vgprs: list[int], shared: Shared) -> None:
        self.resources, self.shared = resources, shared
        self.ids = (workgroups[:, None] * resources.waves + np.arange(resources.waves)).ravel()  # in the grid
        count = len(self.ids)
        self.vgprs = np.empty((VGPRS, count, LANES), np.uint32)
        self.vgprs.view(np.uint8)[vgprs] = POISON  # the others are never touched, so they take no memory
        self.sgprs = np.full((count, 4 * SGPRS), POISON, np.uint8).view(np.uint32)
        self.sgpr_pairs = self.sgprs.view(np.uint64)
        self.sgpr_pairs[:, EXEC // 2] = 2**LANES - 1
        self.scc = np.zeros(count, bool)
        self.saturates = np.zeros(count, bool)  # MODE.FP16_OVFL: conversions to a narrow float give its largest
        self.pc = np.zeros(count, np.int64)  # in instructions
        self.status = np.full(count, Status.RUNNING, np.int8)
        self.lds = Bytes(np.full(len(workgroups) * resources.lds_bytes, POISON, np.uint8))
        self.scratch = Bytes(np.full(count * LANES * resources.scratch_bytes, POISON, np.uint8))


class Cohort:
    """Waves of a batch that are at the same instruction.

    Vector values are (waves, 64) and scalar ones (waves,). What is read may be a view of the registers.
    """

    def __init__(self, batch: Batch, members: Array) -> None:
        self.batch, self.members, self.count = batch, members, len(members)
        self.memory, self.ordering, self._log = batch.shared
        first, last = int(members[0]), int(members[-1])
        self.select = slice(first, last + 1) if last - first + 1 == len(members) else members  # a slice copies nothing
        self.ids = batch.ids[self.select]
        self.lds_addresses: list[Array] = []  # of each LDS access so far, for the scoreboard
        self._vgprs = batch.vgprs
        self._note_exec()

    def _note_exec(self) -> None:
        is_full = self.sgpr_pair(EXEC).min() == 2**LANES - 1
        self.active = None if is_full else self.mask(EXEC)  # None stands for every lane

    def active_lanes(self) -> Array:
        return np.ones((self.count, LANES), bool) if self.active is None else self.active

    def report(self, kind: HazardKind, instruction: Instruction, detail: str) -> None:
        self._log.add(Hazard(kind, instruction, detail))

    def sgpr(self, index: int) -> Array:
        return self.batch.sgprs[self.select, index]

    def sgpr_pair(self, index: int) -> Array:
        return self.batch.sgpr_pairs[self.select, index // 2]

    def set_sgpr(self, index: int, value: Array) -> None:
        """A 64-bit value fills a pair."""
        if value.itemsize == 8:
            self.batch.sgpr_pairs[self.select, index // 2] = value.view(np.uint64)
        else:
            self.batch.sgprs[self.select, index] = value.view(np.uint32)
        if index >= EXEC:
            self._note_exec()

    @property
    def scc(self) -> Array:
        return self.batch.scc[self.select]

    @scc.setter
    def scc(self, value: Array) -> None:
        self.batch.scc[self.select] = value

    @property
    def saturates(self) -> Array:
        return self.batch.saturates[self.select, None]

    def mask(self, index: int) -> Array:
        """A pair of SGPRs as a flag for each lane."""
        return np.unpackbits(self.sgpr_pair(index)[:, None].view(np.uint8), axis=1, bitorder="little").view(bool)

    def set_mask(self, index: int, flags: Array) -> None:
        """Inactive lanes get 0."""
        packed = np.packbits(flags & self.active_lanes(), bitorder="little")
        self.set_sgpr(index, packed.view(np.uint64))

    def vgpr(self, index: int) -> Array:
        return self._vgprs[index, self.select]

    def vgprs(self, index: int, width: int) -> Array:
        """(width, waves, 64)."""
        return self._vgprs[index : index + width, self.select]

    def relative_vgpr(self, index: int) -> Array:
        return self._vgprs[index + (self.sgpr(M0) & 255), self.members]

    def set_vgpr(self, index: int, value: Array) -> None:
        """Writes uint32 to the active lanes."""
        if self.active is not None:
            value = np.where(self.active, value, self.vgpr(index))
        self._vgprs[index, self.select] = value

    def set_relative_vgpr(self, index: int, value: Array) -> None:
        value = np.where(self.active_lanes(), value, self.relative_vgpr(index))
        self._vgprs[index + (self.sgpr(M0) & 255), self.members] = value

    def set_vgprs(self, index: int, values: Array, *, every_lane: bool = False) -> None:
        if self.active is not None and not every_lane:
            values = np.where(self.active, values, self.vgprs(index, len(values)))
        self._vgprs[index : index + len(values), self.select] = values
