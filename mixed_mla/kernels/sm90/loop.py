"""The attention loop for Hopper, in Gluon, for one warpgroup.

Both products are transposed, so that the cache is the 64-row operand of `wgmma` and the few query rows are its narrow
side: scores are (tokens, rows) and the sums of values are (columns, rows).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.common.combine import Sums, finish_work_item
from mixed_mla.kernels.common.indexing import tensor_scale, visible_keys
from mixed_mla.kernels.common.params import LATENT, KernelParams
from mixed_mla.kernels.common.scheduler import SCAN, WorkItem, next_work_item, take_share
from mixed_mla.kernels.common.softmax import LOG2_E, LOWEST, apply_mask, update_row_max
from mixed_mla.kernels.sm90.dequantize import allocate_factor_table, load_block_scales, store_factors, token_scales
from mixed_mla.kernels.sm90.prefetch import eviction_policy, prefetch_first_tile
from mixed_mla.kernels.sm90.products import Tile, as_rows, start_scoring, value_words, weigh_values
from mixed_mla.kernels.sm90.query import load_query, share_query
from mixed_mla.kernels.sm90.ring import (
    TILE,
    Feed,
    allocate_page_ids,
    allocate_ring,
    fill_stage,
    first_pages,
    next_pages,
    swizzled,
)

_VOTE = gl.constexpr("{ .reg .pred p; setp.gt.f32 p, thread_max, $1; bar.red.or.pred p, 0, p; selp.b32 $0, 1, 0, p; }")


@gluon.jit
def _any_above(values: gl.tensor, LIMIT: gl.constexpr) -> gl.tensor:
    """A vote that costs one barrier. Gluon's own reduction takes two, with trips through shared memory."""
    gl.inline_asm_elementwise("mov.f32 thread_max, 0.0;", "=r", [], gl.int32, is_pure=False, pack=1)
    gl.inline_asm_elementwise("max.f32 thread_max, thread_max, $1;", "=r,f", [values], gl.int32, is_pure=False, pack=1)
    return gl.inline_asm_elementwise(_VOTE, "=r,f", [gl.to_tensor(LIMIT * 1.0)], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def _attend_tiles(
    params: KernelParams, work: WorkItem, score_scale: gl.tensor, policy: gl.tensor, V: gl.constexpr
) -> Sums:
    ROWS: gl.constexpr = V.rows
    STAGES: gl.constexpr = V.stages
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    HAS_BLOCKS: gl.constexpr = V.cache == "mxfp4"
    ring = allocate_ring(V)
    tl.debug_barrier()  # the copies below overwrite what earlier reductions kept in shared memory

    # Q and the first tile are asked for together. The other stages follow Q's stores, which would queue behind them.
    q_latent, q_rope = load_query(params, work, V)
    scales = load_block_scales(params, work, work.begin, V) if HAS_BLOCKS else ()
    feed = Feed(params, work, policy, allocate_page_ids(V) if V.page_size else ring)
    page, second_page = first_pages(feed, 0, V), first_pages(feed, 1, V)
    out_of_bounds = page * 0 != 0  # for each token that this thread copies: has one been on a page out of range?
    for _ in range(1 + params.heads // 256):  # once; ptxas would move the wait for Q ahead of anything but a loop
        out_of_bounds = fill_stage(feed, work.begin, page, 0, V)
    query, row_scale = share_query(q_latent, q_rope, gl.SliceLayout(0, MMA), V)
    for empty in gl.static_range(1, STAGES):
        page = second_page if empty == 1 else first_pages(feed, empty, V)
        out_of_bounds |= fill_stage(feed, work.begin + empty * TILE, page, empty, V)
    row_scale = (row_scale * score_scale)[None, :]
    factors = allocate_factor_table() if HAS_BLOCKS else ring
    shared_weights = gl.allocate_shared_memory(V.operand_type, [TILE, ROWS], swizzled(ROWS))

    visible = visible_keys(params, work, gl.arange(0, ROWS, gl.SliceLayout(0, MMA))) - work.begin
    row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, MMA))
    sums = gl.zeros([TILE, ROWS], gl.float32, MMA)
    values: gl.tuple = (sums, sums, sums, sums, sums, sums, sums, sums)
    stage = 0
    # Here and over the jobs, hoisted addresses would fill the registers and delay the first copy.
    for first in tl.range(work.begin, work.end, TILE, disable_licm=True):
        if HAS_BLOCKS:
            store_factors(factors, scales)
            scales = load_block_scales(params, work, first + TILE, V)
        hopper.async_copy.wait_group(STAGES - 1)
        if V.columns_per_word == 1:
            hopper.fence_async_shared()
        tl.debug_barrier()

        tile = Tile(ring, stage, factors)
        scoring = start_scoring(tile, query, MMA, V)
        first_words = value_words(tile, 0, MMA, V)
        scores = hopper.warpgroup_mma_wait(0, deps=[scoring])
        if HAS_BLOCKS:
            token_scale = token_scales(factors, MMA)
            scores *= token_scale
        scores = apply_mask(scores * row_scale, gl.arange(0, TILE, gl.SliceLayout(1, MMA)), visible, 0)
        visible -= TILE
        # Any top gives the same softmax, so it moves only when a weight would outgrow its type.
        if _any_above(scores - row_max[None, :], V.headroom_bits):
            row_max, alpha = update_row_max(scores, row_max, 0)
            sums *= alpha
            values = [block * alpha for block in values]
        weights = gl.exp2(scores - row_max[None, :])
        sums += weights
        shared_weights.store((weights * (token_scale if HAS_BLOCKS else V.weight_gain)).to(V.operand_type))
        hopper.fence_async_shared()
        tl.debug_barrier()
        values = weigh_values(tile, first_words, shared_weights, values, MMA, V)

        page = next_pages(feed, stage, V)
        tl.debug_barrier()
        out_of_bounds |= fill_stage(feed, first + STAGES * TILE, page, stage, V)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    ring._keep_alive()

    total = gl.sum(sums, 0)
    if V.page_size:
        total = gl.where(gl.max(out_of_bounds.to(gl.int32), 0) == 0, total, float("nan"))
    weighted = as_rows(values, V)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    return Sums(
        weighted, gl.convert_layout(row_max, BY_ROW), gl.convert_layout(total, BY_ROW), gl.arange(0, ROWS, BY_ROW)
    )


