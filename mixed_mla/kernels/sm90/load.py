"""The loading role, one warpgroup: it runs the scheduler, announces work items and copies their tiles into the ring.

It runs ahead of the other roles, across the ends of sequences. A load waits in line behind the copies before it, so
each tile's ids are asked for ahead of the copies of the tile before.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from mixed_mla.kernels.common.indexing import fold_scales, load_tile_ids, locate_tokens
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import (
    WorkItem,
    next_work_item,
)
from mixed_mla.kernels.sm90.compat import leave, meet_other_roles
from mixed_mla.kernels.sm90.copies import copied_tokens, start_copies
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, announce, at, hand_over, wait_for
from mixed_mla.kernels.sm90.prefetch import eviction_policy, prefetch_query
from mixed_mla.kernels.sm90.scales import load_tables, scale_layout, store_tables
from mixed_mla.kernels.sm90.start import first_work_item


@gluon.jit
def _positions(first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A tile's tokens as the copies divide them, and as the tables do."""
    return (
        copied_tokens(first),
        first if V.has_one_bias else first + gl.arange(0, TILE, gl.SliceLayout(1, scale_layout(V.scale_blocks))),
    )


@gluon.jit
def _load_ids(params: KernelParams, work: WorkItem, first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    return [load_tile_ids(params, work, first, token, V) for token in _positions(first, V)]


@gluon.jit
def load_role(params: KernelParams, shared: Shared, addresses: gl.tuple, requested: gl.tuple, V: gl.constexpr) -> None:
    offsets, scales = requested
    work, cursor = first_work_item(params, offsets, V)
    policy = eviction_policy(cursor.quota, V)
    first, tile, item = work.begin, gl.to_tensor(0), gl.to_tensor(0)
    ids = _load_ids(params, work, first, V)
    meet_other_roles()  # the barriers are ready
    while tl.condition(work.rows > 0, disable_licm=True):
        due_work, due_first, due_ids = work, first, ids
        first += TILE
        if first >= work.end:
            work, cursor = next_work_item(params, cursor, V)
            first = work.begin
        ids = _load_ids(params, work, first, V)

        tokens = locate_tokens(params, due_work, _positions(due_first, V)[0], due_ids[0], V)
        wait_for(shared.released, tile, 1)
        if V.holds_copies:
            mbarrier.wait(shared.staged.index(0), 0, pred=tile == 1)
        tables = load_tables(locate_tokens(params, due_work, _positions(due_first, V)[1], due_ids[1], V), V)
        start_copies(shared, addresses, tile, tokens, policy, V)
        async_copy.mbarrier_arrive(at(shared.loaded, tile), increment_count=False)
        # Not before the copies: the roles share one path for fetching code, and the others would take most of it.
        if due_first == due_work.begin:
            announce(shared, item, due_work, fold_scales(params, scales))
            prefetch_query(params, due_work, V)
            item += 1
        store_tables(shared, tile, tables, V)
        hand_over(shared.loaded, tile)
        tile += 1
    announce(shared, item, work, scales)  # which has no rows
    async_copy.commit_group()
    async_copy.wait_group(0)  # a thread must outlive its copies
    leave()
