"""The layouts of the epilogue, and the second launch of merge="launch"."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla.kernels.common.combine_launch import combine_described
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.tiling import Box, Tiling, keep_one_group


@gluon.jit
def store_block(pointer: gl.tensor, values: gl.tensor, rows: gl.tensor, RUN: gl.constexpr) -> None:
    gl.static_assert(RUN == 0)
    row = gl.arange(0, 16, gl.SliceLayout(1, values.type.layout))[:, None]
    column = gl.arange(0, 512, gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(pointer + (row * 512 + column), values, mask=row < rows)


@gluon.constexpr_function
def _box_axis(vectors: int, columns: int, *dropped: int) -> gl.SliceLayout:
    """Lanes that the vectors leave over divide the partials, so that no sum leaves its wave."""
    lanes = min(vectors // 4, 64)
    layout = gl.BlockedLayout([1, 1, 1, columns], [1, 64 // lanes, lanes, 1], [1, 1, 4, 1], [3, 2, 1, 0])
    for axis in dropped:
        layout = gl.SliceLayout(axis, layout)
    return layout


@gluon.jit
def wave_box(PARTIALS: gl.constexpr, VECTORS: gl.constexpr, V: gl.constexpr) -> Box:
    COLUMNS: gl.constexpr = V.partial_vector
    partial = gl.arange(0, PARTIALS, _box_axis(VECTORS, COLUMNS, 3, 2, 0))[None, :, None]
    vector = gl.arange(0, VECTORS, _box_axis(VECTORS, COLUMNS, 3, 1, 0))[None, None, :]
    column = gl.arange(0, COLUMNS, _box_axis(VECTORS, COLUMNS, 2, 1, 0))[None, None, None, :]
    return Box(partial, vector, column, vector, column)


@gluon.jit
def cdna4_combine_kernel(params: KernelParams, V: gl.constexpr) -> None:
    combine_described(params, Tiling(store_block, wave_box, keep_one_group), V)
