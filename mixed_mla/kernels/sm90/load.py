"""The loading role, one warpgroup: it runs the scheduler, announces work items and copies their tiles into the ring.

It runs ahead of the other roles, across the ends of sequences. A load waits in line behind the copies before it, so
each tile's ids are asked for ahead of the copies of the tile before.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from mixed_mla.kernels.common.indexing import TokenPointers, load_tile_ids, locate_tokens
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, first_cursor, next_work_item
from mixed_mla.kernels.sm90.compat import copy_tokens, leave, meet_other_roles
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, announce, at, hand_over, in_each_warp, place_in, wait_for
from mixed_mla.kernels.sm90.prefetch import eviction_policy
from mixed_mla.kernels.sm90.scales import load_scales, scale_layout, store_tables


@gluon.jit
def _positions(first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A tile's tokens as the copies divide them, eight threads a token, and as the tables do."""
    return (
        first + gl.arange(0, TILE, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))),
        first + gl.arange(0, TILE, gl.SliceLayout(1, scale_layout(V.scale_blocks))),
    )


@gluon.jit
def _load_ids(params: KernelParams, work: WorkItem, first: gl.tensor, V: gl.constexpr) -> gl.tuple:
    return [load_tile_ids(params, work, first, token, V) for token in _positions(first, V)]


@gluon.jit
def _start_copies(
    shared: Shared, addresses: gl.tuple, tile: gl.tensor, tokens: TokenPointers, policy: gl.tensor, V: gl.constexpr
) -> None:
    LATENT_BYTES: gl.constexpr = 2 * V.latent // V.columns_per_word
    ROPE_BYTES: gl.constexpr = V.rope_bytes
    # Otherwise a line of L2 may end in a token that is not wanted.
    WHOLE_LINES: gl.constexpr = not V.layout.has_ids or (V.layout.has_id_per_page and V.page_size % 4 == 0)
    stage, readable = place_in(shared.latent, tile), tokens.readable
    copy_tokens(
        addresses[0] + stage * (TILE * LATENT_BYTES), tokens.latent, readable, policy, LATENT_BYTES, WHOLE_LINES
    )
    if V.rope:
        copy_tokens(addresses[1] + stage * (TILE * ROPE_BYTES), tokens.rope, readable, policy, ROPE_BYTES, WHOLE_LINES)
    async_copy.mbarrier_arrive(at(shared.loaded, tile), increment_count=False)


@gluon.jit
def load_role(params: KernelParams, shared: Shared, addresses: gl.tuple, V: gl.constexpr) -> None:
    cursor = first_cursor(params, gl.arange(0, 128, in_each_warp(4, 4)), V)
    policy = eviction_policy(cursor.quota, V)
    work, cursor = next_work_item(params, cursor, V)
    first, tile, item = work.begin, gl.to_tensor(0), gl.to_tensor(0)
    ids = _load_ids(params, work, first, V)
    meet_other_roles()  # the barriers are ready
    announce(shared, item, work)
    while tl.condition(work.rows > 0, disable_licm=True):
        due_work, due_positions, due_ids = work, _positions(first, V), ids
        first += TILE
        if first >= work.end:
            work, cursor = next_work_item(params, cursor, V)
            first = work.begin
        ids = _load_ids(params, work, first, V)

        wait_for(shared.released, tile, 1)
        if V.holds_copies:
            mbarrier.wait(shared.staged.index(0), 0, pred=tile == 1)
        tokens = locate_tokens(params, due_work, due_positions[0], due_ids[0], V)
        by_token = locate_tokens(params, due_work, due_positions[1], due_ids[1], V)
        scales = load_scales(by_token, V)
        _start_copies(shared, addresses, tile, tokens, policy, V)
        store_tables(shared, tile, by_token, scales, V)
        hand_over(shared.loaded, tile)
        tile += 1
        if first == work.begin:
            item += 1
            announce(shared, item, work)
    async_copy.commit_group()
    async_copy.wait_group(0)  # a thread must outlive its copies
    leave()
