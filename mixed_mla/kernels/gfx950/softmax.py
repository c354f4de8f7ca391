"""An online softmax that takes one exchange between the waves for each tile.

A wave takes its p against its own maximum, rounded up to a whole number, and shares both. Against the largest of the
four, p is then smaller by a power of two, which is a subtraction from its bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed

from mixed_mla.kernels.common.softmax import LOWEST, update_row_max
from mixed_mla.kernels.gfx950.layouts import ACC, ROWS, TILE, relabel, row_vectors

_P = gl.constexpr(gl.DotOperandLayout(0, ACC.value, 8))
# A number for each row and wave: in that wave alone, and in all of them.
_OWN = gl.constexpr(gl.BlockedLayout([1, 1], [64, 1], [1, 4], [0, 1]))
_ALL = gl.constexpr(gl.BlockedLayout([1, 4], [64, 1], [1, 4], [0, 1]))


@gluon.jit
def _by_wave(tile: gl.tensor) -> gl.tensor:
    """(rows, tokens) as (rows, the wave that scored them, its tokens)."""
    return tile.reshape(16, 2, 4, 16).permute(0, 2, 1, 3).reshape(16, 4, 32)


@gluon.jit
def _by_token(tile: gl.tensor) -> gl.tensor:
    return tile.reshape(16, 4, 2, 16).permute(0, 2, 1, 3).reshape(16, TILE)


@gluon.jit
def no_softmax() -> gl.tuple:
    """row_max, and each wave's part of row_sum."""
    return gl.full([16], LOWEST, gl.float32, ROWS), gl.zeros([16, 4], gl.float32, _OWN)


@gluon.jit
def own_softmax(scores: gl.tensor) -> gl.tuple:
    """Each wave's p as the bits of bf16, its maxima and its sums."""
    scores = _by_wave(scores)
    own_max = gl.ceil(gl.maximum(gl.max(scores, 2), LOWEST))
    p = gl.exp2(scores - own_max[:, :, None])
    return _by_token(p.to(gl.bfloat16).to(gl.uint16, bitcast=True)), relabel(own_max, _OWN), relabel(gl.sum(p, 2), _OWN)


@gluon.jit
def share_softmax(own: gl.tuple) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.uint16, [16, TILE], row_vectors(8, TILE), own[0]),
        gl.allocate_shared_memory(gl.float32, [16, 4], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), own[1]),
    )


@gluon.jit
def join_softmax(row_max: gl.tensor, sums: gl.tensor, own: gl.tuple, shared: gl.tuple) -> gl.tuple:
    """After a barrier. The new row_max and sums, alpha, and the whole tile's p."""
    row_max, alpha = update_row_max(load_shared_relaxed(shared[1], _ALL), relabel(row_max, gl.SliceLayout(1, _ALL)), 1)
    sums = sums * relabel(alpha, _OWN) + own[2] * gl.exp2(own[1] - relabel(row_max[:, None], _OWN))
    p = _by_wave(load_shared_relaxed(shared[0], _P))
    WAVES: gl.constexpr = gl.SliceLayout(2, p.type.layout)
    below = gl.minimum(relabel(row_max[:, None], WAVES) - load_shared_relaxed(shared[1], WAVES), 255.0)
    below = (below * 128).to(gl.uint16)[:, :, None]  # bf16's exponent starts at bit 7
    p = relabel(_by_token(gl.maximum(p, below) - below), _P).to(gl.bfloat16, bitcast=True)
    return relabel(row_max, ROWS), sums, alpha, p


@gluon.jit
def join_sums(sums: gl.tensor) -> gl.tensor:
    return relabel(gl.sum(gl.convert_layout(sums, _ALL), 1), ROWS)
