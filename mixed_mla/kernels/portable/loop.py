"""The attention loop for every GPU and the interpreter.

Query rows are the M side of both products, and the warps divide the other side: tokens for the scores, columns for the
values. So each warp reads a different piece of the tile from shared memory.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.combine import Sums, clear_merge_descriptor, finish_work_item, merge_described_split
from mixed_mla.kernels.common.indexing import (
    locate_tokens,
    page_out_of_bounds,
    pages_of,
    query_pointers,
    tensor_scale,
    visible_keys,
)
from mixed_mla.kernels.common.params import INFINITY, LATENT, ROPE, KernelParams
from mixed_mla.kernels.common.scheduler import SCAN, WorkItem, next_work_item, offsets_are_uniform, take_share
from mixed_mla.kernels.common.softmax import LOG2_E, apply_mask, fitting_scales, update_row_max
from mixed_mla.kernels.portable.dequantize import (
    add_scores,
    add_values,
    as_operand,
    join_planes,
    load_columns,
    no_values,
    split_planes,
    upcast_factor,
)

_PAGES_A_STEP = tl.constexpr(1024)


@triton.jit
def _query_planes(params: KernelParams, work: WorkItem, row: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Q's latent and rope columns, and what each row must be multiplied by to undo its scaling."""
    start = query_pointers(params, work, row, V)[:, None]
    latent = tl.load(start + tl.arange(0, LATENT)[None, :])
    rope = tl.load(start + LATENT + tl.arange(0, ROPE)[None, :])
    shrink = tl.full(row.shape, 1.0, tl.float32)
    if V.operand_bits:
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        grow, shrink = fitting_scales(tl.maximum(tl.max(tl.abs(latent), 1), tl.max(tl.abs(rope), 1)), V.operand_bits)
        latent, rope = latent * grow[:, None], rope * grow[:, None]
    return split_planes(as_operand(latent, V), V), split_planes(as_operand(rope, V), V), shrink


@triton.jit
def _any_page_out_of_bounds(params: KernelParams, work: WorkItem, V: tl.constexpr) -> tl.tensor:
    out_of_bounds = tl.zeros([_PAGES_A_STEP], tl.int32)
    last = (work.end - 1) // V.page_size
    for first in range(work.begin // V.page_size, tl.cdiv(work.end, V.page_size), _PAGES_A_STEP):
        token = tl.minimum(first + tl.arange(0, _PAGES_A_STEP), last) * V.page_size
        out_of_bounds |= page_out_of_bounds(params, pages_of(params, work, token, V), V).to(tl.int32)
    return tl.max(out_of_bounds, 0) > 0


@triton.jit
def _attend(params: KernelParams, work: WorkItem, score_scale: tl.tensor, V: tl.constexpr) -> Sums:
    """No load of the cache has a mask, which on AMD would put each behind a branch.

    Instead, page ids are checked beforehand, and a short tile is filled up with its last token, at zero weight.
    """
    ROWS: tl.constexpr = V.rows
    TILE: tl.constexpr = V.tile
    row = tl.arange(0, ROWS)
    q_latent, q_rope, row_scale = _query_planes(params, work, row, V)
    row_scale = (row_scale * (score_scale * upcast_factor(V)))[:, None]
    visible, visible_to_all = visible_keys(params, work, row), visible_keys(params, work, 0)
    out_of_bounds = _any_page_out_of_bounds(params, work, V) if V.page_size else False

    row_max = tl.full([ROWS], -INFINITY, tl.float32)
    sums = tl.zeros([ROWS, TILE], tl.float32)
    values = no_values(V)
    for first in range(work.begin, tl.where(out_of_bounds, work.begin, work.end), TILE):
        token = first + tl.arange(0, TILE)
        read = tl.minimum(token, work.end - 1)
        page = pages_of(params, work, read if V.page_size % TILE else first, V)  # one id, if the tile is within a page
        start, scale_start, _ = locate_tokens(params, work, read, page, V)
        latent = load_columns(start, scale_start, 0, LATENT, V)
        rope = load_columns(start, scale_start, LATENT, ROPE, V)
        scores = add_scores(add_scores(tl.zeros_like(sums), q_latent, latent, V), q_rope, rope, V) * row_scale
        # The branch also hides from AMD's compiler that one product feeds the other. It would divide the rows among
        # the waves for that, and with so few rows every wave would compute the same scores.
        if first + TILE > visible_to_all:
            scores = apply_mask(scores, token, visible, 1)
        row_max, alpha = update_row_max(scores, row_max, 1)
        weights = tl.exp2(scores - row_max[:, None])
        sums = sums * alpha + weights
        weights = as_operand(weights * V.weight_gain, V)
        values = add_values([plane * alpha for plane in values], weights, latent, V)
    total = tl.where(out_of_bounds, float("nan"), tl.sum(sums, 1))
    return Sums(join_planes(values, V) * upcast_factor(V), row_max, total, row)


@triton.jit
def _write_rows(pointer: tl.tensor, values: tl.tensor, rows: tl.tensor) -> None:
    row = tl.arange(0, values.shape[0])[:, None]
    tl.store(pointer + row * LATENT + tl.arange(0, LATENT)[None, :], values, mask=row < rows)


@triton.jit
def _merge_box(PARTS: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tuple:
    return tl.arange(0, PARTS)[:, None], tl.arange(0, CHUNKS)[None, :], tl.arange(0, 8)[None, None, :]


@triton.jit
def portable_kernel(params: KernelParams, V: tl.constexpr) -> None:
    if V.unless_uniform:
        if offsets_are_uniform(params, tl.arange(0, SCAN)):
            return
    if V.merge == "launch":
        clear_merge_descriptor(params, V)
    kv_scale = tensor_scale(params, V)
    at = take_share(params, tl.arange(0, SCAN), V)
    while at.unit < at.stop:
        work, at = next_work_item(params, at, V)
        if work.rows > 0:
            sums = _attend(params, work, kv_scale * (params.sm_scale * LOG2_E), V)
            finish_work_item(params, work, at.tiles_per_program, sums, kv_scale, _write_rows, _merge_box, V)


@triton.jit
def merge_kernel(params: KernelParams, V: tl.constexpr) -> None:
    merge_described_split(params, tensor_scale(params, V), _merge_box, V)
