"""From a kernel's start to its first work item. Most of a small call's time is spent in chains of loads like this."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import request_scales
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import (
    as_uniform,
    load_offsets,
    next_work_item,
    offsets_are_uniform,
    scanned_cursor,
    uniform_cursor,
)
from mixed_mla.kernels.sm90.pipeline import in_each_warp
from mixed_mla.kernels.sm90.prefetch import prefetch_first_tile, prefetch_offsets


@gluon.jit
def _offset_index() -> gl.tensor:
    return gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def request_inputs(params: KernelParams, V: gl.constexpr) -> gl.tuple:
    """The offsets and the scales. Any later, they would wait in DRAM behind the first tiles."""
    if V.layout.has_ids:
        prefetch_offsets(params, V)
        return (), request_scales(params, V)
    else:
        requested = load_offsets(params, _offset_index(), V), request_scales(params, V)
        prefetch_first_tile(params, V)
        return requested


@gluon.jit
def first_work_item(params: KernelParams, offsets: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """And the cursor after it. A ragged batch is taken to be uniform while its offsets are on their way."""
    index = gl.arange(0, 128, in_each_warp(4, 4))
    if V.layout.has_ids:
        EACH: gl.constexpr = 1 if V.qo_indptr_type == "" else 2  # room for 32 sequences beside the made-up ones
        cursor = scanned_cursor(params, index, V, gl.arange(0, 32 * EACH, in_each_warp(EACH, 4)))
        work, cursor = next_work_item(params, cursor, V)
    else:
        work, cursor = next_work_item(params, uniform_cursor(params, V), V)
        if not as_uniform(offsets_are_uniform(params, _offset_index(), V, offsets), index):
            work, cursor = next_work_item(params, scanned_cursor(params, index, V), V)
    return work, cursor
