"""The online softmax, in the accumulating role. Logits are (rows, tokens), and a thread has a part of one row."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.common.indexing import visible_keys
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.softmax import INFINITY, LOWEST
from mixed_mla.kernels.sm90.compat import barrier
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, at, hand_over, in_each_warp, load_word, p_of, read_work
from mixed_mla.kernels.sm90.scores import half_layout, join_halves, take_scores

HEADROOM_BITS = gl.constexpr(8.0)  # p may grow by 2 ** this before the sums are rescaled


class SoftmaxState(NamedTuple):
    row_max: Any  # (rows,)
    sums: Any  # (rows, threads a row)
    unmasked: Any  # tokens from the next tile on that every row sees


@gluon.jit
def _by_thread(block: gl.tensor) -> gl.tensor:
    """(rows, threads a row, the thread's tokens). Reducing over the last axis moves no data."""
    ROWS: gl.constexpr = block.shape[0]
    return block.reshape([ROWS, 4, 2, 8]).permute(0, 1, 3, 2).reshape([ROWS, 256 // ROWS, ROWS // 4])


@gluon.jit
def _per_token(vectors: gl.shared_memory_descriptor, tile: gl.tensor, like: gl.tensor) -> gl.tensor:
    return at(vectors, tile).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _load_bias(shared: Shared, tile: gl.tensor, like: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return load_word(at(shared.bias, tile)) if V.has_one_bias else _per_token(shared.bias, tile, like)


@gluon.jit
def _per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), True)[:, None]


@gluon.jit
def start_softmax(params: KernelParams, shared: Shared, item: gl.tensor, V: gl.constexpr) -> SoftmaxState:
    ROWS: gl.constexpr = V.block_m
    zeros, work = gl.zeros([ROWS, TILE // 2], gl.float32, half_layout(ROWS)), read_work(shared, item)
    sums = gl.sum(_by_thread(join_halves(zeros, zeros)), 2)
    row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, sums.type.layout))
    return SoftmaxState(row_max, sums, visible_keys(params, work, 0) - work.begin)


@gluon.jit
def _logits_of(
    params: KernelParams, shared: Shared, item: gl.tensor, tile: gl.tensor, unmasked: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    scores = take_scores(shared, tile, V)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, scores.type.layout)
    bias = _load_bias(shared, tile, scores, V)
    logits = gl.fma(scores, shared.row_scale.load(BY_ROW)[:, None], bias)
    # Selects, since a NaN in Q must not reach a row that has no keys. The NaN of a page out of range stays.
    if V.layout.has_gaps:
        logits = gl.where(bias > -INFINITY, logits, bias)
    elif unmasked < TILE:
        work, row = read_work(shared, item), gl.arange(0, scores.shape[0], BY_ROW)
        visible = visible_keys(params, work, row) - visible_keys(params, work, 0) + unmasked
        token = gl.arange(0, TILE, gl.SliceLayout(0, scores.type.layout))
        logits = gl.where(token[None, :] < visible[:, None], logits, _load_bias(shared, tile, scores, V) - INFINITY)
    return logits


@gluon.jit
def weigh_tile(
    params: KernelParams, shared: Shared, item: gl.tensor, tile: gl.tensor, state: SoftmaxState, V: gl.constexpr
) -> SoftmaxState:
    """Leaves the tile's p and alpha in shared memory."""
    logits = _logits_of(params, shared, item, tile, state.unmasked, V)
    # Any row_max gives the same softmax, so it moves only when it must, and most tiles need no rescale.
    wanted = gl.max(gl.max(_by_thread(logits), 2), 1) - V.p_bits
    row_max = gl.where(wanted - state.row_max > HEADROOM_BITS, wanted, state.row_max)
    alpha, p = gl.exp2(state.row_max - row_max), gl.exp2(logits - _per_row(row_max, logits))
    scaled = p * _per_token(shared.token_scale, tile, p) if V.scale_blocks else p
    hand_over(shared.taken, tile)
    p_of(shared, tile, V).store((scaled if V.kv_format == "mxfp4" else p).to(V.value_type))
    shared.alpha.store(alpha)
    hopper.fence_async_shared()
    sums = state.sums * alpha[:, None] + gl.sum(_by_thread(p if V.kv_format == "mxfp4" else scaled), 2)
    barrier()
    return SoftmaxState(row_max, sums, state.unmasked - TILE)


@gluon.jit
def any_row_moved(shared: Shared, V: gl.constexpr) -> gl.tensor:
    """Whether some alpha is below 1. As integers, which a warp reduces in one instruction."""
    alpha = shared.alpha.load(in_each_warp(max(V.block_m // 32, 1), 8))
    return gl.min(alpha.to(gl.int32, bitcast=True), 0) < 0x3F800000
