"""The scores of a tile.

Keys go to the scaled MFMA as they are stored. Q goes as MXFP8 twice, rounded and then the remainder. Together those
hold all 8 bits of a bf16, down to 2 ** -9 of the largest among its 32 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import get_mfma_scale_layout, mfma_scaled
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed

from mixed_mla.kernels.common.indexing import query_pointers
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.common.softmax import INFINITY, exponent_of, fitting_scales
from mixed_mla.kernels.gfx950.layouts import SCORES, TILE, relabel, row_vectors, runs_from
from mixed_mla.kernels.portable.loop import load_query

_Q = gl.constexpr(gl.DotOperandLayout(0, SCORES.value, 16))
_KEYS = gl.constexpr(gl.DotOperandLayout(1, SCORES.value, 16))


@gluon.jit
def read_query(params: KernelParams, work: WorkItem, IS_ROPE: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """The waves divide the latent columns. Each takes all the rope columns, as it will multiply them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16 if IS_ROPE else 32], [16, 4], [1, 4], [0, 1])
    start = query_pointers(params, work, gl.arange(0, 16, gl.SliceLayout(1, LAYOUT)))[IS_ROPE]
    return load_query(runs_from(start, 64 if IS_ROPE else 512), V)


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.join(left, right).permute(0, 2, 1).reshape(16, 2 * left.shape[1])


@gluon.jit
def quantize_query(q: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The scales, and the two parts. Rope's lie side by side, which fills the 128 columns of one instruction."""
    BLOCKS: gl.constexpr = q.shape[1] // 32
    q = q.reshape(16, BLOCKS, 32)
    largest = gl.max(gl.abs(q), 2)
    grow, shrink = fitting_scales(largest, 8)
    q = (q * grow[:, :, None]).reshape(16, BLOCKS * 32)
    rounded = q.to(gl.float8e4nv)
    remainder = (q - rounded.to(gl.float32)).to(gl.float8e4nv)
    scales = gl.where(largest < INFINITY, exponent_of(shrink), 255).to(gl.uint8)  # the cast saturates infinity
    if BLOCKS == 2:
        scales = _side_by_side(scales, scales)
        parts: gl.tuple = (relabel(_side_by_side(rounded, remainder), _Q),)
    else:  # Registers are short, so what fits stays in LDS.
        rounded = gl.allocate_shared_memory(gl.float8e4nv, [16, 512], row_vectors(16, 512), rounded)
        rounded = rounded.load(_Q) if V.kv_format == "fp8" else rounded
        parts = rounded, gl.allocate_shared_memory(gl.float8e4nv, [16, 512], row_vectors(16, 512), remainder)
    return gl.convert_layout(scales, get_mfma_scale_layout(_Q, scales.shape)), parts


@gluon.jit
def _read_like(tile: gl.shared_memory_descriptor, zeros: gl.tensor) -> gl.tensor:
    """In the shape and layout of `zeros`, repeating the tile's columns if it has fewer."""
    copies = zeros.reshape(TILE, zeros.shape[1] // tile.shape[1], tile.shape[1])
    copies += load_shared_relaxed(tile, gl.SliceLayout(1, copies.type.layout))[:, None, :]
    return gl.convert_layout(copies.reshape(zeros.shape), zeros.type.layout, assert_trivial=True)


@gluon.jit
def add_tile_scores(
    scores: gl.tensor,
    q: gl.tuple,
    tile: gl.shared_memory_descriptor,
    table: gl.shared_memory_descriptor,
    V: gl.constexpr,
) -> gl.tensor:
    BLOCKS: gl.constexpr = q[0].shape[1]
    keys = gl.zeros([BLOCKS * 64 // V.columns_per_word, TILE], gl.uint8, _KEYS)
    keys, scales = relabel(_read_like(tile, keys.permute(1, 0)).permute(1, 0), _KEYS), None
    if V.kv_format == "fp8":
        keys = keys.to(gl.float8e4nv, bitcast=True)
    else:
        scales = _read_like(table, gl.zeros([TILE, BLOCKS], gl.uint8, get_mfma_scale_layout(_KEYS, [TILE, BLOCKS])))
    for part in gl.static_range(len(q[1])):
        values = q[1][part] if isinstance(q[1][part], gl.tensor) else load_shared_relaxed(q[1][part], _Q)
        scores = mfma_scaled(values, q[0], "e4m3", keys, scales, "e4m3" if V.kv_format == "fp8" else "e2m1", scores)
    return scores
