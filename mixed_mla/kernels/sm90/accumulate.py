"""The accumulating role, two warpgroups: each tile's softmax, its values times its p, and the end of each work item."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.epilogue import (
    begin_program,
    end_program,
    finish_softmax,
    finish_work_item,
    no_slice,
)
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import count_tiles, split_of
from mixed_mla.kernels.common.tiling import Tiling
from mixed_mla.kernels.sm90.compat import leave, meet_other_roles
from mixed_mla.kernels.sm90.pipeline import (
    Shared,
    hand_over,
    init_tile_barriers,
    read_scales,
    read_work,
    receive,
)
from mixed_mla.kernels.sm90.pv import acc_layout, multiply_values, read_values, scale_rows, zero_acc
from mixed_mla.kernels.sm90.softmax import any_row_moved, start_softmax, weigh_tile
from mixed_mla.kernels.sm90.tiling import combine_box, gather_groups, store_block


@gluon.jit
def _add_tile(shared: Shared, tile: gl.tensor, acc: gl.tuple, has_sums: gl.tensor, V: gl.constexpr) -> gl.tuple:
    first_values = read_values(shared, tile, 0, 0, V)
    if any_row_moved(shared, V) & has_sums:
        alpha = shared.alpha.load(gl.SliceLayout(0, acc_layout(V)))[None, :]
        acc = [block * alpha for block in acc]
    acc = multiply_values(shared, tile, first_values, acc, V)
    hand_over(shared.released, tile)
    return acc


@gluon.jit
def accumulate_role(params: KernelParams, shared: Shared, V: gl.constexpr) -> None:
    ROWS: gl.constexpr = V.block_m
    begin_program(params, V)
    init_tile_barriers(shared)
    meet_other_roles()
    item, first_tile, last = gl.to_tensor(0), gl.to_tensor(0), no_slice()
    # Here and over the tiles, hoisted addresses would fill the registers.
    while tl.condition(receive(shared, item), disable_licm=True):
        work = read_work(shared, item)
        stop_tile = first_tile + count_tiles(work.end - work.begin, V)
        split = split_of(work, V)
        acc, state = zero_acc(V), start_softmax(params, shared, item, V)
        for tile in tl.range(first_tile, stop_tile, disable_licm=True):
            state = weigh_tile(params, shared, item, tile, state, V)
            acc = _add_tile(shared, tile, acc, tile > first_tile, V)

        work, row = read_work(shared, item), gl.arange(0, ROWS, state.row_max.type.layout)
        row_sum, value_scale = gl.sum(state.sums, 1), read_scales(shared, item)[1]
        factor = finish_softmax(params, work, split, row, state.row_max, row_sum, value_scale, V)
        values = scale_rows(acc, factor, shared, V)
        last = finish_work_item(
            params, work, split, values, value_scale, Tiling(store_block, combine_box, gather_groups), V
        )
        item, first_tile = item + 1, stop_tile
    end_program(params, last, V)
    leave()
