"""The scoring role, one warpgroup: Q times each tile, and the online softmax. Scores are (tokens, rows)."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixed_mla.kernels.common.epilogue import finish_softmax
from mixed_mla.kernels.common.indexing import load_tensor_scales, visible_keys
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, count_tiles, split_of
from mixed_mla.kernels.common.softmax import INFINITY, LOWEST
from mixed_mla.kernels.sm90.compat import any_above, barrier, leave, meet_other_roles
from mixed_mla.kernels.sm90.pipeline import (
    FLAT,
    ROW_MAJOR,
    TILE,
    Shared,
    at,
    hand_over,
    in_each_warp,
    p_of,
    read_work,
    receive,
    wait_for,
)
from mixed_mla.kernels.sm90.qk import finish_scores, score_layout, start_scores
from mixed_mla.kernels.sm90.query import allocate_query, stage_query

_HEADROOM_BITS = gl.constexpr(8.0)  # p may grow by 2 ** this before the sums are rescaled
_THREAD_A_ROW = gl.constexpr(gl.BlockedLayout([4, 1], [1, 32], [1, 4], [1, 0]))


class _Rows(NamedTuple):
    """The role's own shared memory. In registers, these would leave a wide loop too few for its products."""

    query: Any
    row_max: Any
    parts: Any  # (4, rows): a maximum or a sum from each warp


@gluon.jit
def _by_thread(scores: gl.tensor) -> gl.tensor:
    """(warp, the thread's two tokens, lane / 4, rows). Reducing over the second axis moves no data."""
    return scores.reshape([4, 2, 8, scores.shape[1]])


