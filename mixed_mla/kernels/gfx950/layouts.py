"""The layouts that the CDNA 4 loop's parts share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout

TILE = gl.constexpr(128)  # tokens
# In both products a lane holds one query row, and the four waves take turns with 16 tokens or columns.
SCORES = gl.constexpr(AMDMFMALayout(4, [16, 16, 128], True, [1, 4]))
ACC = gl.constexpr(AMDMFMALayout(4, [16, 16, 32], True, [1, 4]))
ROWS = gl.constexpr(gl.SliceLayout(1, ACC.value))


@gluon.constexpr_function
def bit_bases(size: int, axis: int) -> list[list[int]]:
    """A step for each bit of an index along one of two axes."""
    return [[0, 1 << bit] if axis else [1 << bit, 0] for bit in range(size.bit_length() - 1)]


@gluon.constexpr_function
def row_vectors(size: int, columns: int) -> gl.SharedLinearLayout:
    """16 rows take turns with `size` elements. A wave reads that with no bank conflict, and from one address."""
    return gl.SharedLinearLayout(bit_bases(size, 1) + bit_bases(16, 0) + bit_bases(columns, 1)[size.bit_length() - 1 :])


@gluon.jit
def relabel(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """As another layout that has each value in the same lane."""
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@gluon.jit
def runs_from(start: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Pointers to COUNT elements from each start, in the layout of which that has a slice."""
    return start[:, None] + gl.arange(0, COUNT, gl.SliceLayout(0, start.type.layout.parent))[None, :]
