"""The attention loop for CDNA 4, in Gluon.

Under Triton 3.6, every store to LDS waits for all copies into it. So the waves share their p just where the next tile
is due anyway, and start on the one after it at once:

    score tile i, read its values | await tile i + 1, share p | start tile i + 2 | add the values of tile i
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed

from mixed_mla.kernels.common.epilogue import begin_program, end_program, finish_softmax, finish_work_item, no_slice
from mixed_mla.kernels.common.indexing import load_tensor_scales, visible_keys
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, first_cursor, next_work_item, split_of
from mixed_mla.kernels.common.softmax import apply_mask
from mixed_mla.kernels.common.tiling import Tiling, keep_one_group
from mixed_mla.kernels.gfx950.layouts import ROWS, SCORES, TILE
from mixed_mla.kernels.gfx950.pv import add_tile_values, join_lots, no_acc, read_values
from mixed_mla.kernels.gfx950.qk import add_tile_scores, quantize_query, read_query
from mixed_mla.kernels.gfx950.ring import allocate_ring, await_tile, request_ids, start_tile
from mixed_mla.kernels.gfx950.softmax import join_softmax, join_sums, no_softmax, own_softmax, share_softmax
from mixed_mla.kernels.gfx950.tiling import store_block, wave_box


@gluon.jit
def _attend_tiles(params: KernelParams, work: WorkItem, score_scale: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """acc, row_max and row_sum."""
    acc = no_acc(V)
    row_max, sums = no_softmax()
    if work.begin < work.end:
        ring, stage, ids = allocate_ring(V), work.begin * 0, request_ids(params, work, work.begin, V)
        q: gl.tuple = read_query(params, work, False, V), read_query(params, work, True, V)
        tables, ids = start_tile(params, work, ring, stage, work.begin, ids, V)
        q = [quantize_query(part, V) for part in q]
        await_tile(ring, tables, V)
        tl.debug_barrier()
        if work.begin + TILE < work.end:
            tables, ids = start_tile(params, work, ring, 1 - stage, work.begin + TILE, ids, V)
        visible_to_all = visible_keys(params, work, 0)
        for first in range(work.begin, work.end, TILE):
            scores = gl.zeros([16, TILE], gl.float32, SCORES)
            scores = add_tile_scores(scores, q[0], ring.latent.index(stage), ring.latent_scales, V)
            scores = add_tile_scores(scores, q[1], ring.rope.index(stage), ring.rope_scales, V) * score_scale
            if V.layout.has_ids:
                scores += load_shared_relaxed(ring.bias, gl.SliceLayout(0, SCORES))[None, :]
            if first + TILE > visible_to_all:
                visible = visible_keys(params, work, gl.arange(0, 16, gl.SliceLayout(1, SCORES)))
                scores = apply_mask(scores, gl.arange(0, TILE, gl.SliceLayout(0, SCORES)), visible - first, 1)
            own, stored = own_softmax(scores), read_values(ring, stage, V)

            await_tile(ring, tables, V)
            shared = share_softmax(own)
            tl.debug_barrier()
            if first + 2 * TILE < work.end:
                tables, ids = start_tile(params, work, ring, stage, first + 2 * TILE, ids, V)
            stage = 1 - stage

            row_max, sums, alpha, p = join_softmax(row_max, sums, own, shared)
            acc = add_tile_values(acc, alpha, p, stored)
    return acc, row_max, join_sums(sums)


@gluon.jit
def cdna4_kernel(params: KernelParams, V: gl.constexpr) -> None:
    begin_program(params, V)
    score_scale, value_scale = load_tensor_scales(params, V)
    # Every wave reads the same sequences, so the scheduler's reductions stay within one.
    IN_EACH_WAVE: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 4], [1, 64], [4, 1], [1, 0]))
    at, last = first_cursor(params, gl.arange(0, 256, IN_EACH_WAVE), V), no_slice()
    while tl.condition(at.unit < at.stop, disable_licm=True):
        work, at = next_work_item(params, at, V)
        if work.rows > 0:
            acc, row_max, row_sum = _attend_tiles(params, work, score_scale, V)
            split, row = split_of(work, V), gl.arange(0, 16, ROWS)
            factor = finish_softmax(params, work, split, row, row_max, row_sum, value_scale, V)
            values = join_lots([lot * factor[:, None] for lot in acc])
            last = finish_work_item(
                params, work, split, values, value_scale, Tiling(store_block, wave_box, keep_one_group), V
            )
    end_program(params, last, V)
