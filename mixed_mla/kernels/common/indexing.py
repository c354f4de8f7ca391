"""Where a job's queries and cache tokens lie. All offsets into the caller's tensors are 64-bit."""

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem, quotient


@triton.jit
def query_pointers(params: KernelParams, work: WorkItem, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The start of each of the job's rows. Those past its last repeat it, so they need no mask."""
    row = work.first_row + tl.minimum(row, work.rows - 1)
    token = quotient(row, params.heads)
    head = row - token * params.heads
    if V.page_size:
        start = work.sequence.to(tl.int64) * params.q_batch_stride
    else:
        start = work.span.q_begin.to(tl.int64) * params.q_token_stride
    return params.q + start + token.to(tl.int64) * params.q_token_stride + head.to(tl.int64) * params.q_head_stride


@triton.jit
def visible_keys(params: KernelParams, work: WorkItem, row: tl.tensor) -> tl.tensor:
    """How many keys each row sees: the last query token all of them, the one before it one fewer, and so on."""
    token = quotient(work.first_row + row, params.heads)
    later_tokens = work.span.q_end - work.span.q_begin - 1 - token
    return work.span.kv_len - tl.maximum(later_tokens, 0)


@triton.jit
def table_entries(params: KernelParams, work: WorkItem, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (
        params.block_table + work.sequence.to(tl.int64) * params.table_stride + tl.cast(token, tl.uint32) // V.page_size
    )


@triton.jit
def pages_of(params: KernelParams, work: WorkItem, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each token's page id, unchecked; 0 in the ragged layout."""
    if V.page_size:
        return tl.load(table_entries(params, work, token, V), mask=token < work.end, other=0)
    else:
        return token * 0


@triton.jit
def page_out_of_bounds(params: KernelParams, page: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.page_size:
        return page.to(tl.uint32) >= params.capacity.to(tl.uint32)
    else:
        return page != 0


@triton.jit
def locate_tokens(params: KernelParams, work: WorkItem, token: tl.tensor, page: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Each token's first byte, its row of MXFP4 scales, and whether those may be read."""
    readable = (token < work.end) & ~page_out_of_bounds(params, page, V)
    if V.page_size:
        within = (token.to(tl.uint32) % V.page_size).to(tl.int64)
        slot = page.to(tl.int64) * V.page_size + within
        offset = page.to(tl.int64) * params.page_stride + within * params.token_stride.to(tl.int64)
    else:
        slot = (work.span.kv_begin + token).to(tl.int64)
        offset = slot * params.token_stride.to(tl.int64)
    return params.kv + offset, params.kv_scale + slot * params.scale_stride, readable


@triton.jit
def tensor_scale(params: KernelParams, V: tl.constexpr) -> tl.tensor:
    """Real cache values over stored ones."""
    if V.is_fp8:
        return tl.load(params.kv_scale)
    else:
        return tl.cast(1.0, tl.float32)
