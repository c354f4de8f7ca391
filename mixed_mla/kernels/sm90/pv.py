"""A tile's values times its p.

The accumulator is transposed, in blocks of (words, rows): one for each slab of 16 words a warp, and each of its planes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.sm90.compat import barrier, free_earlier_operands
from mixed_mla.kernels.sm90.dequantize import interleave, value_operands
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, at, p_of
from mixed_mla.kernels.sm90.variant import HopperVariant


@gluon.constexpr_function
def acc_layout(V: HopperVariant) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [V.accumulating_warps, 1], [16, V.block_m, 16])


@gluon.jit
def zero_acc(V: gl.constexpr) -> gl.tuple:
    SLAB_WORDS: gl.constexpr = 16 * V.accumulating_warps
    ROWS: gl.constexpr = V.block_m
    gl.static_assert(V.block_n == TILE and V.latent % (V.columns_per_word * SLAB_WORDS) == 0)
    zeros = gl.zeros([SLAB_WORDS, ROWS], gl.float32, acc_layout(V))
    return (zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros)[: V.latent // SLAB_WORDS]


@gluon.jit
def read_values(shared: Shared, tile: gl.tensor, SLAB: gl.constexpr, FIRST: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """(words, tokens from the FIRST): packed ones on their way to registers, or else as the tensor cores read them."""
    SLAB_WORDS: gl.constexpr = 16 * V.accumulating_warps
    words = at(shared.latent, tile).slice(SLAB * SLAB_WORDS, SLAB_WORDS, 1)
    if V.columns_per_word > 1:
        return words.slice(FIRST, V.value_step, 0).permute([1, 0]).load(gl.DotOperandLayout(0, acc_layout(V), 2))
    else:
        return words.permute([1, 0])


@gluon.jit
def multiply_values(shared: Shared, tile: gl.tensor, ahead: gl.tensor, acc: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Each step multiplies some tokens while it dequantises the next and reads the ones after. `ahead` is the first."""
    PLANES: gl.constexpr = V.columns_per_word
    SIZE: gl.constexpr = V.value_step
    STEPS: gl.constexpr = TILE // SIZE
    pending: gl.tuple = ()
    for slab in gl.static_range(len(acc) // PLANES):
        blocks = [hopper.warpgroup_mma_init(block) for block in acc[slab * PLANES : (slab + 1) * PLANES]]
        for step in gl.static_range(STEPS):
            planes = (ahead,)
            if slab * STEPS + step + 1 < len(acc) // PLANES * STEPS:
                ahead = read_values(shared, tile, slab + (step + 1) // STEPS, (step + 1) % STEPS * SIZE, V)
            if PLANES > 1:
                factors = at(shared.factors, tile).slice(step * SIZE, SIZE, 1) if V.scale_blocks else ()
                planes = value_operands(planes[0], factors, slab * 16 * V.accumulating_warps, V)
            p = p_of(shared, tile, V).slice(step * SIZE, SIZE, 1).permute([1, 0])
            added: gl.tuple = ()
            for plane in gl.static_range(PLANES):
                added += (hopper.warpgroup_mma(planes[plane], p, blocks[plane], is_async=True),)
                if PLANES > 1:
                    free_earlier_operands()
            blocks = added
        pending += blocks
    return hopper.warpgroup_mma_wait(0, deps=pending)


@gluon.jit
def scale_rows(acc: gl.tuple, factor: gl.tensor, shared: Shared, V: gl.constexpr) -> gl.tensor:
    """The blocks as one (rows, latent) tensor, which only renames registers, times each row's factor."""
    PLANES: gl.constexpr = V.columns_per_word
    WORDS: gl.constexpr = acc[0].shape[0]
    ROWS: gl.constexpr = V.block_m
    shared.alpha.store(factor)
    barrier()
    blocks = interleave(acc).reshape([WORDS, ROWS, len(acc) // PLANES, PLANES])
    values = blocks.permute(1, 2, 0, 3).reshape([ROWS, len(acc) * WORDS])
    return values * shared.alpha.load(gl.SliceLayout(1, values.type.layout))[:, None]
