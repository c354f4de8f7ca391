"""The attention loop for every GPU and the interpreter.

Query rows are the M side of both products, and the warps divide the other side: tokens for the scores, columns for the
values. So each warp reads a different piece of the tile from shared memory.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.epilogue import begin_program, end_program, finish_softmax, finish_work_item, no_slice
from mixed_mla.kernels.common.indexing import (
    load_tensor_scales,
    load_tile_ids,
    locate_tokens,
    query_pointers,
    visible_keys,
)
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, first_cursor, next_work_item, split_of
from mixed_mla.kernels.common.softmax import INFINITY, LOWEST, apply_mask, fitting_scales, update_row_max
from mixed_mla.kernels.common.tiling import Tiling, keep_one_group, plain_box, store_plain_rows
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

SCAN = tl.constexpr(512)  # sequences that the scheduler reads at once
_IDS_A_STEP = tl.constexpr(1024)


@triton.jit
def _load_query(start: tl.tensor, COLUMNS: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    q = tl.load(start[:, None] + tl.arange(0, COLUMNS)[None, :])
    if V.q_type == "e4m3fn":  # by its bits, as not every GPU has the type: seeeemmm becomes the fp16 s0eeeemmm0000000
        bits = (q.to(tl.int16) << 8 >> 1) & -0x4080
        q = tl.where(q & 0x7F == 0x7F, float("nan"), bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0)
    return q


@triton.jit
def _query_planes(params: KernelParams, work: WorkItem, row: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Q's latent and rope columns, and what each row must be multiplied by to undo its scaling."""
    latent_start, rope_start = query_pointers(params, work, row)
    latent = _load_query(latent_start, V.latent, V)
    rope = _load_query(rope_start, V.rope, V) if V.rope else latent
    shrink = tl.full(row.shape, 1.0, tl.float32)
    if V.operand_bits:
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        grow, shrink = fitting_scales(tl.maximum(tl.max(tl.abs(latent), 1), tl.max(tl.abs(rope), 1)), V.operand_bits)
        latent, rope = latent * grow[:, None], rope * grow[:, None]
    return split_planes(as_operand(latent, V), V), split_planes(as_operand(rope, V), V), shrink


@triton.jit
def _any_out_of_bounds(params: KernelParams, work: WorkItem, V: tl.constexpr) -> tl.tensor:
    EACH: tl.constexpr = V.page_size if V.layout.has_id_per_page else 1  # tokens an id
    found = tl.zeros([_IDS_A_STEP], tl.int1)
    for first in range(work.begin // EACH, tl.cdiv(work.end, EACH), _IDS_A_STEP):
        token = tl.minimum(first + tl.arange(0, _IDS_A_STEP), (work.end - 1) // EACH) * EACH
        found |= locate_tokens(params, work, token, V.layout.load_ids(params, work, token, V), V).out_of_bounds
    return tl.max(found.to(tl.int32), 0) > 0


@triton.jit
def _attend(params: KernelParams, work: WorkItem, score_scale: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """acc, row_max and row_sum.

    On AMD a mask puts each load behind a branch, so only a layout with gaps has one. Instead, ids are checked
    beforehand, and a short tile is filled up with its last token, at zero weight.
    """
    BLOCK_M: tl.constexpr = V.block_m
    BLOCK_N: tl.constexpr = V.block_n
    row = tl.arange(0, BLOCK_M)
    q_latent, q_rope, row_scale = _query_planes(params, work, row, V)
    row_scale = (row_scale * (score_scale * upcast_factor(V)))[:, None]
    visible, visible_to_all = visible_keys(params, work, row), visible_keys(params, work, 0)
    out_of_bounds = _any_out_of_bounds(params, work, V) if V.layout.has_ids else False

    row_max = tl.full([BLOCK_M], -INFINITY, tl.float32)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = no_values(V)
    for first in range(work.begin, tl.where(out_of_bounds, work.begin, work.end), BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)
        read = tl.minimum(token, work.end - 1)
        tokens = locate_tokens(params, work, read, load_tile_ids(params, work, first, read, V), V)
        latent = load_columns(tokens, False, V)
        scores = add_scores(tl.zeros_like(sums), q_latent, latent, V)
        if V.rope:
            scores = add_scores(scores, q_rope, load_columns(tokens, True, V), V)
        scores *= row_scale
        if V.layout.has_gaps:
            scores = tl.where(tokens.readable[None, :], scores, -INFINITY)
        # The branch also hides from AMD's compiler that one product feeds the other. It would divide the rows among
        # the waves for that, and with so few rows every wave would compute the same scores.
        if first + BLOCK_N > visible_to_all:
            scores = apply_mask(scores, token, visible, 1)
        row_max, alpha = update_row_max(scores, row_max, 1)
        p = tl.exp2(scores - row_max[:, None])
        sums = sums * alpha + p
        acc = add_values([plane * alpha for plane in acc], as_operand(p * V.acc_gain, V), latent, V)
    row_sum = tl.where(out_of_bounds, float("nan"), tl.sum(sums, 1))
    return join_planes(acc, V) * upcast_factor(V), tl.maximum(row_max, LOWEST), row_sum


@triton.jit
def portable_kernel(params: KernelParams, V: tl.constexpr) -> None:
    begin_program(params, V)
    score_scale, value_scale = load_tensor_scales(params, V)
    at, last = first_cursor(params, tl.arange(0, SCAN), V), no_slice()
    while at.unit < at.stop:
        work, at = next_work_item(params, at, V)
        if work.rows > 0:
            acc, row_max, row_sum = _attend(params, work, score_scale, V)
            split, row = split_of(work, V), tl.arange(0, acc.shape[0])
            values = acc * finish_softmax(params, work, split, row, row_max, row_sum, value_scale, V)[:, None]
            last = finish_work_item(
                params, work, split, values, value_scale, Tiling(store_plain_rows, plain_box, keep_one_group), V
            )
    end_program(params, last, V)
