"""The Hopper loop for one warpgroup, which does every step in turn. It is for 16 query rows on a ragged cache.

With no hand-overs it answers a small call 1 to 2 us sooner than the warp-specialised loop, and two programs fit on an
SM. But its ring drains at the end of each work item. Scores are (tokens, rows).
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from mixed_mla.kernels.common.epilogue import begin_program, end_program, finish_softmax, finish_work_item, no_slice
from mixed_mla.kernels.common.indexing import fold_scales, locate_tokens, visible_keys
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, count_tiles, next_work_item, split_of
from mixed_mla.kernels.common.softmax import LOWEST, apply_mask
from mixed_mla.kernels.common.tiling import Tiling
from mixed_mla.kernels.sm90.compat import barrier
from mixed_mla.kernels.sm90.copies import copied_tokens, ring_addresses, start_copies
from mixed_mla.kernels.sm90.pipeline import FLAT, ROW_MAJOR, TILE, Shared, allocate_shared, in_each_warp, p_of
from mixed_mla.kernels.sm90.prefetch import eviction_policy
from mixed_mla.kernels.sm90.pv import acc_layout, multiply_values, read_values, scale_rows, zero_acc
from mixed_mla.kernels.sm90.qk import multiply_keys
from mixed_mla.kernels.sm90.query import allocate_query, request_query, stage_query
from mixed_mla.kernels.sm90.scales import load_tables, scale_layout, store_tables, token_scales
from mixed_mla.kernels.sm90.softmax import HEADROOM_BITS
from mixed_mla.kernels.sm90.start import first_work_item, request_inputs
from mixed_mla.kernels.sm90.tiling import combine_box, gather_groups, store_block

_ROWS_AS_SCORED = gl.constexpr(gl.BlockedLayout([4, 2], [8, 4], [4, 1], [1, 0]))
_THREAD_A_ROW = gl.constexpr(gl.BlockedLayout([4, 1], [2, 16], [4, 1], [1, 0]))


class _Source(NamedTuple):
    """What the copies of one work item need."""

    params: Any
    work: Any
    addresses: Any
    policy: Any


@gluon.jit
def _fill_place(source: _Source, shared: Shared, tile: gl.tensor, V: gl.constexpr) -> None:
    """Starts one group of copies, which is empty past the item's end. Tiles count from 0 in each item."""
    first = source.work.begin + tile * TILE
    if first < gl.maximum(source.work.end, 1):  # an empty sequence has one tile, which must be zeros
        tokens = locate_tokens(source.params, source.work, copied_tokens(first), first, V)
        start_copies(shared, source.addresses, tile, tokens, source.policy, V)
    async_copy.commit_group()


@gluon.jit
def _tables_of(params: KernelParams, work: WorkItem, tile: gl.tensor, V: gl.constexpr) -> gl.tuple:
    token = work.begin + tile * TILE + gl.arange(0, TILE, gl.SliceLayout(1, scale_layout(V.scale_blocks)))
    return load_tables(locate_tokens(params, work, token, token, V), V)


