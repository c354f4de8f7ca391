"""The top-k layout: each query token is a sequence, whose row of kv_indices lists its slots. -1 means no token."""

import triton
import triton.language as tl

from mixed_mla.kernels.common.division import quotient
from mixed_mla.kernels.common.kv_layout import KVLayout, saturate_index
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem


@triton.jit
def _load_list_length(params: KernelParams, sequence: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tuple:
    if V.kv_lens_type != "":
        return (tl.load(params.kv_lens + sequence, mask=mask, other=0),)
    else:
        return (tl.where(mask, params.indices_length, 0),)


@triton.jit
def _check_list_length(params: KernelParams, extent: tl.tuple, V: tl.constexpr) -> tl.tuple:
    length = saturate_index(extent[0])
    return length * 0, length, (length >= 0) & (length <= params.indices_length)


@triton.jit
def _load_slots(params: KernelParams, work: WorkItem, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    slots = params.kv_indices + work.sequence.to(tl.int64) * params.indices_stride
    return tl.load(slots + token, mask=token < work.end, other=-1)


@triton.jit
def _locate_slot(params: KernelParams, work: WorkItem, token: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Read as unsigned, any other negative slot lies on a page past the last."""
    slot = saturate_index(ids)
    page = quotient(slot, V.page_size)
    return page, slot - page * V.page_size, slot.to(tl.uint32) < params.no_token_from.to(tl.uint32)


TOPK_LAYOUT = KVLayout(_load_list_length, _check_list_length, _load_slots, _locate_slot, has_gaps=True)
