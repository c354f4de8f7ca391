"""FlashMLA's decode interface, with its arguments, defaults and conventions.

from mixed_mla.integrations.flash_mla import flash_mla_with_kvcache, get_mla_metadata
"""

import re
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.checks import bad_argument
from mixed_mla.api.decode import run_decode

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

# FlashMLA's names for the arguments that the library's errors mention.
_NAMES = {
    "kv_pages": "k_cache",
    "kv_lens": "cache_seqlens",
    "v_head_dim": "head_dim_v",
    "sm_scale": "softmax_scale",
    "sinks": "attn_sink",
    "topk_lens": "topk_length",
    "q_scale": "descale_q",
    "kv_scale": "descale_k",
}
_OTHER_LAYOUT_BYTES = 584  # of FlashMLA's sparse cache for 512 columns: 448 FP8, 64 bf16 and 8 of scales


class FlashMLASchedMeta:
    """Empty, since the kernel schedules itself. One serves any shapes and lengths, and never goes stale."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments of its earlier releases are accepted and ignored."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: None = None,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode on a block table, or with `indices` sparse decode.

    Args:
        q: (batch, q_len, heads, columns).
        k_cache: (pages, page_size, 1, width), in any of the library's formats and with any page size.
        block_table, cache_seqlens: (batch, pages a sequence) and (batch,). Not read with `indices`.
        tile_scheduler_metadata, num_splits: not read.
        softmax_scale: by default columns ** -0.5, which is no real model's.
        is_fp8_kvcache: not read, since the cache's dtype and width give its format.
        indices: (batch, q_len, k) slots. One that is negative or past the end of the cache means no token.
        attn_sink: (heads,) logits that join the softmax's denominator.
        topk_length: (batch,). Only this many entries of each of a sequence's lists count.
        descale_q, descale_k: the scale of an FP8 q and of a plain FP8 cache, as in SGLang's and vLLM's builds.

    Returns:
        The output (batch, q_len, heads, head_dim_v), and the float32 LSE (batch, heads, q_len), which is +inf for a
        query with no keys.
    """
    if not isinstance(q, Tensor) or q.ndim != 4:
        raise bad_argument("q", "a tensor (batch, q_len, heads, columns)", q)
    if extra_k_cache is not None or extra_indices_in_kvcache is not None or extra_topk_length is not None:
        raise ValueError(
            "extra_k_cache, extra_indices_in_kvcache and extra_topk_length must be None: a second cache is not "
            "supported. Attend to each cache in a call of its own, and join them with mixed_mla.merge_states"
        )
    if softmax_scale is None:
        softmax_scale = q.shape[3] ** -0.5
    if getattr(k_cache, "dtype", None) is torch.int8:
        k_cache = k_cache.view(torch.uint8)
    if indices is None:
        if topk_length is not None:
            raise bad_argument("topk_length", "None without indices", topk_length)
    elif causal:
        raise ValueError("causal must be False with indices, which alone say what each query sees")
    elif topk_length is not None:
        topk_length = _for_each_query(topk_length, q)
    kv_layout, lens, ids = ("paged", cache_seqlens, block_table) if indices is None else ("topk", topk_length, indices)
    options = kv_layout, causal, None, head_dim_v, "16-bit", True, None, True  # the last fields of Settings
    scales = softmax_scale, descale_q, descale_k
    try:
        out, lse = run_decode(q, k_cache, (None, None, lens, ids, attn_sink), None, scales, options)
    except (TypeError, ValueError) as error:
        raise _in_flash_mla_terms(error, k_cache) from None
    return out, lse.mT


def _for_each_query(topk_length: Any, q: Tensor) -> Tensor:
    if not isinstance(topk_length, Tensor) or topk_length.shape != q.shape[:1]:
        raise bad_argument("topk_length", f"an int32 or int64 tensor ({len(q)},)", topk_length)
    return topk_length if q.shape[1] == 1 else topk_length[:, None].expand(q.shape[:2])


def _in_flash_mla_terms(error: TypeError | ValueError, k_cache: Any) -> Exception:
    if isinstance(k_cache, Tensor) and k_cache.ndim == 4:
        if k_cache.shape[2] > 1:
            return bad_argument("k_cache", "(pages, page_size, 1, width): several KV heads are not supported", k_cache)
        if k_cache.shape[3] * k_cache.itemsize == _OTHER_LAYOUT_BYTES:
            wanted = "of 656-byte rows for 576 columns: FlashMLA's layout for 512 columns is not supported"
            return bad_argument("k_cache", wanted, k_cache)
    return type(error)(re.sub(r"\w+", lambda word: _NAMES.get(word[0], word[0]), str(error)))
