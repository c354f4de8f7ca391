"""How a tile's scores go from the scoring role to the accumulating one, through shared memory.

`wgmma` spreads a query row over four warps. On the way it comes to lie within one, so that the softmax needs only
shuffles and a thread keeps a single row_max. The scores travel in two halves, (rows, 32) each, the first in the place
that the tile's p will take. Of every 16 tokens, the first 8 are in the first half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.sm90.compat import barrier, reinterpret
from mixed_mla.kernels.sm90.pipeline import TILE, Shared, hand_over, p_of, swizzled, wait_for


@gluon.constexpr_function
def half_layout(rows: int) -> gl.BlockedLayout:
    """The 256 accumulating threads each have a part of one row."""
    threads = 256 // rows
    return gl.BlockedLayout([1, 32 // threads], [32 // threads, threads], [8, 1], [1, 0])


@gluon.jit
def _halves(shared: Shared, tile: gl.tensor, V: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = V.block_m
    return reinterpret(p_of(shared, tile, V), gl.float32, [ROWS, 32], swizzled(32, 32)), shared.scores


@gluon.jit
def give_scores(shared: Shared, tile: gl.tensor, scores: gl.tensor, V: gl.constexpr) -> None:
    """`scores` is (tokens, rows)."""
    ROWS: gl.constexpr = V.block_m
    halves = gl.split(scores.reshape([4, 2, 8, ROWS]).permute(3, 0, 2, 1).reshape([ROWS, 32, 2]))
    places = _halves(shared, tile, V)
    wait_for(shared.taken, tile, 1)
    if V.p_replaces_rope:
        barrier()  # every warp has multiplied its rope columns
    places[0].store(halves[0])
    places[1].store(halves[1])
    hand_over(shared.scored, tile)


@gluon.jit
def join_halves(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """As (rows, tokens). This only renames registers."""
    ROWS: gl.constexpr = first.shape[0]
    return gl.join(first, second).reshape([ROWS, 4, 8, 2]).permute(0, 1, 3, 2).reshape([ROWS, TILE])


@gluon.jit
def take_scores(shared: Shared, tile: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """As (rows, tokens). The caller hands their place back, by `taken`."""
    wait_for(shared.scored, tile)
    places = _halves(shared, tile, V)
    return join_halves(places[0].load(half_layout(V.block_m)), places[1].load(half_layout(V.block_m)))