@gluon.jit
def _exchange(by_warp: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Gives each thread all four warps' values for its rows. That takes one barrier, and Gluon's reduction two."""
    parts = gl.allocate_shared_memory(gl.float32, by_warp.shape, ROW_MAJOR, by_warp)
    barrier()
    return parts.load(LAYOUT)


@gluon.jit
def _raise_row_max(row_max: gl.tensor, logits: gl.tensor, V: gl.constexpr) -> gl.tensor:
    by_warp = gl.max(logits.reshape([4, 16, 16]), 1)
    largest = gl.max(_exchange(by_warp, _ROWS_AS_SCORED), 0)
    return gl.maximum(row_max, gl.convert_layout(largest, row_max.type.layout, True) - V.p_bits)


@gluon.jit
def _share_p(shared: Shared, tile: gl.tensor, exponents: gl.tensor, V: gl.constexpr) -> gl.tensor:
    p = gl.exp2(exponents)
    scaled = p * token_scales(shared, tile, p) if V.scale_blocks else p
    p_of(shared, tile, V).store(scaled.to(V.value_type).permute(1, 0))
    hopper.fence_async_shared()
    return p


@gluon.jit
def _weigh_tile(
    shared: Shared,
    votes: gl.shared_memory_descriptor,
    tile: gl.tensor,
    logits: gl.tensor,
    state: gl.tuple,
    V: gl.constexpr,
) -> gl.tuple:
    """Leaves p in shared memory. Any row_max gives the same softmax, so the old one is tried first, and the warps say
    at the same barrier whether some p outgrew its type."""
    row_max, sums, acc = state
    if tile == 0:
        row_max = _raise_row_max(row_max, logits, V)
    exponents = logits - row_max[None, :]
    excess = gl.max(gl.max(gl.max(exponents.reshape([4, 2, 8, 2, 4, 2]), 5), 3), 1).reshape([4, 32])
    votes.store(gl.max((excess > V.p_bits + HEADROOM_BITS).to(gl.int32), 1))
    p = _share_p(shared, tile, exponents, V)
    barrier()
    if gl.max(votes.load(in_each_warp(4, 4)), 0) != 0:
        new_max = _raise_row_max(row_max, logits, V)
        alpha = gl.exp2(row_max - new_max)[None, :]
        row_max, sums, acc = new_max, sums * alpha, [block * alpha for block in acc]
        p = _share_p(shared, tile, logits - row_max[None, :], V)
        barrier()
    return row_max, sums + p, acc


@gluon.jit
def _attend_tiles(source: _Source, shared: Shared, score_scale: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """acc, row_max and row_sum."""
    ROWS: gl.constexpr = V.block_m
    LAYOUT: gl.constexpr = acc_layout(V)
    params, work, tile = source.params, source.work, gl.to_tensor(0)
    query, votes = allocate_query(V), gl.allocate_shared_memory(gl.int32, [4], FLAT)
    # Q and the first tile are asked for together. The other tiles follow Q's stores, which would queue behind them.
    words, tables = request_query(params, work, 0, V), _tables_of(params, work, tile, V) if V.scale_blocks else ()
    for empty in tl.range(gl.program_id(2), V.stages, disable_licm=True):  # from 0, but not to be unrolled
        _fill_place(source, shared, empty, V)
        if empty == 0:
            shared.row_scale.store(stage_query(params, work, words, query, V)[0] * score_scale)
            barrier()
    row_scale = shared.row_scale.load(gl.SliceLayout(0, LAYOUT))[None, :]
    visible = visible_keys(params, work, gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))) - work.begin
    row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, LAYOUT))
    acc = zero_acc(V)
    sums = acc[0]
    for tile in tl.range(count_tiles(work.end - work.begin, V), disable_licm=True):
        if V.scale_blocks:
            store_tables(shared, tile, tables, V)
            tables = _tables_of(params, work, tile + 1, V)
        async_copy.wait_group(V.stages - 1)
        if not V.dequantizes_rope:
            hopper.fence_async_shared()
        barrier()
        scores = gl.convert_layout(multiply_keys(shared, tile, query, V), LAYOUT, True)
        first_values = read_values(shared, tile, 0, 0, V)
        logits = apply_mask(scores * row_scale, gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)), visible, 0)
        visible -= TILE
        row_max, sums, acc = _weigh_tile(shared, votes, tile, logits, (row_max, sums, acc), V)
        acc = multiply_values(shared, tile, first_values, acc, V)
        barrier()
        _fill_place(source, shared, tile + V.stages, V)
    shared.row_scale.store(row_max)
    row_sum = gl.sum(_exchange(gl.sum(sums.reshape([4, 16, 16]), 1), _THREAD_A_ROW), 0)
    return acc, shared.row_scale.load(row_sum.type.layout), row_sum


@gluon.jit
def single_warpgroup_kernel(params: KernelParams, V: gl.constexpr) -> None:
    gl.static_assert(V.block_m == 16 and not V.layout.has_ids and V.kv_format != "fp8_ds_mla")
    offsets, scales = request_inputs(params, V)
    shared = allocate_shared(V)
    addresses = ring_addresses(shared, V)
    work, cursor = first_work_item(params, offsets, V)
    begin_program(params, V)
    last = no_slice()
    while tl.condition(work.rows > 0, disable_licm=True):  # hoisted addresses would delay the first copy
        score_scale, value_scale = fold_scales(params, scales)
        source = _Source(params, work, addresses, eviction_policy(cursor.quota, V))
        acc, row_max, row_sum = _attend_tiles(source, shared, score_scale, V)
        split, row = split_of(work, V), gl.arange(0, row_max.shape[0], row_max.type.layout)
        values = scale_rows(acc, finish_softmax(params, work, split, row, row_max, row_sum, value_scale, V), shared, V)
        last = finish_work_item(
            params, work, split, values, value_scale, Tiling(store_block, combine_box, gather_groups), V
        )
        work, cursor = next_work_item(params, cursor, V)
    end_program(params, last, V)
    shared.latent._keep_alive()
