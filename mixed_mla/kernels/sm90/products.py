"""Hopper: a tile's two matrix products. Each multiplies one slice while it widens the next and reads the one after."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.common.params import LATENT
from mixed_mla.kernels.sm90.dequantize import interleave, key_operand, read_words, value_operands
from mixed_mla.kernels.sm90.ring import SLAB_WORDS, TILE, ring_words


class Tile(NamedTuple):
    ring: Any
    stage: Any
    factors: Any  # MXFP4's table


@gluon.jit
def _free_earlier_operands(V: gl.constexpr) -> None:
    """Waits for all products but the latest, so that the assembler may reuse their operands' registers."""
    if V.columns_per_word > 1:
        gl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 1;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def start_scoring(tile: Tile, query: gl.tuple, MMA: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Unscaled scores (tokens, rows), still to be waited for."""
    ROWS: gl.constexpr = V.rows
    COLUMNS: gl.constexpr = 128 if ROWS == 16 and V.columns_per_word > 1 else 64  # as many as the registers hold
    WORDS: gl.constexpr = COLUMNS // V.columns_per_word
    STEPS: gl.constexpr = LATENT // COLUMNS + 1  # the last is for the rope columns
    scores = hopper.warpgroup_mma_init(gl.zeros([TILE, ROWS], gl.float32, MMA))
    ahead = read_words(ring_words(tile.ring, tile.stage, 0, WORDS, V), MMA, V)
    for step in gl.static_range(STEPS):
        words = ahead
        if step + 1 < STEPS:
            ahead = read_words(ring_words(tile.ring, tile.stage, (step + 1) * WORDS, WORDS, V), MMA, V)
        keys = key_operand(words, tile.factors, step * WORDS, V)
        q = query[0].slice(step * COLUMNS, COLUMNS, 1) if step + 1 < STEPS else query[1]
        scores = hopper.warpgroup_mma(keys, q.permute([1, 0]), scores, use_acc=step > 0, is_async=True)
        if step + 1 < STEPS:
            _free_earlier_operands(V)
    return scores


@gluon.jit
def value_words(tile: Tile, SLAB: gl.constexpr, MMA: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    return read_words(ring_words(tile.ring, tile.stage, SLAB * SLAB_WORDS, SLAB_WORDS, V).permute([1, 0]), MMA, V)


@gluon.jit
def weigh_values(
    tile: Tile,
    first_words: gl.tensor,
    weights: gl.shared_memory_descriptor,
    values: gl.tuple,
    MMA: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Adds the tile to `values`, which has one (64 words, rows) block for each slab and plane."""
    PLANES: gl.constexpr = V.columns_per_word
    SLABS: gl.constexpr = len(values) // PLANES
    pending: gl.tuple = ()
    ahead = first_words
    for slab in gl.static_range(SLABS):
        words = ahead
        if slab + 1 < SLABS:
            ahead = value_words(tile, slab + 1, MMA, V)
        planes = value_operands(words, tile.factors, slab * SLAB_WORDS, V)
        for plane in gl.static_range(PLANES):
            pending += (hopper.warpgroup_mma(planes[plane], weights, values[slab * PLANES + plane], is_async=True),)
            _free_earlier_operands(V)
    return hopper.warpgroup_mma_wait(0, deps=pending)


@gluon.jit
def as_rows(values: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """The eight blocks as one (rows, 512) tensor. This only renames registers."""
    PLANES: gl.constexpr = V.columns_per_word
    ROWS: gl.constexpr = V.rows
    halves = gl.join(interleave(values[:4]), interleave(values[4:]))  # (word, row, block of the half, half)
    blocks = halves.permute(1, 0, 3, 2).reshape([ROWS, SLAB_WORDS, 8 // PLANES, PLANES])
    return blocks.permute(0, 2, 1, 3).reshape([ROWS, LATENT])
