"""Turns what a main loop computed for a work item into output rows, or into a partial that is then combined."""

import triton
import triton.language as tl

from mixed_mla.kernels.common.combine import Slice, combine, finish_rows, load_sinks, merge_descriptor, safe_reciprocal
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import Split, WorkItem
from mixed_mla.kernels.common.sync import close_sync_slot, meet, open_sync_slot
from mixed_mla.kernels.common.tiling import Tiling
from mixed_mla.kernels.common.workspace import first_partial_row, partial_regions


@triton.jit
def begin_program(params: KernelParams, V: tl.constexpr) -> None:
    """Comes before the first work item, in the threads that will finish the items."""
    if V.merge != "launch":
        open_sync_slot(params, V)


@triton.jit
def finish_softmax(
    params: KernelParams,
    work: WorkItem,
    split: Split,
    row: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    value_scale: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Stores the statistics or the LSE of these rows, and returns each one's factor for `finish_work_item`.

    row_max is the logit whose p is 1, and row_sum is NaN if the item met a page that is out of range.
    """
    row_sum = tl.where(work.valid != 0, row_sum, float("nan"))
    if split.partials > 1:
        place = first_partial_row(split.first_program, V) + (tl.program_id(1) - split.first_program) * V.block_m
        low, high = row_max.to(tl.uint32, bitcast=True), row_sum.to(tl.int32, bitcast=True)
        tl.store(partial_regions(params, V)[0] + place + row, low.to(tl.int64) | high.to(tl.int64) << 32)
        factor = safe_reciprocal(row_sum) * (V.partial_gain / V.acc_gain)
    else:
        out_row = work.q_begin * params.heads + work.first_row + row
        factor = finish_rows(params, out_row, row_max, row_sum, load_sinks(params, out_row), row < work.rows)
        factor *= value_scale * (1.0 / V.acc_gain)
    return factor


@triton.jit
def finish_work_item(
    params: KernelParams,
    work: WorkItem,
    split: Split,
    values: tl.tensor,
    value_scale: tl.tensor,
    tiling: Tiling,
    V: tl.constexpr,
) -> Slice:
    """`values` is the (block_m, latent) acc times its factors. Returns what `end_program` needs of the last item."""
    out_row, rank = work.q_begin * params.heads + work.first_row, tl.program_id(1) - split.first_program
    piece = Slice(out_row, work.rows, split.first_program, split.partials, rank, rank * 0)
    if split.partials > 1:
        place = first_partial_row(split.first_program, V) + rank * V.block_m
        tiling.store_rows(partial_regions(params, V)[1] + place * V.latent, values, work.rows, V.partial_run)
        if V.merge == "launch":
            slices = tl.where(rank < split.workers, split.workers, 0)
        else:
            rank, slices = meet(params, split, V)
        piece = Slice(out_row, work.rows, split.first_program, split.partials, rank, slices)
        if V.merge != "launch":
            combine(params, piece, value_scale, tiling, V)
    else:
        tiling.store_rows(params.out + out_row.to(tl.int64) * V.latent, values, work.rows, 0)
    return piece


@triton.jit
def no_slice() -> Slice:
    """For a program that had no work item."""
    zero = tl.cast(0, tl.int32)
    return Slice(zero, zero, zero, zero, zero, zero)


@triton.jit
def end_program(params: KernelParams, last: Slice, V: tl.constexpr) -> None:
    if V.merge == "launch":
        for field in tl.static_range(len(last)):
            tl.store(merge_descriptor(params) + field, last[field])
    else:
        close_sync_slot(params, (last.partials > 1) & (last.first_program == tl.program_id(1)), V)
