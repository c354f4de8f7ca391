"""The accumulating role, two warpgroups: each tile's values times its p, and the end of each work item.

Where QK is transposed, it does the softmax too.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.epilogue import begin_program, end_program, finish_work_item, no_slice
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import Split, count_tiles, split_of
from mixed_mla.kernels.common.tiling import Tiling
from mixed_mla.kernels.sm90.compat import leave, meet_other_roles
from mixed_mla.kernels.sm90.pipeline import (
    Shared,
    at,
    hand_over,
    init_barriers,
    read_scales,
    read_work,
    receive,
    wait_for,
)
from mixed_mla.kernels.sm90.pv import acc_layout, multiply_values, read_values, scale_rows, share_factors, zero_acc
from mixed_mla.kernels.sm90.scores import as_taken, take_scores
from mixed_mla.kernels.sm90.softmax import any_row_moved, row_factors, start_softmax, weigh_tile
from mixed_mla.kernels.sm90.tiling import combine_box, gather_groups, store_block


@gluon.jit
def _add_tile(shared: Shared, tile: gl.tensor, acc: gl.tuple, has_sums: gl.tensor, V: gl.constexpr) -> gl.tuple:
    first_values = read_values(shared, tile, 0, 0, V)
    if any_row_moved(shared, tile, V) & has_sums:
        alpha = at(shared.alpha, tile).load(gl.SliceLayout(0, acc_layout(V)))[None, :]
        acc = [block * alpha for block in acc]
    acc = multiply_values(shared, tile, first_values, acc, V)
    hand_over(shared.released, tile)
    return acc


@gluon.jit
def _add_tiles(
    params: KernelParams, shared: Shared, item: gl.tensor, tiles: gl.tuple, split: Split, V: gl.constexpr
) -> gl.tensor:
    """The item's (rows, latent) values, ready to store."""
    acc = zero_acc(V)
    if V.transposes_qk:
        state = start_softmax(params, shared, item, as_taken(V), V)
        for tile in tl.range(tiles[0], tiles[1], disable_licm=True):
            state = weigh_tile(params, shared, item, tile, take_scores(shared, tile, V), state, V)
            acc = _add_tile(shared, tile, acc, tile > tiles[0], V)
        return scale_rows(acc, share_factors(shared, row_factors(params, shared, item, split, state, V)), V)
    else:
        for tile in tl.range(tiles[0], tiles[1], disable_licm=True):
            wait_for(shared.scored, tile)
            acc = _add_tile(shared, tile, acc, tile > tiles[0], V)
        wait_for(shared.normalized, item)
        return scale_rows(acc, at(shared.row_factor, item), V)


@gluon.jit
def accumulate_role(params: KernelParams, shared: Shared, V: gl.constexpr) -> None:
    begin_program(params, V)
    init_barriers(shared.taken if V.transposes_qk else shared.normalized)
    init_barriers(shared.loaded, 128 + 1)  # each loading thread's copies, and the tables
    init_barriers(shared.released)
    meet_other_roles()
    item, first_tile, last = gl.to_tensor(0), gl.to_tensor(0), no_slice()
    # Here and over the tiles, hoisted addresses would fill the registers.
    while tl.condition(receive(shared, item), disable_licm=True):
        work = read_work(shared, item)
        stop_tile, split = first_tile + count_tiles(work.end - work.begin, V), split_of(work, V)
        values = _add_tiles(params, shared, item, (first_tile, stop_tile), split, V)
        work, value_scale = read_work(shared, item), read_scales(shared, item)[1]
        last = finish_work_item(
            params, work, split, values, value_scale, Tiling(store_block, combine_box, gather_groups), V
        )
        item, first_tile = item + 1, stop_tile
    end_program(params, last, V)
    leave()