@gluon.jit
def _per_token(vectors: gl.shared_memory_descriptor, tile: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return at(vectors, tile).load(gl.SliceLayout(1, score_layout(V)))[:, None]


@gluon.jit
def _exchange(by_warp: gl.tensor, parts: gl.shared_memory_descriptor) -> gl.tensor:
    """Gives one thread a row all four warps' values for it. That takes one barrier, and Gluon's reduction two."""
    parts.store(by_warp)
    barrier()
    return parts.load(_THREAD_A_ROW)


@gluon.jit
def _mask_tile(
    params: KernelParams, work: WorkItem, logits: gl.tensor, bias: gl.tensor, unmasked: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """Every row sees the first `unmasked` tokens. The NaN of a page out of range stays."""
    row = gl.arange(0, logits.shape[1], gl.SliceLayout(0, score_layout(V)))
    visible = visible_keys(params, work, row) - visible_keys(params, work, 0) + unmasked
    token = gl.arange(0, TILE, gl.SliceLayout(1, score_layout(V)))
    return gl.where(token[:, None] < visible[None, :], logits, bias - INFINITY)


@gluon.jit
def _outgrows(logits: gl.tensor, row_max: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Whether some p would be too large for its type. It is a barrier."""
    larger = gl.max(_by_thread(logits), 1).reshape([32, logits.shape[1]])
    excess = larger - gl.convert_layout(row_max, gl.SliceLayout(0, larger.type.layout))[None, :]
    excess = excess.reshape([32, logits.shape[1] // 8, 4, 2])
    return any_above(gl.max(gl.max(excess, 3), 1), V.p_bits + _HEADROOM_BITS)


@gluon.jit
def _move_row_max(rows: _Rows, logits: gl.tensor, alpha: gl.shared_memory_descriptor, V: gl.constexpr) -> None:
    old_max = rows.row_max.load(gl.SliceLayout(0, _THREAD_A_ROW))
    largest = gl.max(_exchange(gl.max(gl.max(_by_thread(logits), 1), 1), rows.parts), 0)
    new_max = gl.maximum(old_max, largest - V.p_bits)
    alpha.store(gl.exp2(old_max - new_max))
    rows.row_max.store(new_max)
    barrier()


@gluon.jit
def _score_item(
    params: KernelParams, shared: Shared, rows: _Rows, item: gl.tensor, first_tile: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """Returns the count of tiles after it, and row_sum."""
    ROWS: gl.constexpr = V.block_m
    BY_ROW: gl.constexpr = gl.SliceLayout(0, score_layout(V))
    work = read_work(shared, item)
    stop_tile = first_tile + count_tiles(work.end - work.begin, V)
    unmasked = visible_keys(params, work, 0) - work.begin
    sums = gl.sum(_by_thread(gl.zeros([TILE, ROWS], gl.float32, score_layout(V))), 1).reshape([32, ROWS])
    for tile in tl.range(first_tile, stop_tile, disable_licm=True):
        wait_for(shared.loaded, tile)
        if not V.dequantizes_rope:
            hopper.fence_async_shared()
        started = start_scores(shared, tile, rows.query, tile > first_tile, V)
        bias, row_scale = _per_token(shared.bias, tile, V), rows.query.row_scale.load(BY_ROW)  # beside the last product
        scores = finish_scores(started, shared, tile, V)
        row_max = rows.row_max.load(BY_ROW)
        if V.kv_format == "mxfp4":
            scores *= _per_token(shared.token_scale, tile, V)
        logits = gl.fma(scores, row_scale[None, :], bias)
        # Selects, since a NaN in Q must not reach a row that has no keys.
        if V.layout.has_gaps:
            logits = gl.where(bias > -INFINITY, logits, bias)
        elif unmasked < TILE:
            logits = _mask_tile(params, read_work(shared, item), logits, bias, unmasked, V)
        unmasked -= TILE

        # Any row_max gives the same softmax, so most tiles need one vote instead of a reduction and a rescale.
        moves = _outgrows(logits, row_max, V)
        if moves:
            _move_row_max(rows, logits, at(shared.alpha, tile), V)
            sums *= at(shared.alpha, tile).load(gl.SliceLayout(0, sums.type.layout))[None, :]
            row_max = rows.row_max.load(BY_ROW)
        rescaled = (moves & (tile > first_tile)).to(gl.int32)
        at(shared.rescaled, tile).store(gl.full([1], rescaled, gl.int32, in_each_warp(1, 4)))

        p = gl.exp2(logits - row_max[None, :])
        scaled = p * _per_token(shared.token_scale, tile, V) if V.scale_blocks else p
        p_of(shared, tile, V).store((scaled if V.kv_format == "mxfp4" else p).to(V.value_type))
        sums += gl.sum(_by_thread(p if V.kv_format == "mxfp4" else scaled), 1).reshape([32, ROWS])
        hopper.fence_async_shared()
        barrier()
        mbarrier.arrive(at(shared.scored, tile), pred=tile + 1 == stop_tile if V.stagger else True)
    return stop_tile, gl.sum(_exchange(gl.sum(sums.reshape([4, 8, ROWS]), 1), rows.parts), 0)


@gluon.jit
def score_role(params: KernelParams, shared: Shared, V: gl.constexpr) -> None:
    ROWS: gl.constexpr = V.block_m
    score_scale, value_scale = load_tensor_scales(params, V)
    row_max = gl.allocate_shared_memory(gl.float32, [ROWS], FLAT)
    rows = _Rows(allocate_query(V), row_max, gl.allocate_shared_memory(gl.float32, [4, ROWS], ROW_MAJOR))
    item, tile = gl.to_tensor(0), gl.to_tensor(0)
    meet_other_roles()
    while tl.condition(receive(shared, item), disable_licm=True):
        row_max.store(gl.full([ROWS], LOWEST, gl.float32, gl.BlockedLayout([1], [32], [4], [0])))
        stage_query(params, read_work(shared, item), rows.query, score_scale, V)
        if V.holds_copies:
            mbarrier.arrive(shared.staged.index(0), pred=item == 0)
        tile, row_sum = _score_item(params, shared, rows, item, tile, V)

        work, row = read_work(shared, item), gl.arange(0, ROWS, row_sum.type.layout)
        largest = row_max.load(row_sum.type.layout)
        factor = finish_softmax(params, work, split_of(work, V), row, largest, row_sum, value_scale, V)
        at(shared.factor, item).store(factor)
        hand_over(shared.summed, item)
        item += 1
    leave()
