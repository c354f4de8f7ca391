"""The attention loop for every GPU and the interpreter.

Query rows are the M side of both products, and the warps divide the other side: tokens for the scores, columns for the
values. So each warp reads a different piece of the tile from shared memory.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.combine import Sums, finish_job, merge_noted_cut, strike_note
from mixed_mla.kernels.common.indexing import (
    locate_tokens,
    page_is_wild,
    pages_of,
    query_pointers,
    tensor_scale,
    visible_keys,
)
from mixed_mla.kernels.common.params import INFINITY, LATENT, ROPE, Call
from mixed_mla.kernels.common.scheduler import SCAN, Job, next_job, offsets_are_uniform, take_share
from mixed_mla.kernels.common.softmax import LOG2_E, fitting_scales, hide_unseen, raise_top
from mixed_mla.kernels.portable.dequantize import (
    add_scores,
    add_values,
    as_operand,
    join_planes,
    load_columns,
    no_values,
    split_planes,
    widening_loss,
)

_PAGES_A_STEP = tl.constexpr(1024)


@triton.jit
def _query_planes(call: Call, job: Job, row: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Q's latent and rope columns, and what each row must be multiplied by to undo its scaling."""
    start = query_pointers(call, job, row, V)[:, None]
    latent = tl.load(start + tl.arange(0, LATENT)[None, :])
    rope = tl.load(start + LATENT + tl.arange(0, ROPE)[None, :])
    shrink = tl.full(row.shape, 1.0, tl.float32)
    if V.operand_bits:
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        grow, shrink = fitting_scales(tl.maximum(tl.max(tl.abs(latent), 1), tl.max(tl.abs(rope), 1)), V.operand_bits)
        latent, rope = latent * grow[:, None], rope * grow[:, None]
    return split_planes(as_operand(latent, V), V), split_planes(as_operand(rope, V), V), shrink


@triton.jit
def _has_wild_page(call: Call, job: Job, V: tl.constexpr) -> tl.tensor:
    wild = tl.zeros([_PAGES_A_STEP], tl.int32)
    last = (job.end - 1) // V.page_size
    for first in range(job.begin // V.page_size, tl.cdiv(job.end, V.page_size), _PAGES_A_STEP):
        token = tl.minimum(first + tl.arange(0, _PAGES_A_STEP), last) * V.page_size
        wild |= page_is_wild(call, pages_of(call, job, token, V), V).to(tl.int32)
    return tl.max(wild, 0) > 0


@triton.jit
def _attend(call: Call, job: Job, score_scale: tl.tensor, V: tl.constexpr) -> Sums:
    """No load of the cache has a mask, which on AMD would put each behind a branch.

    Instead, page ids are checked beforehand, and a short tile is filled up with its last token, at zero weight.
    """
    ROWS: tl.constexpr = V.rows
    TILE: tl.constexpr = V.tile
    row = tl.arange(0, ROWS)
    q_latent, q_rope, row_scale = _query_planes(call, job, row, V)
    row_scale = (row_scale * (score_scale * widening_loss(V)))[:, None]
    visible, visible_to_all = visible_keys(call, job, row), visible_keys(call, job, 0)
    is_wild = _has_wild_page(call, job, V) if V.page_size else False

    top = tl.full([ROWS], -INFINITY, tl.float32)
    sums = tl.zeros([ROWS, TILE], tl.float32)
    values = no_values(V)
    for first in range(job.begin, tl.where(is_wild, job.begin, job.end), TILE):
        token = first + tl.arange(0, TILE)
        read = tl.minimum(token, job.end - 1)
        page = pages_of(call, job, read if V.page_size % TILE else first, V)  # one id, if the tile is within a page
        start, scale_start, _ = locate_tokens(call, job, read, page, V)
        latent = load_columns(start, scale_start, 0, LATENT, V)
        rope = load_columns(start, scale_start, LATENT, ROPE, V)
        scores = add_scores(add_scores(tl.zeros_like(sums), q_latent, latent, V), q_rope, rope, V) * row_scale
        # The branch also hides from AMD's compiler that one product feeds the other. It would divide the rows among
        # the waves for that, and with so few rows every wave would compute the same scores.
        if first + TILE > visible_to_all:
            scores = hide_unseen(scores, token, visible, 1)
        top, decay = raise_top(scores, top, 1)
        weights = tl.exp2(scores - top[:, None])
        sums = sums * decay + weights
        weights = as_operand(weights * V.weight_gain, V)
        values = add_values([plane * decay for plane in values], weights, latent, V)
    total = tl.where(is_wild, float("nan"), tl.sum(sums, 1))
    return Sums(join_planes(values, V) * widening_loss(V), top, total, row)


@triton.jit
def _write_rows(pointer: tl.tensor, values: tl.tensor, rows: tl.tensor) -> None:
    row = tl.arange(0, values.shape[0])[:, None]
    tl.store(pointer + row * LATENT + tl.arange(0, LATENT)[None, :], values, mask=row < rows)


@triton.jit
def _merge_box(PARTS: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tuple:
    return tl.arange(0, PARTS)[:, None], tl.arange(0, CHUNKS)[None, :], tl.arange(0, 8)[None, None, :]


@triton.jit
def portable_kernel(call: Call, V: tl.constexpr) -> None:
    if V.unless_uniform:
        if offsets_are_uniform(call, tl.arange(0, SCAN)):
            return
    if V.merge == "launch":
        strike_note(call, V)
    kv_scale = tensor_scale(call, V)
    at = take_share(call, tl.arange(0, SCAN), V)
    while at.unit < at.stop:
        job, at = next_job(call, at, V)
        if job.rows > 0:
            sums = _attend(call, job, kv_scale * (call.sm_scale * LOG2_E), V)
            finish_job(call, job, at.share, sums, kv_scale, _write_rows, _merge_box, V)


@triton.jit
def merge_kernel(call: Call, V: tl.constexpr) -> None:
    merge_noted_cut(call, tensor_scale(call, V), _merge_box, V)