@gluon.constexpr_function
def _store_layout(layout: gl.DistributedLinearLayout) -> gl.DistributedLinearLayout | gl.BlockedLayout:
    """Threads that hold neighbouring columns store them as they are. A 16-bit cache's are first regrouped."""
    if [0, 1] not in layout.reg_bases:
        return gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
    return gl.DistributedLinearLayout(sorted(layout.reg_bases), layout.lane_bases, layout.warp_bases, [], layout.shape)


@gluon.jit
def _write_block(pointer: gl.tensor, values: gl.tensor, rows: gl.tensor) -> None:
    TYPE: gl.constexpr = pointer.dtype.element_ty
    LAYOUT: gl.constexpr = _store_layout(gl.to_linear_layout(values.type.layout, values.shape))
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, LATENT, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(pointer + row * LATENT + column, gl.convert_layout(values.to(TYPE), LAYOUT), mask=row < rows)


@gluon.jit
def _laid_out_box(PARTS: gl.constexpr, CHUNKS: gl.constexpr) -> gl.tuple:
    """A thread takes up to 8 parts of a run. More go to other lanes, then to other warps, so loads stay 128 B wide."""
    LANES: gl.constexpr = min(max(PARTS // 8, 1), 4)
    WARPS: gl.constexpr = max(PARTS // 32, 1)
    BOX: gl.constexpr = gl.BlockedLayout([1, 1, 8], [LANES, 32 // LANES, 1], [WARPS, 4 // WARPS, 1], [2, 1, 0])
    FACE: gl.constexpr = gl.SliceLayout(2, BOX)
    return (
        gl.arange(0, PARTS, gl.SliceLayout(1, FACE))[:, None],
        gl.arange(0, CHUNKS, gl.SliceLayout(0, FACE))[None, :],
        gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, BOX)))[None, :][:, None, :],
    )


@gluon.jit
def hopper_kernel(params: KernelParams, V: gl.constexpr) -> None:
    gl.inline_asm_elementwise(".reg .f32 thread_max;", "=r", [], gl.int32, is_pure=False, pack=1)  # for _any_above
    kv_scale = tensor_scale(params, V)
    prefetch_first_tile(params, V)
    at = take_share(params, gl.arange(0, SCAN, gl.BlockedLayout([SCAN // 128], [32], [4], [0])), V)
    while tl.condition(at.unit < at.stop, disable_licm=True):
        work, at = next_work_item(params, at, V)
        if work.rows > 0:
            sums = _attend_tiles(
                params, work, kv_scale * (params.sm_scale * LOG2_E), eviction_policy(at.tiles_per_program, V), V
            )
            finish_work_item(params, work, at.tiles_per_program, sums, kv_scale, _write_block, _laid_out_box, V)
