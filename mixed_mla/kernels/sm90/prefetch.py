"""Hopper: hints to the L2 cache. None of them can change a result."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import locate_tokens, pages_of
from mixed_mla.kernels.common.params import LATENT, ROPE, KernelParams
from mixed_mla.kernels.common.scheduler import Span, WorkItem, uniform_share
from mixed_mla.kernels.sm90.ring import TILE

# On an H100, evict-first speeds a read of 38 MB up by 13% and one of 151 MB by 6%, and slows one of 1.2 GB by 4%.
_EVICT_FIRST_BYTES = gl.constexpr(256 << 20)
_NEW_POLICY = gl.constexpr("createpolicy.fractional.L2::")


@gluon.jit
def _usual_policy() -> gl.tensor:
    return gl.inline_asm_elementwise(_NEW_POLICY + "evict_normal.b64 $0;", "=l", [], gl.int64, is_pure=True, pack=1)


@gluon.jit
def eviction_policy(tiles_per_program: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """A cache that is read once should not push all else out of L2. Lanes, though, share their tiles through it."""
    first = gl.inline_asm_elementwise(_NEW_POLICY + "evict_first.b64 $0;", "=l", [], gl.int64, is_pure=True, pack=1)
    is_small = tiles_per_program * gl.num_programs(1) <= _EVICT_FIRST_BYTES // (TILE * V.token_bytes)
    return gl.where(is_small, first, _usual_policy()) if V.m_blocks == 1 else _usual_policy()


@gluon.constexpr_function
def _dense_tokens(page_size: int) -> int:
    """The runs of a tile that no page boundary cuts are this long."""
    return math.gcd(page_size, TILE.value)


@gluon.jit
def _prefetch(start: gl.tensor, size: gl.tensor, policy: gl.tensor) -> None:
    """Each thread asks for `size` bytes, unless that is not positive."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, $3; }",
        "=r,l,r,l",
        [start, size, policy],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def prefetch_first_tile(params: KernelParams, V: gl.constexpr) -> None:
    """Starts on the Q and the tile that a uniform batch would need first, while memory waits for the real lengths."""
    at = uniform_share(params)
    begin = (at.unit - at.sequence_unit) * TILE
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    if (at.unit < at.stop) & (gl.program_id(0) == 0) & (params.token_stride == V.token_bytes):
        q_stride = params.heads * (LATENT + ROPE)
        is_dense = (params.q_head_stride == LATENT + ROPE) & (params.q_token_stride == q_stride)
        if V.page_size:
            is_dense &= params.q_batch_stride == params.q_len * q_stride
        first_query = params.q + (at.sequence * params.q_len).to(gl.int64) * q_stride
        _prefetch(first_query, gl.where(is_dense & (thread == 0), q_stride * 2, 0), _usual_policy())

        end = gl.minimum(begin + TILE, params.kv_len)
        work = WorkItem(
            at.sequence, Span(0, 0, at.sequence * params.kv_len, params.kv_len, True), 0, 0, begin, end, 0, 0
        )
        RUN: gl.constexpr = _dense_tokens(V.page_size)
        token = begin + (thread % 32 * 4 + thread // 32) * RUN  # spread over the warps, which ask one lane at a time
        start, _, readable = locate_tokens(params, work, token, pages_of(params, work, token, V), V)
        size = gl.where(readable, gl.minimum(end - token, RUN) * V.token_bytes, 0)
        _prefetch(start, size, eviction_policy(at.tiles_per_program, V))
