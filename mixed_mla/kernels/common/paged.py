"""The paged layouts: sequence i has kv_lens[i] tokens, on the pages that a run of kv_indices lists.

The run is row i of a block table, or the entries from kv_indptr[i] to kv_indptr[i + 1] of a flat page list.
"""

import triton
import triton.language as tl

from mixed_mla.kernels.common.division import quotient
from mixed_mla.kernels.common.kv_layout import KVLayout, check_range, load_range, saturate_index
from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.scheduler import WorkItem


@triton.jit
def _load_length(params: KernelParams, sequence: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return (tl.load(params.kv_lens + sequence, mask=mask, other=0),)


@triton.jit
def _fits_pages(length: tl.tensor, pages: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The last 2 ** 16 lengths are left out, so that a tile past the end still has int32 positions."""
    return (length >= 0) & (length < 0x7FFF0000) & (length.to(tl.int64) <= pages.to(tl.int64) * V.page_size)


@triton.jit
def _check_length(params: KernelParams, extent: tl.tuple, V: tl.constexpr) -> tl.tuple:
    length = saturate_index(extent[0])
    return length * 0, length, _fits_pages(length, params.indices_length, V)


@triton.jit
def _load_page_range(params: KernelParams, sequence: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tuple:
    extent = load_range(params.kv_indptr, sequence, mask)
    if V.kv_lens_type != "":
        extent += _load_length(params, sequence, mask, V)
    return extent


@triton.jit
def _check_page_range(params: KernelParams, extent: tl.tuple, V: tl.constexpr) -> tl.tuple:
    start, length, valid = check_range(extent, params.indices_length)
    if V.kv_lens_type != "":
        pages, length = length, saturate_index(extent[2])
        valid &= _fits_pages(length, pages, V)
    else:
        tl.static_assert(V.page_size == 1)
    return start, length, valid


@triton.jit
def _load_page_ids(params: KernelParams, work: WorkItem, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A block table has no start, and a page list no stride."""
    run = params.kv_indices + (work.sequence.to(tl.int64) * params.indices_stride + work.kv_start)
    return tl.load(run + quotient(token, V.page_size), mask=token < work.end, other=0)


@triton.jit
def _locate_in_page(
    params: KernelParams, work: WorkItem, token: tl.tensor, ids: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    return saturate_index(ids), (token.to(tl.uint32) % V.page_size).to(tl.int32), token < work.end


PAGED_LAYOUT = KVLayout(_load_length, _check_length, _load_page_ids, _locate_in_page, has_id_per_page=True)
PAGE_LIST_LAYOUT = PAGED_LAYOUT._replace(load_extent=_load_page_range, check_extent=_check_page_range)
