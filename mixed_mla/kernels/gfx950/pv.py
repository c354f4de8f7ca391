"""The product of p and a tile's values, in bf16.

Triton 3.6 has no way to gfx950's FP4 conversion, or to its read that transposes nibbles. So MXFP4 is upcast by a scaled
MFMA with a permutation matrix, which also applies the scales and transposes, and rounds nothing. That goes in four
lots, of one block of 32 columns for each wave, since all at once would not fit in the registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout
from triton.experimental.gluon.language.amd.cdna4 import get_mfma_scale_layout, mfma, mfma_scaled
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed

from mixed_mla.kernels.gfx950.layouts import ACC, TILE, bit_bases, relabel
from mixed_mla.kernels.gfx950.ring import Ring

_VALUES = gl.constexpr(gl.DotOperandLayout(1, ACC.value, 8))
_UPCAST = gl.constexpr(AMDMFMALayout(4, [32, 32, 64], False, [4, 1]))


@gluon.constexpr_function
def _block_layout(width: int) -> gl.DistributedLinearLayout:
    """A lane has four blocks, of that many bytes, of two tokens. The upcast puts this order of tokens right."""
    byte, lanes = bit_bases(16 * width, 1), [[token, 0] for token in (1, 2, 16, 4, 32, 8)]
    return gl.DistributedLinearLayout([*byte[:-2], [64, 0]], lanes, byte[-2:], [], [128, 16 * width])


@gluon.jit
def read_values(ring: Ring, stage: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Into registers as they are stored, which frees the stage."""
    if V.kv_format == "fp8":
        return (load_shared_relaxed(ring.latent.index(stage), _VALUES),)
    else:
        return (
            load_shared_relaxed(ring.latent.index(stage), _block_layout(16)),
            load_shared_relaxed(ring.latent_scales, _block_layout(1)),
        )


@gluon.jit
def _paired_blocks(tile: gl.tensor, LOT: gl.constexpr) -> gl.tensor:
    """A lot's blocks or scales, with tokens t and t + 8 in one row:   | token bit 6 | wave | bits 5, 2, 4, 1, 0 |"""
    WIDTH: gl.constexpr = tile.shape[1] // 16
    tile = tile.reshape(2, 2, 2, 2, 2, 4, 4, 4, WIDTH).permute(0, 6, 1, 4, 2, 5, 3, 8, 7).reshape(256, 2 * WIDTH, 2, 2)
    return gl.split(gl.split(tile)[LOT % 2])[LOT // 2]


@gluon.jit
def _upcast_lot(stored: gl.tuple, LOT: gl.constexpr) -> gl.tensor:
    """Each value comes out in the very lane that multiplies it next, with columns as:   | bit 4 | wave | bits 3-0 |"""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _UPCAST, 16)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, _UPCAST, 16)
    byte, column = gl.arange(0, 32, gl.SliceLayout(1, RIGHT))[:, None], gl.arange(0, 64, gl.SliceLayout(0, RIGHT))
    source = (column & 15 | (column & 16) << 1 | (column & 32) >> 1)[None, :]
    ones = gl.where(byte == source >> 1, 2 << (source & 1) * 4, 0).to(gl.uint8)  # the nibble 2 stands for 1.0
    blocks = relabel(_paired_blocks(stored[0], LOT), LEFT)
    scales = relabel(_paired_blocks(stored[1], LOT), get_mfma_scale_layout(LEFT, [256, 2]))
    values = mfma_scaled(blocks, scales, "e2m1", ones, None, "e2m1", gl.zeros([256, 64], gl.float32, _UPCAST))
    values = values.reshape(2, 4, 2, 2, 2, 4, 2, 2, 16).permute(0, 2, 4, 7, 3, 5, 6, 1, 8).reshape(TILE, 128)
    return relabel(values, _VALUES)


@gluon.jit
def no_acc(V: gl.constexpr) -> gl.tuple:
    zeros = gl.zeros([16, 512 if V.kv_format == "fp8" else 128], gl.float32, ACC)
    return (zeros,) if V.kv_format == "fp8" else (zeros, zeros, zeros, zeros)


@gluon.jit
def add_tile_values(acc: gl.tuple, alpha: gl.tensor, p: gl.tensor, stored: gl.tuple) -> gl.tuple:
    added: gl.tuple = ()
    for lot in gl.static_range(len(acc)):
        values = stored[0].to(gl.float8e4nv, bitcast=True) if len(acc) == 1 else _upcast_lot(stored, lot)
        added += (mfma(p, values.to(gl.bfloat16), acc[lot] * relabel(alpha, ACC)),)
    return added


@gluon.jit
def join_lots(acc: gl.tuple) -> gl.tensor:
    """(rows, latent), in the cache's order."""
    if len(acc) == 1:
        return acc[0]
    else:
        lots = gl.join(gl.join(acc[0], acc[2]), gl.join(acc[1], acc[3]))
        return lots.reshape(16, 2, 4, 16, 4).permute(0, 2, 4, 1, 3).reshape(16, 512)
