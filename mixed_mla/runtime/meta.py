"""Problems of meta tensors, to choose and compile rows with no data, and for a GPU that may be absent."""

import torch

from mixed_mla.device import DeviceInfo
from mixed_mla.formats.registry import CACHE_FORMATS, stored_dtype
from mixed_mla.problem import Problem, Shape, Tensors, Widths
from mixed_mla.rows import Row
from mixed_mla.runtime.dispatch import select_row
from mixed_mla.runtime.tables import Tables, competition_choice


def meta_problem(
    shape: Shape,
    kv_format: str,
    device: DeviceInfo,
    *,
    kv_layout: str = "ragged",
    page_size: int = 1,
    widths: Widths = Widths(),  # noqa: B008 (a tuple)
    q_dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    math: str = "16-bit",
) -> Problem:
    """A uniform batch in contiguous tensors with int32 indices. The defaults make the competition's."""
    if kv_layout == "topk":
        shape = Shape(shape.batch * shape.q_len, shape.kv_len, shape.heads)
    batch, kv_len, heads, q_len = shape
    cache_format, pages_each = CACHE_FORMATS[kv_format], -(-kv_len // page_size)
    dtype = stored_dtype(cache_format, kv_dtype, device.arch)

    def empty(*size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    kv_scale = empty(1, dtype=torch.float32) if cache_format.has_tensor_scale else None
    if cache_format.scale_block:
        kv_scale = empty(*cache_format.padded_scale_shape(batch * pages_each * page_size, widths), dtype=torch.uint8)
    queries = (batch, q_len) if kv_layout == "paged" else (batch * q_len,)
    indptr = empty(batch + 1) if kv_layout in ("ragged", "page_list") else None
    indices = {"paged": (batch, pages_each), "page_list": (batch * pages_each,), "topk": (batch, kv_len)}
    is_fp8_q = q_dtype.itemsize == 1
    tensors = Tensors(
        q=empty(*queries, heads, widths.columns, dtype=q_dtype),
        q_rope=None,
        q_scale=empty(1, dtype=torch.float32) if is_fp8_q else None,
        kv=empty(batch * pages_each, page_size, cache_format.row_bytes(widths) // dtype.itemsize, dtype=dtype),
        kv_rope=None,
        kv_scale=kv_scale,
        qo_indptr=indptr,
        kv_indptr=indptr,
        kv_lens=empty(batch) if kv_layout == "paged" or (kv_layout == "page_list" and page_size > 1) else None,
        kv_indices=empty(*indices[kv_layout]) if kv_layout in indices else None,
        sinks=None,
        out=empty(*queries, heads, widths.latent, dtype=torch.bfloat16 if is_fp8_q else q_dtype),
        lse=None,
    )
    return Problem(tensors, device, kv_format, kv_layout, widths, shape, widths.columns**-0.5, 1.0, True, math)


def competition_row(
    shape: Shape, device: DeviceInfo, tables: Tables, backend: str | None = None, kv_format: str | None = None
) -> tuple[Problem, Row]:
    """What `custom_kernel` would run on that device, with aiter installed and this BACKEND and KV_FORMAT."""
    kv_format, listed = competition_choice(tables, device, shape, kv_format)
    problem = meta_problem(shape, kv_format, device)
    return problem, select_row(problem, listed, backend)
