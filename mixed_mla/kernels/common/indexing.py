"""Where a job's queries and cache tokens lie. All offsets into the caller's tensors are 64-bit."""

import triton
import triton.language as tl

from mixed_mla.kernels.common.params import Call
from mixed_mla.kernels.common.scheduler import Job, quotient


@triton.jit
def query_pointers(call: Call, job: Job, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The start of each of the job's rows. Those past its last repeat it, so they need no mask."""
    row = job.first_row + tl.minimum(row, job.rows - 1)
    token = quotient(row, call.heads)
    head = row - token * call.heads
    if V.page_size:
        start = job.sequence.to(tl.int64) * call.q_batch_stride
    else:
        start = job.span.q_begin.to(tl.int64) * call.q_token_stride
    return call.q + start + token.to(tl.int64) * call.q_token_stride + head.to(tl.int64) * call.q_head_stride


@triton.jit
def visible_keys(call: Call, job: Job, row: tl.tensor) -> tl.tensor:
    """How many keys each row sees: the last query token all of them, the one before it one fewer, and so on."""
    token = quotient(job.first_row + row, call.heads)
    later_tokens = job.span.q_end - job.span.q_begin - 1 - token
    return job.span.kv_len - tl.maximum(later_tokens, 0)


@triton.jit
def table_entries(call: Call, job: Job, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return call.block_table + job.sequence.to(tl.int64) * call.table_stride + tl.cast(token, tl.uint32) // V.page_size


@triton.jit
def pages_of(call: Call, job: Job, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each token's page id, unchecked; 0 in the ragged layout."""
    if V.page_size:
        return tl.load(table_entries(call, job, token, V), mask=token < job.end, other=0)
    else:
        return token * 0


@triton.jit
def page_is_wild(call: Call, page: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.page_size:
        return page.to(tl.uint32) >= call.capacity.to(tl.uint32)
    else:
        return page != 0


@triton.jit
def locate_tokens(call: Call, job: Job, token: tl.tensor, page: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Each token's first byte, its row of MXFP4 scales, and whether those may be read."""
    readable = (token < job.end) & ~page_is_wild(call, page, V)
    if V.page_size:
        within = (token.to(tl.uint32) % V.page_size).to(tl.int64)
        slot = page.to(tl.int64) * V.page_size + within
        offset = page.to(tl.int64) * call.page_stride + within * call.token_stride.to(tl.int64)
    else:
        slot = (job.span.kv_begin + token).to(tl.int64)
        offset = slot * call.token_stride.to(tl.int64)
    return call.kv + offset, call.kv_scale + slot * call.scale_stride, readable


@triton.jit
def tensor_scale(call: Call, V: tl.constexpr) -> tl.tensor:
    """Real cache values over stored ones."""
    if V.is_fp8:
        return tl.load(call.kv_scale)
    else:
        return tl.cast(1.0, tl.float32)
