"""Hopper: a ring of cache tiles in shared memory, filled by asynchronous copies.

The ring is made of cells, each the size of one tile's rope columns. A stage is nine of them:

    | latent slab 0 | latent slab 1 | ... | rope |        a slab is 64 tokens x 128 bytes, swizzled for the tensor cores

The copies are inline assembly because Triton's own drop L2 eviction hints. They address the ring from the start of
shared memory, where Triton puts a kernel's largest buffer; a test checks that it does.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from mixed_mla.kernels.common.indexing import locate_tokens, page_out_of_bounds, pages_of, table_entries
from mixed_mla.kernels.common.params import LATENT, ROPE

TILE = gl.constexpr(64)  # tokens: the M of a warpgroup's matrix instruction
SLAB_WORDS = gl.constexpr(64)
CELLS = gl.constexpr(9)


class Feed(NamedTuple):
    """What the copies for one job need."""

    params: Any
    work: Any
    policy: Any  # for L2
    page_ids: Any  # (stages, tokens) in shared memory, when paged: those of the tile that refills each stage


@gluon.constexpr_function
def swizzled(words: int) -> gl.NVMMASharedLayout:
    """For rows of that many 16-bit words."""
    return gl.NVMMASharedLayout(min(words * 2, 128), 16)


@gluon.jit
def allocate_ring(V: gl.constexpr) -> gl.shared_memory_descriptor:
    WORDS: gl.constexpr = ROPE // V.columns_per_word
    return gl.allocate_shared_memory(gl.int16, [V.stages * CELLS, TILE, WORDS], swizzled(WORDS))


@gluon.jit
def ring_words(
    ring: gl.shared_memory_descriptor, stage: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr, V: gl.constexpr
) -> gl.shared_memory_descriptor:
    """(64 tokens, COUNT words from the FIRST), within one slab. The rope columns have fewer."""
    CELL: gl.constexpr = FIRST // SLAB_WORDS * V.columns_per_word
    WORDS: gl.constexpr = SLAB_WORDS if CELL < CELLS - 1 else ring.shape[2]
    WORD_TYPE: gl.constexpr = V.operand_type if V.columns_per_word == 1 else gl.int16
    slab = ring.index(stage * CELLS + CELL)._reinterpret(WORD_TYPE, [TILE, WORDS], swizzled(WORDS))
    return slab.slice(FIRST % SLAB_WORDS, COUNT, 1) if COUNT < WORDS else slab


@gluon.constexpr_function
def _copy_assembly(slabs: int, page_size: int) -> str:
    """Copies a thread's 16 bytes of each slab of one token, then of its rope columns unless $2 is negative.

    $1 and $2 are the targets, $3 the source, $4 the bytes to read of each 16 (the rest become zeros), $5 the L2 policy.
    """
    whole_lines = ".L2::128B" if page_size % 4 == 0 else ""  # else a line may end in another page, which is not needed
    copy = "cp.async.cg.shared.global.L2::cache_hint" + whole_lines + " [{}], [$3+{}], 16, $4, $5;"
    latent = " ".join(copy.format(f"$1+{slab * 8192}", slab * 128) for slab in range(slabs))
    return f"{{ .reg .pred p; {latent} setp.ge.s32 p, $2, 0; @p {copy.format('$2', slabs * 128)} }}"


@gluon.jit
def _swizzle(slab: gl.tensor, row: gl.tensor, byte: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """The address of a 16-byte piece among rows of WIDTH bytes, as `swizzled` lays them out.

    The XOR must come last: given a sum with a uniform term, ptxas 12.8 encodes a hinted copy as an illegal instruction.
    """
    place = row * WIDTH + byte
    return (slab + place) ^ ((place >> 3) & (WIDTH - 16))


@gluon.jit
def _copied_tokens(first: gl.tensor) -> gl.tensor:
    """A tile's tokens as the copies divide them: eight threads a token."""
    return first + gl.arange(0, TILE, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])))


@gluon.jit
def allocate_page_ids(V: gl.constexpr) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = V.stages
    return gl.allocate_shared_memory(gl.int32, [STAGES, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def first_pages(feed: Feed, stage: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """The page ids of a stage's first tile."""
    return pages_of(feed.params, feed.work, _copied_tokens(feed.work.begin + stage * TILE), V)


@gluon.jit
def next_pages(feed: Feed, stage: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Those of its next, which came with its last. A load would wait in line behind the copies."""
    zeros = _copied_tokens(0) * 0
    return feed.page_ids.index(stage).load(zeros.type.layout) if V.page_size else zeros


@gluon.jit
def fill_stage(feed: Feed, first: gl.tensor, page: gl.tensor, stage: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Starts one group of copies, which is empty past the job's end. Tokens that may not be read arrive as zeros.

    Returns whether each token is live on a page that is out of range.
    """
    params, work, token = feed.params, feed.work, _copied_tokens(first)
    ROPE_BYTES: gl.constexpr = ROPE * 2 // V.columns_per_word
    LATENT_BYTES: gl.constexpr = LATENT * 2 // V.columns_per_word
    if first < work.end:
        start, _, readable = locate_tokens(params, work, token, page, V)
        row = _copied_tokens(0)[:, None]
        byte = gl.arange(0, 8, gl.SliceLayout(0, row.type.layout))[None, :] * 16
        ring = gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, is_pure=True, pack=1)
        target = ring + stage * (CELLS * TILE * ROPE_BYTES)
        rope_target = gl.where(byte < ROPE_BYTES, _swizzle(target + TILE * LATENT_BYTES, row, byte, ROPE_BYTES), -1)
        size = gl.where(readable, 16, 0)[:, None]
        gl.inline_asm_elementwise(
            _copy_assembly(LATENT_BYTES // 128, V.page_size),
            "=r,r,r,l,r,l",
            [_swizzle(target, row, byte, 128), rope_target, start[:, None] + byte, size, feed.policy],
            gl.int32,
            is_pure=False,
            pack=1,
        )
        if V.page_size:
            ahead = first + V.stages * TILE + gl.arange(0, TILE, gl.BlockedLayout([1], [32], [4], [0]))
            entries = table_entries(params, work, ahead, V)
            async_copy.async_copy_global_to_shared(feed.page_ids.index(stage), entries, ahead < work.end)
    async_copy.commit_group()
    return (token < work.end) & page_out_of_bounds(params, page, V)
