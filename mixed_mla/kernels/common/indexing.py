"""Where a work item's queries and cache tokens lie. All offsets into the caller's tensors are 64-bit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixed_mla.kernels.common.division import divide
from mixed_mla.kernels.common.paged import PAGE_LIST_LAYOUT, PAGED_LAYOUT
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.ragged import RAGGED_LAYOUT
from mixed_mla.kernels.common.scheduler import WorkItem
from mixed_mla.kernels.common.topk import TOPK_LAYOUT

KV_LAYOUTS = {"ragged": RAGGED_LAYOUT, "paged": PAGED_LAYOUT, "page_list": PAGE_LIST_LAYOUT, "topk": TOPK_LAYOUT}


class TokenPointers(NamedTuple):
    """For each token of a tile. Only a readable one's pointers may be followed."""

    latent: Any  # bytes, at the start of its row
    rope: Any
    scales: Any  # its row of block scales
    readable: Any
    out_of_bounds: Any  # there is a token, on a page that the cache does not have


@triton.jit
def query_pointers(params: KernelParams, work: WorkItem, row: tl.tensor) -> tl.tuple:
    """The latent and rope columns of each of the item's rows. Those past its last repeat it, so they need no mask."""
    row = work.first_row + tl.minimum(row, work.rows - 1)
    later = divide(row, params.by_heads)
    head, token = (row - later * params.heads).to(tl.int64), (work.q_begin + later).to(tl.int64)
    sequence = work.sequence.to(tl.int64)
    latent = sequence * params.q_sequence_skip + token * params.q_token_stride + head * params.q_head_stride
    rope = sequence * params.q_rope_sequence_skip + token * params.q_rope_token_stride
    return params.q + latent, params.q_rope + (rope + head * params.q_rope_head_stride + params.q_rope_offset)


@triton.jit
def visible_keys(params: KernelParams, work: WorkItem, row: tl.tensor) -> tl.tensor:
    """How many keys each row sees. If causal, the last query token sees all, the one before it one fewer, and so on."""
    later_tokens = work.q_len - 1 - divide(work.first_row + row, params.by_heads)
    return work.kv_len - tl.maximum(later_tokens, 0) * params.causal


@triton.jit
def load_tile_ids(
    params: KernelParams, work: WorkItem, first: tl.tensor, token: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """What `locate_tokens` needs for these tokens of the tile from `first`: a single id, if the tile is within a
    page."""
    if V.layout.has_id_per_page and V.page_size % V.block_n == 0:
        return V.layout.load_ids(params, work, first, V)
    else:
        return V.layout.load_ids(params, work, token, V)


@triton.jit
def locate_tokens(
    params: KernelParams, work: WorkItem, token: tl.tensor, ids: tl.tensor, V: tl.constexpr
) -> TokenPointers:
    page, place, present = V.layout.locate(params, work, token, ids, V)
    page, place = page.to(tl.uint32), place.to(tl.uint32).to(tl.int64)
    readable = present
    if V.layout.has_ids:
        readable &= page < params.pages.to(tl.uint32)
    page = page.to(tl.int64)
    latent = params.kv + (page * params.page_stride + place * params.token_stride.to(tl.uint32))
    if V.separate_rope:
        rope = params.kv_rope + (page * params.rope_page_stride + place * params.rope_token_stride.to(tl.uint32))
    else:
        rope = latent + (V.row_bytes - V.rope_bytes)
    scales = params.kv_scale + (page * V.page_size + place) * params.scale_stride
    return TokenPointers(latent, rope, scales, readable, present ^ readable)


@triton.jit
def request_scales(params: KernelParams, V: tl.constexpr) -> tl.tuple:
    """Q's scale and the whole cache's, where they were given as tensors."""
    q_scale = tl.load(params.q_scale, mask=params.has_q_scale != 0, other=1.0)
    if V.kv_format == "fp8":
        return q_scale, tl.load(params.kv_scale, mask=params.has_kv_scale != 0, other=1.0)
    else:
        return q_scale, tl.cast(1.0, tl.float32)


@triton.jit
def fold_scales(params: KernelParams, scales: tl.tuple) -> tl.tuple:
    """The factors from products of stored values to base-2 logits, and from stored values to real ones."""
    return params.score_scale * scales[0] * scales[1], params.value_scale * scales[1]


@triton.jit
def load_tensor_scales(params: KernelParams, V: tl.constexpr) -> tl.tuple:
    return fold_scales(params, request_scales(params, V))
