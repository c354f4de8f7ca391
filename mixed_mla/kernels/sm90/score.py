"""The scoring role, one warpgroup: Q times each tile."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import count_tiles
from mixed_mla.kernels.sm90.compat import leave, meet_other_roles
from mixed_mla.kernels.sm90.pipeline import Shared, init_item_barriers, read_scales, read_work, receive, wait_for
from mixed_mla.kernels.sm90.qk import multiply_keys
from mixed_mla.kernels.sm90.query import allocate_query, request_query, stage_query
from mixed_mla.kernels.sm90.scores import give_scores


@gluon.jit
def score_role(params: KernelParams, shared: Shared, V: gl.constexpr) -> None:
    init_item_barriers(shared)
    query = allocate_query(V)
    item, first_tile = gl.to_tensor(0), gl.to_tensor(0)
    meet_other_roles()
    while tl.condition(receive(shared, item), disable_licm=True):
        work = read_work(shared, item)
        stop_tile = first_tile + count_tiles(work.end - work.begin, V)
        shrinks = stage_query(params, work, request_query(params, work, 0, V), query, V)
        wait_for(shared.taken, first_tile, 1)  # the item before has no more use for its row_scale
        score_scale = read_scales(shared, item)[0]
        for i in gl.static_range(len(shrinks)):
            shared.row_scale.slice(i * shrinks[i].numel, shrinks[i].numel).store(shrinks[i] * score_scale)
        if V.holds_copies:
            mbarrier.arrive(shared.staged.index(0), pred=item == 0)
        for tile in tl.range(first_tile, stop_tile, disable_licm=True):
            wait_for(shared.loaded, tile)
            if not V.dequantizes_rope:
                hopper.fence_async_shared()
            give_scores(shared, tile, multiply_keys(shared, tile, query, V), V)
        item, first_tile = item + 1, stop_tile
    leave()
