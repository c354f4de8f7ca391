"""Runs a few lines of assembly, on registers that the test sets or as a whole kernel."""

import struct
from typing import NamedTuple

import numpy as np

from mixed_mla_cli.emulator.assembly import EXEC, VGPRS, parse_assembly
from mixed_mla_cli.emulator.hazards import HazardLog
from mixed_mla_cli.emulator.hazards.ordering import Ordering
from mixed_mla_cli.emulator.isa import decode
from mixed_mla_cli.emulator.kernel import Kernel
from mixed_mla_cli.emulator.memory import Buffer, GlobalMemory
from mixed_mla_cli.emulator.scheduler import Schedule, run_kernel
from mixed_mla_cli.emulator.waves import Batch, Cohort, Resources, Shared

WAVES = 3
LANE = np.arange(64)


def buffer_of(array, name="data"):
    return Buffer(array.ctypes.data, array.nbytes, name)


class Waves:
    """Three waves, each a workgroup. They are not adjacent in their batch, and those between must stay untouched."""

    def __init__(self, *arrays, lds_bytes=4096):
        self._arrays = np.zeros(1), *arrays
        self.log = HazardLog()
        shared = Shared(GlobalMemory(map(buffer_of, self._arrays)), Ordering(2 * WAVES, 1, self.log), self.log)
        self._batch = batch = Batch(np.arange(2 * WAVES), Resources(1, lds_bytes, 64), list(range(VGPRS)), shared)
        self.v, self.s, self.scc = batch.vgprs[:, ::2], batch.sgprs[::2].T, batch.scc[::2]
        self.lds = batch.lds.data.reshape(2 * WAVES, -1)[::2]

    def set_pair(self, first, values):
        self._batch.sgpr_pairs[::2, first // 2] = values

    def pair(self, first):
        return self._batch.sgpr_pairs[::2, first // 2].tolist()

    def set_exec(self, mask):
        self.set_pair(EXEC, mask)

    def run(self, assembly):
        cohort = Cohort(self._batch, np.arange(0, 2 * WAVES, 2))
        with np.errstate(all="ignore"):
            for instruction in parse_assembly(indented(assembly)):
                decode(instruction).run(cohort)
        assert (self._batch.vgprs[:, 1::2] == 0xFFFFFFFF).all() and (self._batch.sgprs[1::2, :100] == 0xFFFFFFFF).all()
        return self


def indented(assembly):
    """Statements may be separated by semicolons."""
    return "\n".join(f"\t{line.strip()}" for line in assembly.replace(";", "\n").splitlines())


class Finished(NamedTuple):
    kinds: set
    launch: object


def launch(body, data, workgroups=1, waves=1, hand_scheduled=False, **schedule):
    """The body finds `data` at s[4:5], its workgroup in s2, its wave in s3, its thread in v0 and 4 x that in v1."""
    assembly = f"""
        s_load_dwordx2 s[4:5], s[0:1], 0x0
        v_readfirstlane_b32 s3, v0
        s_lshr_b32 s3, s3, 6
        v_lshlrev_b32_e32 v1, 2, v0
        s_waitcnt lgkmcnt(0)
        {body}
        .Lend:
        s_endpgm
        .amdhsa_user_sgpr_kernarg_segment_ptr 1
        .amdhsa_system_sgpr_workgroup_id_x 1"""
    kernel = Kernel("snippet", indented(assembly), hand_scheduled=hand_scheduled)
    arguments, grid = struct.pack("<Q", data.ctypes.data), (workgroups, 1, 1)
    done = run_kernel(kernel, grid, waves, arguments, [buffer_of(data)], lds_bytes=4096, schedule=Schedule(**schedule))
    return Finished({str(hazard.kind) for hazard in done.hazards}, done)
