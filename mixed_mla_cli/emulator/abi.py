"""What a wave finds in its registers when it starts, by AMD's HSA conventions."""

import struct

import numpy as np

from mixed_mla_cli.emulator.kernel import Kernel
from mixed_mla_cli.emulator.memory import Buffer
from mixed_mla_cli.emulator.waves import LANE, LANES, Batch

Grid = tuple[int, int, int]

_USER_SGPRS = {"dispatch_ptr": 2, "queue_ptr": 2, "kernarg_segment_ptr": 2, "dispatch_id": 2, "private_segment_size": 1}
_SCALAR_CACHE_LINE = 64  # the compiler may widen a load of the last arguments


class Dispatch:
    """A launch's arguments and packet, in memory that its waves can read."""

    def __init__(self, kernel: Kernel, grid: Grid, waves: int, arguments: bytes) -> None:
        self._kernel, self._grid = kernel, grid
        threads = waves * LANES
        packet = struct.pack("<6H3I", 0, 3, threads, 1, 1, 0, grid[0] * threads, *grid[1:])
        self._segments = {  # kept, since a Buffer owns nothing
            name: np.frombuffer(data + bytes(_SCALAR_CACHE_LINE), np.uint8).copy()
            for name, data in (("kernarg_segment_ptr", arguments), ("dispatch_ptr", packet))
        }
        names = "the kernel's arguments", "the dispatch packet"
        self.buffers = [
            Buffer(data.ctypes.data, len(data), name) for name, data in zip(names, self._segments.values(), strict=True)
        ]

    def start(self, batch: Batch) -> None:
        descriptor = self._kernel.descriptor
        workgroups, positions = np.divmod(batch.ids, batch.resources.waves)
        batch.vgprs[0] = positions[:, None] * LANES + LANE
        batch.saturates[:] = descriptor.get("fp16_overflow", 0)
        index = 0
        for name, width in _USER_SGPRS.items():
            if descriptor.get(f"user_sgpr_{name}"):
                if name in self._segments:
                    batch.sgpr_pairs[:, index // 2] = self._segments[name].ctypes.data
                index += width
        if preloaded := descriptor.get("user_sgpr_kernarg_preload_length", 0):
            # The firmware loads these, and skips the prologue in which the kernel would do so itself.
            words = self._segments["kernarg_segment_ptr"][4 * descriptor.get("user_sgpr_kernarg_preload_offset", 0) :]
            batch.sgprs[:, index : index + preloaded] = words[: 4 * preloaded].view(np.uint32)
            batch.pc[:] = next(each.operands[0].value for each in self._kernel.code if each.opcode == "s_branch")
        index = descriptor.get("user_sgpr_count", index + preloaded)
        for axis, ids in zip("xyz", np.unravel_index(workgroups, self._grid, order="F"), strict=True):
            if descriptor.get(f"system_sgpr_workgroup_id_{axis}"):
                batch.sgprs[:, index] = ids
                index += 1
