"""A paged cache's life: allocating it, and appending tokens."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.cache_checks import check_scales_line_up, checked_cache
from mixed_mla.api.checks import (
    FLOAT_DTYPES,
    MAX_ROWS,
    aligned_rows,
    bad_argument,
    checked_index,
    describe_widths,
    is_plain_tensor,
    is_wrapper,
    widths_with,
)
from mixed_mla.api.quantize import cache_kernels, checked_positive
from mixed_mla.api.tracing import traceable_scale
from mixed_mla.device import describe_device
from mixed_mla.formats.chunked import append_in_torch
from mixed_mla.formats.descriptor import CacheFormat
from mixed_mla.formats.registry import CACHE_FORMATS, KV_FORMATS, stored_dtype
from mixed_mla.problem import MODEL_WIDTHS, Widths
from mixed_mla.runtime.launch_cache import find_warm, remember_warm


def allocate_cache(
    pages: int,
    page_size: int,
    kv_format: str,
    device: torch.device | str | None = None,
    *,
    widths: tuple[int, int] = (512, 64),
    dtype: torch.dtype | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A cache of zeros, as (kv_pages, kv_scale): (pages, page_size, 1, width), and what the format has for a scale.

    MXFP4's scales are uint8, which torch.compile can write, unlike float8_e8m0fnu.

    Args:
        widths: the latent and rope columns.
        dtype: one of the format's, such as float16 for "bf16".
        scale: of an FP8 cache, 1.0 by default. Values beyond 448 times this saturate (240 in float8_e4m3fnuz).
    """
    cache_format, widths = checked_format(kv_format, widths, dtype)
    for name, count, least in (("pages", pages, 0), ("page_size", page_size, 1)):
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < least:
            raise ValueError(f"{name} must be an int of at least {least}, got {count!r}")
    slots = int(pages) * int(page_size)
    if slots > MAX_ROWS:
        raise ValueError(f"pages x page_size must be at most {MAX_ROWS}, got {slots}")
    if scale is not None and not cache_format.has_tensor_scale:
        raise ValueError(f"scale must be None for a cache in the {kv_format} format, got {scale!r}")
    scale = 1.0 if scale is None else checked_positive(scale, "scale")
    stored = torch.zeros((pages, page_size, 1, cache_format.row_bytes(widths)), dtype=torch.uint8, device=device)
    if dtype is None and cache_format.has_tensor_scale:
        dtype = stored_dtype(cache_format, None, describe_device(stored.device).arch)
    kv = stored.view(dtype or cache_format.dtypes[0])
    if cache_format.scale_block:
        return kv, stored.new_zeros(cache_format.padded_scale_shape(slots, widths))
    return kv, stored.new_full((1,), scale, dtype=torch.float32) if cache_format.has_tensor_scale else None


def checked_format(kv_format: Any, widths: Any, dtype: Any) -> tuple[CacheFormat, Widths]:
    if kv_format not in KV_FORMATS:
        raise ValueError(f"kv_format must be one of {KV_FORMATS}, got {kv_format!r}")
    cache_format = CACHE_FORMATS[kv_format]
    if not isinstance(widths, (tuple, list)) or tuple(widths) not in cache_format.widths:
        raise ValueError(
            f"widths must be one of {list(map(tuple, cache_format.widths))} in {kv_format}, got {widths!r}"
        )
    if dtype is not None and dtype not in cache_format.dtypes:
        raise ValueError(f"dtype must be one of {cache_format.dtypes} in {kv_format}, got {dtype}")
    return cache_format, Widths(*map(int, widths))


def append(
    latent: Tensor,
    rope: Tensor | None,
    kv_pages: Tensor | tuple[Tensor, Tensor],
    slots: Tensor,
    *,
    kv_scale: float | Tensor | None = None,
) -> None:
    """Quantise tokens and store them in a cache of any format. On a GPU this is one launch, with no sync.

    Args:
        latent: (tokens, latent width) in bfloat16, float16 or float32. Other leading axes are flattened.
        rope: (tokens, rope width) in that dtype, or None if `latent` holds those columns too, or there are none.
        kv_pages: the cache, in any form that the decode calls take.
        slots: int32 or int64 (tokens,), each page x page_size + offset and all different. A slot of -1, or any other
            out of range, is skipped.
        kv_scale: as for the decode calls. An FP8 cache's is fixed, and larger values saturate; MXFP4's are written.
    """
    kv, kv_rope = kv_pages if isinstance(kv_pages, (tuple, list)) and len(kv_pages) == 2 else (kv_pages, None)
    is_traced = torch.compiler.is_compiling()
    if is_traced:
        kv_scale = traceable_scale(kv_scale, latent.device)
    scales, number = (kv_scale, None) if isinstance(kv_scale, Tensor) else (None, kv_scale)
    if not is_traced:
        try:
            return _append(latent, rope, kv, kv_rope, scales, slots, number)
        except TypeError:
            if not any(map(is_wrapper, (latent, rope, slots))):
                raise
    # Inductor cannot write E8M0, so the graph breaks there.
    if is_traced and scales is not None and scales.dtype is torch.float8_e8m0fnu:
        return torch.compiler.disable(_append)(latent, rope, kv, kv_rope, scales, slots, number)
    # The operator tells the scales that it writes from the one that it reads, which may be shared or a constant.
    block_scales, scale = (scales, None) if scales is not None and scales.itemsize == 1 else (None, scales)
    floats = latent.detach(), None if rope is None else rope.detach()
    _append_op(*floats, kv, kv_rope, block_scales, scale, slots, number)


