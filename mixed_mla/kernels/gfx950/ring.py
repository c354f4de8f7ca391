"""The two tiles in LDS, and the copies that fill them straight from memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4.async_copy import commit_group, global_load_to_shared, wait_group

from mixed_mla.kernels.common.indexing import locate_tokens
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.common.softmax import INFINITY
from mixed_mla.kernels.gfx950.layouts import TILE, bit_bases, runs_from


class Ring(NamedTuple):
    latent: Any  # (2, tokens, bytes)
    rope: Any
    # The tables of the tile that is being scored. They pass through registers, since scales may lie at any address.
    latent_scales: Any  # (tokens, blocks); only MXFP4 has any
    rope_scales: Any
    bias: Any  # (tokens,): -inf for no token, and NaN for one that is out of range; only layouts with ids have any


@gluon.constexpr_function
def _offset_bases(width: int) -> list[list[int]]:
    """The (token, byte) that each bit of an offset into a tile stands for.

    A wave copies 1 KiB at a time, up to 128 bytes of each token. Neighbouring tokens go to different KiB, so padding
    each with 16 bytes spreads 16 tokens over all banks, which suits the reads for both products.
    """
    byte, token = bit_bases(width, 1), bit_bases(128, 0)
    apart = len(byte[:7]) - 3
    return byte[:7] + token[apart:][::-1] + token[:apart] + byte[7:]


@gluon.constexpr_function
def _tile_layout(width: int) -> gl.PaddedSharedLayout:
    return gl.PaddedSharedLayout([[1024, 16]], _offset_bases(width), [], [128, width])


@gluon.constexpr_function
def _copy_layout(width: int) -> gl.SliceLayout:
    """Lanes write LDS in order, 16 bytes each. It is a slice, since Triton 3.6 copies in no bare linear layout."""
    bases = [[*basis, 0] for basis in _offset_bases(width)]
    return gl.SliceLayout(
        2, gl.DistributedLinearLayout(bases[:4] + bases[12:], bases[4:10], bases[10:12], [], [128, width, 1])
    )


@gluon.jit
def allocate_ring(V: gl.constexpr) -> Ring:
    ROPE: gl.constexpr = V.rope_bytes
    return Ring(
        gl.allocate_shared_memory(gl.uint8, [2, TILE, 8 * ROPE], _tile_layout(8 * ROPE)),
        gl.allocate_shared_memory(gl.uint8, [2, TILE, ROPE], _tile_layout(ROPE)),
        gl.allocate_shared_memory(gl.uint8, [TILE, 16], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.uint8, [TILE, 2], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.float32, [TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def _tile_tokens(work: WorkItem, first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """As the copies of latent and rope columns divide them, and as the tables do. A short tile repeats its last."""
    TABLES: gl.constexpr = gl.BlockedLayout([1, 8], [32, 2], [4, 1], [1, 0])
    return [
        gl.minimum(gl.arange(0, TILE, gl.SliceLayout(1, layout)), work.end - 1 - first) + first
        for layout in (_copy_layout(8 * V.rope_bytes), _copy_layout(V.rope_bytes), TABLES)
    ]


@gluon.jit
def request_ids(params: KernelParams, work: WorkItem, first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    return [V.layout.load_ids(params, work, token, V) for token in _tile_tokens(work, first, V)]


@gluon.jit
def start_tile(
    params: KernelParams, work: WorkItem, ring: Ring, stage: gl.tensor, first: gl.tensor, ids: gl.tuple, V: gl.constexpr
) -> gl.tuple:
    """Returns its tables, for `await_tile`, and the next tile's ids.

    A mask puts each copy behind a branch, so Q's first bytes stand in for a token that is not readable. Only a gap in
    an FP8 list cannot do with that, as they may hold the code of NaN.
    """
    token = _tile_tokens(work, first, V)
    for part in gl.static_range(2):
        tile, tokens = ring[part].index(stage), locate_tokens(params, work, token[part], ids[part], V)
        readable = tokens.readable | (not V.layout.has_ids)
        start = gl.where(readable, tokens[part], params.q.to(params.kv.dtype))
        pointers = runs_from(gl.multiple_of(start, 16), tile.shape[1])  # from 3.8, a select loses the alignment
        if V.layout.has_gaps and V.kv_format == "fp8":
            global_load_to_shared(tile, pointers, readable[:, None], 0)
        else:
            global_load_to_shared(tile, pointers)
    commit_group()
    tokens = locate_tokens(params, work, token[2], ids[2], V)
    tables: gl.tuple = (gl.where(tokens.readable, 0.0, gl.where(tokens.out_of_bounds, float("nan"), -INFINITY)),)
    if V.kv_format == "mxfp4":
        readable = tokens.readable[:, None] | (not V.layout.has_ids)
        tables += (
            gl.load(runs_from(tokens.scales, 16), readable, 0),
            gl.load(runs_from(tokens.scales + 16, 2), readable, 0),
        )
    return tables, request_ids(params, work, first + TILE, V)


@gluon.jit
def await_tile(ring: Ring, tables: gl.tuple, V: gl.constexpr) -> None:
    """The tile may be read after the next barrier."""
    wait_group(0)
    if V.layout.has_ids:
        ring.bias.store(tables[0])
    if V.kv_format == "mxfp4":
        ring.latent_scales.store(tables[1])
        ring.rope_scales.store(tables[2])
