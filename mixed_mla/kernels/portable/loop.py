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
from mixed_mla.kernels.common.softmax import (
    INFINITY,
    LOWEST,
    apply_mask,
    exponent_of,
    fitting_scales,
    query_scales,
    update_row_max,
)
from mixed_mla.kernels.common.tiling import Tiling, keep_one_group, plain_box, store_plain_rows
from mixed_mla.kernels.portable.dequantize import (
    add_scores,
    add_values,
    join_planes,
    load_columns,
    no_values,
    rope_copies,
    split_planes,
    upcast_factor,
)

SCAN = tl.constexpr(512)  # sequences that the scheduler reads at once
_IDS_A_STEP = tl.constexpr(1024)
_SCALE_FLOOR = tl.constexpr(2.0**-80)  # keeps row_sum, which is divided by it, within float32


@triton.jit
def load_query(pointers: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """As float32."""
    q = tl.load(pointers)
    if V.q_type == "e4m3fn":  # by its bits, as not every GPU has the type: seeeemmm becomes the fp16 s0eeeemmm0000000
        bits = (q.to(tl.int16) << 8 >> 1) & -0x4080
        q = tl.where(q & 0x7F == 0x7F, float("nan"), bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0)
    return q.to(tl.float32)


@triton.jit
def _maximum_of(parts: tl.tuple) -> tl.tensor:
    largest = parts[0]
    for i in tl.static_range(1, len(parts)):
        largest = tl.maximum(largest, parts[i])
    return largest


@triton.jit
def _query_planes(params: KernelParams, work: WorkItem, row: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Each group of Q's latent columns, then its rope columns; and what undoes each row's scaling."""
    latent_start, rope_start = query_pointers(params, work, row)
    WIDTH: tl.constexpr = V.latent // V.groups
    parts: tl.tuple = ()
    for group in tl.static_range(tl.constexpr(V.groups)):
        parts += (load_query(latent_start[:, None] + (group * WIDTH + tl.arange(0, WIDTH))[None, :], V),)
    if V.rope:
        column = tl.arange(0, V.rope) if rope_copies(V) == 1 else tl.arange(0, V.rope * rope_copies(V)) % V.rope
        parts += (load_query(rope_start[:, None] + column[None, :], V) * (1.0 / rope_copies(V)),)
    grow, shrink = tl.full(row.shape, 1.0, tl.float32), tl.full(row.shape, 1.0, tl.float32)
    if V.operand_bits:
        grow, shrink = query_scales(_maximum_of([tl.max(tl.abs(part), 1) for part in parts]), V.operand_bits)
    planes: tl.tuple = ()
    for group in tl.static_range(len(parts)):
        planes += (split_planes(parts[group] * grow[:, None], group == V.groups, V),)
    return planes, shrink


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
    q, row_scale = _query_planes(params, work, row, V)
    row_scale = (row_scale * (score_scale * (1.0 if V.has_row_scales else upcast_factor(V))))[:, None]
    visible, visible_to_all = visible_keys(params, work, row), visible_keys(params, work, 0)
    out_of_bounds = _any_out_of_bounds(params, work, V) if V.layout.has_ids else False

    row_max = tl.full([BLOCK_M], -INFINITY, tl.float32)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = [no_values(V) for _ in q[: V.groups]]
    for first in range(work.begin, tl.where(out_of_bounds, work.begin, work.end), BLOCK_N):
        token = first + tl.arange(0, BLOCK_N)
        read = tl.minimum(token, work.end - 1)
        tokens = locate_tokens(params, work, read, load_tile_ids(params, work, first, read, V), V)
        scores = tl.zeros_like(sums)
        stored: tl.tuple = ()
        scales: tl.tuple = ()
        for group in tl.static_range(len(q)):
            columns, scale = load_columns(tokens, group, V)
            stored, scales = stored + (columns,), scales + (scale,)
            if V.has_row_scales and group < V.groups:
                unscaled = add_scores(tl.zeros_like(sums), q[group], columns, False, V)
                scores += unscaled * (scale * upcast_factor(V))[None, :]
            else:
                scores = add_scores(scores, q[group], columns, group == V.groups, V)
        scores *= row_scale
        if V.has_row_scales:
            # p times a scale must fit fp16. So each token's scales are brought under 1, and its score makes up for it.
            largest = _maximum_of([tl.abs(each) for each in scales[: V.groups]])
            grow, shrink = fitting_scales(tl.maximum(largest, _SCALE_FLOOR), 0)
            scores += (exponent_of(shrink) - 127).to(tl.float32)[None, :]
        if V.layout.has_gaps:
            scores = tl.where(tokens.readable[None, :], scores, -INFINITY)
        # The branch also hides from AMD's compiler that one product feeds the other. It would divide the rows among
        # the waves for that, and with so few rows every wave would compute the same scores.
        if first + BLOCK_N > visible_to_all:
            scores = apply_mask(scores, token, visible, 1)
        row_max, alpha = update_row_max(scores, row_max, 1)
        p = tl.exp2(scores - row_max[:, None])
        sums = sums * alpha + (p * grow[None, :] if V.has_row_scales else p)
        added: tl.tuple = ()
        for group in tl.static_range(tl.constexpr(V.groups)):
            scaled = p * (scales[group] * grow)[None, :] if V.has_row_scales else p
            added += (add_values(acc[group], alpha, scaled, stored[group], V),)
        acc = added
    row_sum = tl.where(out_of_bounds, float("nan"), tl.sum(sums, 1))
    return join_planes(acc, V), tl.maximum(row_max, LOWEST), row_sum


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
