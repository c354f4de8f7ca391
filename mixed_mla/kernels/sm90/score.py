"""The scoring role, one warpgroup: Q times each tile, and the softmax too unless that product is transposed."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import count_tiles, split_of
from mixed_mla.kernels.sm90.compat import barrier, leave, meet_other_roles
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
from mixed_mla.kernels.sm90.qk import multiply_keys, zero_scores
from mixed_mla.kernels.sm90.query import Query, allocate_query, request_query, stage_query
from mixed_mla.kernels.sm90.scores import give_scores
from mixed_mla.kernels.sm90.softmax import row_factors, start_softmax, weigh_tile


@gluon.jit
def _score_tile(shared: Shared, tile: gl.tensor, query: Query, V: gl.constexpr) -> gl.tensor:
    wait_for(shared.loaded, tile)
    if not V.dequantizes_rope:
        hopper.fence_async_shared()
    return multiply_keys(shared, tile, query, V)


@gluon.jit
def _weigh_tiles(
    params: KernelParams, shared: Shared, item: gl.tensor, tiles: gl.tuple, query: Query, V: gl.constexpr
) -> None:
    barrier()  # row_scale is stored
    state = start_softmax(params, shared, item, zero_scores(V), V)
    for tile in tl.range(tiles[0], tiles[1], disable_licm=True):
        state = weigh_tile(params, shared, item, tile, _score_tile(shared, tile, query, V), state, V)
        mbarrier.arrive(at(shared.scored, tile))
    factor = row_factors(params, shared, item, split_of(read_work(shared, item), V), state, V)
    at(shared.row_factor, item).store(factor)
    hand_over(shared.normalized, item)


@gluon.jit
def score_role(params: KernelParams, shared: Shared, V: gl.constexpr) -> None:
    init_barriers(shared.scored)
    init_barriers(shared.staged)
    init_barriers(shared.announced)
    query = allocate_query(V)
    item, first_tile = gl.to_tensor(0), gl.to_tensor(0)
    meet_other_roles()
    while tl.condition(receive(shared, item), disable_licm=True):
        work = read_work(shared, item)
        stop_tile = first_tile + count_tiles(work.end - work.begin, V)
        shrinks = stage_query(params, work, request_query(params, work, 0, V), query, V)
        if V.transposes_qk:
            wait_for(shared.taken, first_tile, 1)  # the item before has no more use for its row_scale
        score_scale = read_scales(shared, item)[0]
        for i in gl.static_range(len(shrinks)):
            shared.row_scale.slice(i * shrinks[i].numel, shrinks[i].numel).store(shrinks[i] * score_scale)
        if V.holds_copies:
            mbarrier.arrive(shared.staged.index(0), pred=item == 0)
        if V.transposes_qk:
            for tile in tl.range(first_tile, stop_tile, disable_licm=True):
                give_scores(shared, tile, _score_tile(shared, tile, query, V), V)
        else:
            _weigh_tiles(params, shared, item, (first_tile, stop_tile), query, V)
        item, first_tile = item + 1, stop_tile
    leave()
