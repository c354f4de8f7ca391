"""How the epilogue divides its work among threads, and the plain way, for Triton, which chooses layouts by itself."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """The jit functions that a main loop lends to its epilogue, because Triton and Gluon lay tensors out differently.

    store_rows(pointer, values, rows, RUN)    stores a block's first rows, with columns as `V.partial_run` describes
    box(PARTIALS, VECTORS, V)                 -> a Box. Each group of partials is first merged where it was loaded
    gather(acc, row_max, row_sum)             -> the groups' results, brought together in the box's second layout
    """

    store_rows: Any
    box: Any
    gather: Any


class Box(NamedTuple):
    """Indices into a (groups, partials, vectors, columns) block, as it is loaded and then once it is gathered.

    Only the columns have the last axis.
    """

    partial: Any
    vector: Any
    column: Any
    out_vector: Any
    out_column: Any


@triton.jit
def store_plain_rows(pointer: tl.tensor, values: tl.tensor, rows: tl.tensor, RUN: tl.constexpr) -> None:
    tl.static_assert(RUN == 0)
    row, column = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    tl.store(pointer + row * values.shape[1] + column, values, mask=row < rows)


@triton.jit
def plain_box(PARTIALS: tl.constexpr, VECTORS: tl.constexpr, V: tl.constexpr) -> Box:
    vector, column = (
        tl.arange(0, VECTORS)[None, None, :],
        tl.arange(0, tl.constexpr(V.partial_vector))[None, None, None, :],
    )
    return Box(tl.arange(0, PARTIALS)[None, :, None], vector, column, vector, column)


@triton.jit
def keep_one_group(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    return acc, row_max, row_sum
