"""Device memory in which the programs of one call exchange the partials of split sequences.

It comes from torch's allocator on each call, uninitialised, and has three regions with an entry for each program:

    sync slots    64 bytes: the arrival counter, the running flag and the merge descriptor
    statistics    2 x block_m pairs of float32: row_max and row_sum
    partials      2 x block_m rows of latent columns

A program leaves at most two partials: the end of one sequence, and the start of another.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.variant import Variant

_SYNC_SLOT_BYTES = tl.constexpr(64)


def workspace_bytes(programs: int, variant: Variant) -> int:
    row_bytes = 8 + variant.latent * variant.partial_type.primitive_bitwidth // 8
    return _padded(programs) * (_SYNC_SLOT_BYTES.value + 2 * variant.block_m * row_bytes)


def _padded(programs: int) -> int:
    return programs + programs % 2  # keeps the partials on 128-byte lines


@triton.jit
def _slot_index(program: tl.tensor) -> tl.tensor:
    """The entry of that program of this m block."""
    return tl.program_id(0) * tl.num_programs(1) + program


@triton.jit
def sync_slot(params: KernelParams, program: tl.tensor) -> tl.tensor:
    return (params.workspace + _slot_index(program) * _SYNC_SLOT_BYTES).to(tl.pointer_type(tl.int64))


@triton.jit
def partial_regions(params: KernelParams, V: tl.constexpr) -> tl.tuple:
    """The statistics, as int64, and the partials."""
    entries = (tl.num_programs(0) * tl.num_programs(1) + 1) & -2
    statistics = params.workspace + entries * _SYNC_SLOT_BYTES
    partials = statistics + entries * (2 * V.block_m * 8)
    return statistics.to(tl.pointer_type(tl.int64)), partials.to(tl.pointer_type(V.partial_type))


@triton.jit
def first_partial_row(first_program: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where a split's partials begin, in both regions. They follow each other, and end before the next split's begin,
    since that shares at most one of its programs."""
    return _slot_index(first_program) * (2 * V.block_m)
