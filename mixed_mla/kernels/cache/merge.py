"""Joins attention over disjoint sets of keys."""

import triton
import triton.language as tl

from mixed_mla.kernels.cache.convert import INFINITY, to_float, to_float32

MERGE_ROWS = tl.constexpr(4)  # a program


@triton.jit(do_not_specialize=["rows", "depth"])
def merge_states_kernel(
    outs: tl.tuple,
    lses: tl.tuple,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Each of `outs` is contiguous (depth, rows, WIDTH), and each of `lses` (depth, rows)."""
    row = tl.program_id(0).to(tl.int64) * MERGE_ROWS + tl.arange(0, MERGE_ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows)[:, None] & (column < WIDTH)
    row_max = tl.full((MERGE_ROWS,), -INFINITY, tl.float32)
    row_sum = tl.zeros((MERGE_ROWS,), tl.float32)
    acc = tl.zeros((MERGE_ROWS, BLOCK), tl.float32)
    first = row
    for _ in range(depth):
        for i in tl.static_range(len(outs)):
            lse = tl.load(lses[i] + first, row < rows, 0.0)
            values = to_float32(tl.load(outs[i] + first[:, None] * WIDTH + column, mask))
            is_empty = tl.abs(lse) == INFINITY  # whatever its output holds
            new_max = tl.where(is_empty, row_max, tl.maximum(row_max, lse))
            alpha = tl.where(row_max == new_max, 1.0, tl.exp(row_max - new_max))
            p = tl.where(is_empty, 0.0, tl.exp(lse - new_max))
            acc = acc * alpha[:, None] + tl.where(is_empty[:, None], 0.0, values * p[:, None])
            row_max, row_sum = new_max, row_sum * alpha + p
        first += rows
    out = acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    tl.store(out_ptr + row[:, None] * WIDTH + column, to_float(out, out_ptr.dtype.element_ty, NATIVE), mask)
    tl.store(lse_ptr + row, row_max + tl.log(row_sum), row < rows)
