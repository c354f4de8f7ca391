"""Hints to the L2 cache. None of them can change a result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.indexing import query_pointers
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, uniform_start
from mixed_mla.kernels.sm90.pipeline import TILE

# On an H100, evict-first speeds a read of 38 MB up by 13% and one of 151 MB by 6%, and slows one of 1.2 GB by 4%.
_EVICT_FIRST_BYTES = gl.constexpr(256 << 20)
_NEW_POLICY = gl.constexpr("createpolicy.fractional.L2::")


@gluon.jit
def _usual_policy() -> gl.tensor:
    return gl.inline_asm_elementwise(_NEW_POLICY + "evict_normal.b64 $0;", "=l", [], gl.int64, is_pure=True, pack=1)


@gluon.jit
def eviction_policy(quota: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """A cache that is read once should not push all else out of L2. M blocks, though, share their tiles through it."""
    first = gl.inline_asm_elementwise(_NEW_POLICY + "evict_first.b64 $0;", "=l", [], gl.int64, is_pure=True, pack=1)
    is_small = quota * gl.num_programs(1) <= _EVICT_FIRST_BYTES // (TILE * V.row_bytes)
    return gl.where(is_small & (gl.num_programs(0) == 1), first, _usual_policy())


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
def _prefetch_lines(vector: gl.tensor, last: gl.tensor) -> None:
    entry = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) % 32 * 16, last)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [vector + entry], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_offsets(params: KernelParams, V: gl.constexpr) -> None:
    """Those of the first 500 sequences, while the roles are starting."""
    if V.qo_indptr_type != "":
        _prefetch_lines(params.qo_indptr, params.batch)
    if V.kv_indptr_type != "":
        _prefetch_lines(params.kv_indptr, params.batch)
    if V.kv_lens_type != "":
        _prefetch_lines(params.kv_lens, gl.maximum(params.batch - 1, 0))


@gluon.jit
def _prefetch_rows(starts: gl.tensor, wanted: gl.tensor, BYTES: gl.constexpr) -> None:
    """That many bytes from each start."""
    line = gl.arange(0, max(BYTES // 128, 1), gl.SliceLayout(0, starts.type.layout.parent))[None, :] * 128
    operands = [starts.to(gl.pointer_type(gl.uint8))[:, None] + line, wanted.to(gl.int32)[:, None]]
    ASSEMBLY: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    gl.inline_asm_elementwise(ASSEMBLY, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_query(params: KernelParams, work: WorkItem, V: gl.constexpr) -> None:
    """A wide Q is staged in several steps, which would otherwise each wait for DRAM."""
    if V.is_wide:
        row = gl.arange(0, TILE, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])))
        latent, rope = query_pointers(params, work, row)
        SIZE: gl.constexpr = 1 if V.q_type == "e4m3fn" else 2
        _prefetch_rows(latent, row < work.rows, V.latent * SIZE)
        if V.rope:
            _prefetch_rows(rope, row < work.rows, V.rope * SIZE)


@gluon.jit
def prefetch_first_tile(params: KernelParams, V: gl.constexpr) -> None:
    """Starts on the Q and the tile that a uniform ragged batch would need first, while the real lengths are loading."""
    if not V.layout.has_ids:
        sequence, sequence_unit = uniform_start(params)
        first = (gl.program_id(1) * params.uniform_quota - sequence_unit) * TILE
        if (sequence < params.batch) & (gl.program_id(0) == 0) & (params.page_stride == V.row_bytes):
            thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
            # Q first, so that it is staged while the tile arrives. Only where it is dense, as the competition's is.
            q = params.q + (sequence * params.q_len).to(gl.int64) * params.q_token_stride
            is_dense = (params.q_head_stride == V.latent + V.rope) & (params.q_rope_offset > 0) & (params.q_len > 0)
            size = params.heads * ((V.latent + V.rope) * (1 if V.q_type == "e4m3fn" else 2))
            _prefetch(q, gl.where(is_dense & (params.q_sequence_skip == 0) & (thread == 0), size, 0), _usual_policy())

            tile = params.kv + (sequence * params.uniform_kv_len + first).to(gl.int64) * V.row_bytes
            size = gl.minimum(params.uniform_kv_len - first, TILE) * V.row_bytes
            _prefetch(tile, gl.where(thread == 0, size, 0), eviction_policy(params.uniform_quota, V))