@torch.library.custom_op("mixed_mla::append", mutates_args=("kv", "kv_rope", "block_scales"))
def _append_op(
    latent: Tensor,
    rope: Tensor | None,
    kv: Tensor,
    kv_rope: Tensor | None,
    block_scales: Tensor | None,
    scale: Tensor | None,
    slots: Tensor,
    number: float | None,
) -> None:
    _append(latent, rope, kv, kv_rope, scale if block_scales is None else block_scales, slots, number)


def _append(latent: Any, rope: Any, kv: Any, kv_rope: Any, scales: Any, slots: Any, number: Any) -> None:
    given = latent, rope, kv, kv_rope, scales, slots
    key, store = find_warm(("append", number), given)
    if store:
        store(*given)
    elif store := _append_cold(given, number):
        remember_warm(key, store)
    written = kv, kv_rope, scales if scales is not None and scales.itemsize == 1 else None
    torch.autograd.graph.increment_version([tensor for tensor in written if tensor is not None])


@torch.no_grad()
def _append_cold(given: tuple[Any, ...], number: Any) -> Callable[..., None] | None:
    """Check and append. Returns a function that repeats the launch on other such tensors, if they need no copying."""
    latent, rope, kv, kv_rope, scales, slots = given
    latent, rope, widths = _checked_tokens(latent, rope)
    cache = checked_cache(kv, kv_rope, number if scales is None else scales, widths, latent.device, "kv_pages")
    if number is not None:
        checked_positive(number, "kv_scale")
    slots = checked_index(slots.flatten() if is_plain_tensor(slots) else slots, "slots", (len(latent),), latent.device)
    if len(latent) == 0 or len(cache.kv) == 0:
        return None
    kernels = cache_kernels(latent.device, cache.cache_format.name)
    if not kernels:
        append_in_torch(latent, rope, cache, slots)
        return None
    store = kernels.bind_store(latent, rope, cache, widths)
    ready = latent, rope, cache.kv, cache.kv_rope, cache.kv_scale, slots
    store(*ready)
    if any(view is not None and view.data_ptr() != t.data_ptr() for t, view in zip(given, ready, strict=True)):
        return None
    if not cache.cache_format.scale_block:
        return store

    def store_if_lined_up(latent: Any, rope: Any, kv: Any, kv_rope: Any, scales: Any, slots: Any) -> None:
        check_scales_line_up(kv, scales)
        store(latent, rope, kv, kv_rope, scales, slots)

    return store_if_lined_up


def _checked_tokens(latent: Any, rope: Any) -> tuple[Tensor, Tensor | None, Widths]:
    """As (tokens, columns)."""
    if not (is_plain_tensor(latent, FLOAT_DTYPES[:3]) and latent.ndim > 1 and (latent.is_cuda or latent.is_cpu)):
        raise bad_argument("latent", "a bfloat16, float16 or float32 tensor (tokens, columns) on a GPU or CPU", latent)
    tokens = latent.shape[:-1].numel()
    if tokens > MAX_ROWS:
        raise bad_argument("latent", f"of at most {MAX_ROWS} tokens", latent)
    if rope is None:
        widths = widths_with(latent.shape[-1])
    elif is_plain_tensor(rope, (latent.dtype,), latent.device) and _token_axes(rope) == _token_axes(latent):
        widths = Widths(latent.shape[-1], rope.shape[-1])
    else:
        raise bad_argument("rope", f"None, or {latent.dtype} {(*latent.shape[:-1], 'rope')} on {latent.device}", rope)
    if widths is None or widths not in MODEL_WIDTHS:
        got = " + ".join(map(str, widths or latent.shape[-1:]))
        raise ValueError(f"latent and rope must have {describe_widths()}, got {got}")
    rope = aligned_rows(rope.flatten(0, -2)) if rope is not None and widths.rope else None
    return aligned_rows(latent.flatten(0, -2)), rope, widths


def _token_axes(floats: Tensor) -> list[int] | None:
    """Without axes of one element, since engines give only one of the two its unit head axis."""
    return [size for size in floats.shape[:-1] if size != 1] if floats.ndim > 1 else None
