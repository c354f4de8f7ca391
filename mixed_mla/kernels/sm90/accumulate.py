"""The accumulating role, two warpgroups: each tile's values times its p, and the end of each work item.

The accumulator is transposed, in blocks of (128 words, rows): one for each slab of 128 words and each of its planes.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mixed_mla.kernels.common.epilogue import begin_program, end_program, finish_work_item, no_slice
from mixed_mla.kernels.common.indexing import load_tensor_scales
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import count_tiles, split_of
from mixed_mla.kernels.common.tiling import Tiling
from mixed_mla.kernels.sm90.compat import free_earlier_operands, leave, meet_other_roles
from mixed_mla.kernels.sm90.dequantize import interleave, value_operands
from mixed_mla.kernels.sm90.pipeline import (
    TILE,
    Shared,
    at,
    hand_over,
    init_barriers,
    load_word,
    p_of,
    read_work,
    receive,
    wait_for,
)
from mixed_mla.kernels.sm90.tiling import combine_box, gather_groups, store_block
from mixed_mla.kernels.sm90.variant import HopperVariant

ACCUMULATING_WARPS = gl.constexpr(8)
_SLAB_WORDS = gl.constexpr(128)


@gluon.constexpr_function
def _acc_layout(V: HopperVariant) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, V.block_m, 16])


@gluon.jit
def _read_values(
    shared: Shared, tile: gl.tensor, SLAB: gl.constexpr, FIRST: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """(words, tokens from the FIRST), on their way to registers."""
    words = at(shared.latent, tile).slice(SLAB * _SLAB_WORDS, _SLAB_WORDS, 1).slice(FIRST, V.value_step, 0)
    return words.permute([1, 0]).load(gl.DotOperandLayout(0, _acc_layout(V), 2))


@gluon.jit
def _add_packed_values(shared: Shared, tile: gl.tensor, ahead: gl.tensor, acc: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Each step multiplies some tokens while it dequantises the next and reads the ones after."""
    PLANES: gl.constexpr = V.columns_per_word
    SIZE: gl.constexpr = V.value_step
    STEPS: gl.constexpr = TILE // SIZE
    pending: gl.tuple = ()
    for slab in gl.static_range(len(acc) // PLANES):
        blocks = [hopper.warpgroup_mma_init(block) for block in acc[slab * PLANES : (slab + 1) * PLANES]]
        for step in gl.static_range(STEPS):
            words = ahead
            if slab * STEPS + step + 1 < len(acc) // PLANES * STEPS:
                ahead = _read_values(shared, tile, slab + (step + 1) // STEPS, (step + 1) % STEPS * SIZE, V)
            factors = at(shared.factors, tile).slice(step * SIZE, SIZE, 1) if V.scale_blocks else ()
            planes = value_operands(words, factors, slab * _SLAB_WORDS, V)
            p = p_of(shared, tile, V).slice(step * SIZE, SIZE, 0)
            added: gl.tuple = ()
            for plane in gl.static_range(PLANES):
                added += (hopper.warpgroup_mma(planes[plane], p, blocks[plane], is_async=True),)
                free_earlier_operands(V.value_depth)
            blocks = added
        pending += blocks
    return pending


@gluon.jit
def _add_tile(shared: Shared, tile: gl.tensor, acc: gl.tuple, V: gl.constexpr) -> gl.tuple:
    wait_for(shared.scored, tile)
    first_words = _read_values(shared, tile, 0, 0, V) if V.columns_per_word > 1 else ()
    if load_word(at(shared.rescaled, tile)) != 0:
        alpha = at(shared.alpha, tile).load(gl.SliceLayout(0, _acc_layout(V)))[None, :]
        acc = [block * alpha for block in acc]
    if V.columns_per_word > 1:
        pending = _add_packed_values(shared, tile, first_words, acc, V)
    else:
        pending = ()
        for slab in gl.static_range(len(acc)):
            values = at(shared.latent, tile).slice(slab * _SLAB_WORDS, _SLAB_WORDS, 1).permute([1, 0])
            pending += (hopper.warpgroup_mma(values, p_of(shared, tile, V), acc[slab], is_async=True),)
    acc = hopper.warpgroup_mma_wait(0, deps=pending)
    hand_over(shared.released, tile)
    return acc


@gluon.jit
def _as_rows(acc: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """The blocks as one (rows, latent) tensor. This only renames registers."""
    PLANES: gl.constexpr = V.columns_per_word
    ROWS: gl.constexpr = V.block_m
    blocks = interleave(acc).reshape([_SLAB_WORDS, ROWS, len(acc) // PLANES, PLANES])
    return blocks.permute(1, 2, 0, 3).reshape([ROWS, len(acc) * _SLAB_WORDS])


@gluon.jit
def accumulate_role(params: KernelParams, shared: Shared, V: gl.constexpr) -> None:
    ROWS: gl.constexpr = V.block_m
    gl.static_assert(V.block_n == TILE and V.latent % (V.columns_per_word * _SLAB_WORDS) == 0)
    init_barriers(shared)
    begin_program(params, V)
    value_scale = load_tensor_scales(params, V)[1]
    meet_other_roles()
    item, first_tile, last = gl.to_tensor(0), gl.to_tensor(0), no_slice()
    # Here and over the tiles, hoisted addresses would fill the registers.
    while tl.condition(receive(shared, item), disable_licm=True):
        work = read_work(shared, item)
        stop_tile = first_tile + count_tiles(work.end - work.begin, V)
        split = split_of(work, V)
        zeros = gl.zeros([_SLAB_WORDS, ROWS], gl.float32, _acc_layout(V))
        acc = (zeros, zeros, zeros, zeros)[: V.latent // _SLAB_WORDS]
        for tile in tl.range(first_tile, stop_tile, disable_licm=True):
            acc = _add_tile(shared, tile, acc, V)

        wait_for(shared.summed, item)
        values = _as_rows(acc, V)
        values *= at(shared.factor, item).load(gl.SliceLayout(1, values.type.layout))[:, None]
        last = finish_work_item(
            params,
            read_work(shared, item),
            split,
            values,
            value_scale,
            Tiling(store_block, combine_box, gather_groups),
            V,
        )
        item, first_tile = item + 1, stop_tile
    end_program(params, last, V)
    leave()
