"""The decode calls. Each sorts its arguments into tensors and settings, and leaves the checks to a cold call."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from mixed_mla.api.arguments import Settings, prepare_library_call
from mixed_mla.api.checks import checked_scalar, is_wrapper
from mixed_mla.api.operators import call_operator
from mixed_mla.api.tracing import traceable_scale
from mixed_mla.rows import Row, check_tables
from mixed_mla.runtime.launch_cache import run_call, warm_calls
from mixed_mla.runtime.tables import Tables, library_tables

Columns = Tensor | tuple[Tensor, Tensor]  # all of them, or (latent, rope)
Scale = float | Tensor | None


def decode(
    q: Columns,
    kv: Columns,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    *,
    sm_scale: Scale = None,
    kv_indices: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_scale: Scale = None,
    q_scale: Scale = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    max_q_len: int | None = None,
    v_head_dim: int | None = None,
    math: str = "16-bit",
    return_lse: bool = False,
    out: Tensor | None = None,
    row: Row | None = None,
) -> Any:
    """MLA decode on a ragged batch: query i of a sequence's s sees keys 0 to L - s + i of its L.

    Args:
        q: (total_q, heads, columns) in bfloat16, float16 or float8_e4m3fn, or a pair (nope, rope). Any strides.
        kv: (total_kv, width) or (total_kv, 1, width) in any format, or a pair (latent, rope). It is never copied.
        qo_indptr, kv_indptr: int32 or int64 (batch + 1,). Sequence i has rows indptr[i] to indptr[i + 1] of q and of
            kv. Without qo_indptr, q is (batch, heads, columns) or (batch, q_len, heads, columns).
        sm_scale: required. The model's softmax scale, which multiplies the scores.
        kv_indices: a flat list of page ids. With it kv is (pages, page_size, width), and kv_indptr points into it.
        kv_lens: (batch,) lengths in tokens, for kv_indices. Required unless pages hold one token.
        kv_scale: the scale of an FP8 cache, or a row of E8M0 scales for each slot of an MXFP4 one.
        q_scale: the scale of an FP8 q.
        causal: False lets every query see all L keys.
        sinks: (heads,) logits that join the softmax's denominator and have no value. The LSE leaves them out.
        max_q_len: the most queries that a sequence has. It is a hint for speed and never changes the answer.
        v_head_dim: the latent width. It follows from q's width, and is checked if given.
        math: "fp8" allows rounding Q and the softmax weights to FP8, for up to 5% error instead of 0.5%.
        return_lse: also return the natural log of each sum of exponentials, as float32 (total_q, heads).
        out: a contiguous tensor to fill and return. One that overlaps an input is refused.
        row: the backend and settings to use instead of the default.

    Returns:
        (total_q, heads, latent) in q's dtype (bfloat16 for FP8), or that and the LSE. A query with no keys gives zeros
        and -inf. A sequence whose offsets, length or page ids are out of range gives NaN.
    """
    options = "ragged" if kv_indices is None else "page_list", causal, max_q_len, v_head_dim, math, return_lse, row
    others = qo_indptr, kv_indptr, kv_lens, kv_indices, sinks
    return run_decode(q, kv, others, out, (sm_scale, q_scale, kv_scale), options)


def decode_paged(
    q: Columns,
    kv_pages: Columns,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    sm_scale: Scale = None,
    qo_indptr: Tensor | None = None,
    kv_scale: Scale = None,
    q_scale: Scale = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    max_q_len: int | None = None,
    v_head_dim: int | None = None,
    math: str = "16-bit",
    return_lse: bool = False,
    out: Tensor | None = None,
    row: Row | None = None,
) -> Any:
    """MLA decode on a paged cache. The arguments not listed here are those of `decode`.

    Args:
        q: (batch, q_len, heads, columns) or (batch, heads, columns); with qo_indptr, (total_q, heads, columns).
        kv_pages: (pages, page_size, width) or (pages, page_size, 1, width), with any page size. It is never copied.
        block_table: (batch, pages a sequence). Entries past a sequence's last page may hold anything.
        kv_lens: (batch,), counting the tokens that the queries stand for.
        kv_scale: for MXFP4, row page x page_size + offset holds the scales of that token.

    Returns:
        A tensor shaped like q but of the latent width, or that and the LSE.
    """
    options = "paged", causal, max_q_len, v_head_dim, math, return_lse, row
    others = qo_indptr, None, kv_lens, block_table, sinks
    return run_decode(q, kv_pages, others, out, (sm_scale, q_scale, kv_scale), options)


def decode_sparse(
    q: Columns,
    kv_pages: Columns,
    indices: Tensor,
    *,
    sm_scale: Scale = None,
    topk_lens: Tensor | None = None,
    kv_scale: Scale = None,
    q_scale: Scale = None,
    sinks: Tensor | None = None,
    v_head_dim: int | None = None,
    math: str = "16-bit",
    return_lse: bool = False,
    out: Tensor | None = None,
    row: Row | None = None,
) -> Any:
    """MLA decode in which each query token has its own list of slots. Other arguments are those of `decode_paged`.

    Args:
        q: (total_q, heads, columns) or (batch, q_len, heads, columns).
        indices: (total_q, k) or (batch, q_len, k) slots, each page x page_size + offset, in any order. -1 means no
            token, a repeated slot counts each time, and any other slot out of range gives NaN.
        topk_lens: (total_q,) or (batch, q_len): only this many entries of each list count.

    Returns:
        A tensor shaped like q but of the latent width, or that and the LSE.
    """
    options = "topk", True, None, v_head_dim, math, return_lse, row
    others = None, None, topk_lens, indices, sinks
    return run_decode(q, kv_pages, others, out, (sm_scale, q_scale, kv_scale), options)


def use_tables(tables: Tables | None) -> None:
    """Have later library calls take their rows from `tables`, such as configs.TABLES, or with None from no table."""
    check_tables(tables or {})
    library_tables.clear()
    library_tables.update({gpu: dict(table) for gpu, table in (tables or {}).items()})
    warm_calls.clear()


def run_decode(q: Any, kv: Any, others: tuple[Any, ...], out: Any, scales: Any, options: tuple[Any, ...]) -> Any:
    """`others` are the last inputs of Tensors, and `options` the last fields of Settings."""
    q_rope = kv_rope = q_tensor = kv_tensor = None
    if type(q) is not Tensor and isinstance(q, (tuple, list)) and len(q) == 2:
        q, q_rope = q
    if type(kv) is not Tensor and isinstance(kv, (tuple, list)) and len(kv) == 2:
        kv, kv_rope = kv
    is_traced = is_compiling()
    sm_scale, q_scale, kv_scale = [traceable_scale(scale, q.device) for scale in scales] if is_traced else scales
    if kv_scale is not None and isinstance(kv_scale, Tensor):
        kv_tensor, kv_scale = kv_scale, None
    if q_scale is not None and isinstance(q_scale, Tensor):
        q_tensor, q_scale = q_scale, 1.0
    if type(sm_scale) is not float and isinstance(sm_scale, Tensor) and isinstance(q, Tensor):
        sm_scale, q_tensor = _with_tensor_sm_scale(sm_scale, q_tensor, q.device, is_traced)
    inputs = (q, q_rope, q_tensor, kv, kv_rope, kv_tensor) + others
    settings = (sm_scale, q_scale, kv_scale) + options
    if is_traced:
        results = call_operator(inputs, out, Settings(*settings))
    else:
        try:
            results = run_call(inputs, out, settings, prepare_library_call)
        except TypeError:
            if not any(map(is_wrapper, (*inputs, out))):
                raise
            results = call_operator(inputs, out, Settings(*settings))  # each wrapper hands over what it stands for
        if out is not None:
            increment_version(out)
    return results[0] if results[1] is None else results


def _with_tensor_sm_scale(
    sm_scale: Tensor, q_scale: Tensor | None, device: torch.device, is_traced: bool
) -> tuple[float, Tensor | None]:
    """Reading a GPU's scale would sync, so it travels with Q's, which multiplies the scores too."""
    if not is_traced:
        checked_scalar(sm_scale, "sm_scale", sm_scale.device if sm_scale.is_cpu else device)
        if sm_scale.is_cpu:
            return sm_scale.item(), q_scale
    return 1.0, sm_scale if q_scale is None else sm_scale.float() * q_scale
