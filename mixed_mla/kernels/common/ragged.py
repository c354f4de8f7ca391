"""The ragged layout: sequence i has the slots from kv_indptr[i] to kv_indptr[i + 1]."""

import triton
import triton.language as tl

from mixed_mla.kernels.common.kv_layout import KVLayout, check_range, load_range
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem


@triton.jit
def _load_slot_range(params: KernelParams, sequence: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return load_range(params.kv_indptr, sequence, mask)


@triton.jit
def _check_slot_range(params: KernelParams, extent: tl.tuple, V: tl.constexpr) -> tl.tuple:
    return check_range(extent, params.pages)


@triton.jit
def _no_ids(params: KernelParams, work: WorkItem, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return token * 0


@triton.jit
def _locate_in_range(
    params: KernelParams, work: WorkItem, token: tl.tensor, ids: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    tl.static_assert(V.page_size == 1)
    return work.kv_start + token, token * 0, token < work.end


RAGGED_LAYOUT = KVLayout(_load_slot_range, _check_slot_range, _no_ids, _locate_in_range, has_ids=False)
