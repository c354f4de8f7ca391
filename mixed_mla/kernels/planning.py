"""From a row to the kernels that run it and their grid."""

import dataclasses

from mixed_mla.device import DeviceInfo
from mixed_mla.kernels.blocking import block_rows_of, m_blocks_of
from mixed_mla.kernels.common.params import Variant
from mixed_mla.problem import KEY_WIDTH, Shape
from mixed_mla.rows import HopperRow, TritonRow
from mixed_mla.runtime.workspace import workspace_rows

_HOPPER_SHARED_BYTES = 228 * 1024  # an SM's, of which each program also takes 1 KiB for the driver


def hopper_shared_bytes(variant: Variant) -> int:
    """An upper bound: the ring, Q, the weights, MXFP4's factors, room for reductions and the driver's KiB."""
    ring = variant.stages * variant.tile * variant.token_bytes
    return ring + variant.rows * (KEY_WIDTH + variant.tile) * 2 + (4096 if variant.cache == "mxfp4" else 0) + 2048


def plan_variants(row: TritonRow | HopperRow, shape: Shape, inputs: Variant) -> tuple[Variant, ...]:
    """One for each launch. `inputs` gives the architecture and the facts about the tensors."""
    inputs = dataclasses.replace(inputs, rows=block_rows_of(shape), m_blocks=m_blocks_of(shape))
    if isinstance(row, HopperRow):
        variant = dataclasses.replace(inputs, kernel="hopper", stages=row.stages, merge="wait")
        while hopper_shared_bytes(variant) > _HOPPER_SHARED_BYTES:
            variant = dataclasses.replace(variant, stages=variant.stages - 1)
        return (variant,)
    variant = dataclasses.replace(
        inputs, tile=row.tile, warps=row.warps, stages=row.stages, merge=row.merge, math=row.math
    )
    if variant.page_size and variant.arch.startswith("gfx"):  # page ids take the registers of the largest tile
        variant = dataclasses.replace(variant, tile=min(variant.tile, 64))
    # Elsewhere the portable loop would spill on 32 rows, so it takes more lanes, which share tiles through the caches.
    has_room = variant.arch == "gfx950" and variant.has_fp8 and row.tile <= 64 and not variant.page_size
    if not has_room and variant.arch != "cpu":
        variant = dataclasses.replace(variant, rows=16, m_blocks=min(max(-(-shape.heads * shape.q_len // 16), 1), 8))
    if row.merge != "launch":
        return (variant,)
    return variant, Variant("merge", inputs.arch, inputs.cache, inputs.q_type, variant.rows, variant.m_blocks)


def plan_grid(programs: int, variant: Variant, device_info: DeviceInfo) -> tuple[int, int, int]:
    """(lanes, shares, 1), within what the scratch holds and, if programs wait, what runs at once."""
    most = workspace_rows(device_info) // variant.rows
    if variant.kernel == "hopper":
        # Registers hold two programs an SM.
        most = min(most, device_info.processors * min(_HOPPER_SHARED_BYTES // hopper_shared_bytes(variant), 2))
    elif variant.merge == "wait":
        most = min(most, device_info.processors)
    return variant.m_blocks, max(min(programs, most) // variant.m_blocks, 1), 1


def plan_uniform_split(shape: Shape, variant: Variant, shares: int) -> tuple[int, int, int]:
    """For a batch with exactly this shape, in units: a sequence, the step from one to the next, and a share.

    If there are programs to spare, each sequence starts with a fresh one, so that none has two jobs.
    A share of 0 leaves the cut to the device.
    """
    units = -(-shape.q_len * shape.heads // (variant.rows * variant.m_blocks)) * max(
        -(-shape.kv_len // variant.tile), 1
    )
    if not 0 < units * shape.batch < 2**30:
        return 1, 1, 0
    tiles_per_program = -(-units * shape.batch // shares)
    programs_each = -(-units // tiles_per_program)
    return (
        units,
        programs_each * tiles_per_program if programs_each * shape.batch <= shares else units,
        tiles_per_program,
    )
