"""Recognising and checking a caller's cache, which is never copied."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.checks import (
    MAX_ROWS,
    bad_argument,
    checked_number,
    checked_scalar,
    has_aligned_rows,
    is_plain_tensor,
    with_plain_strides,
)
from mixed_mla.device import describe_device
from mixed_mla.formats.descriptor import Cache, CacheFormat
from mixed_mla.formats.registry import CACHE_FORMATS, stored_dtype
from mixed_mla.problem import Tensors, Widths
from mixed_mla.runtime.launch_cache import Inputs

_KV, _KV_SCALE = Tensors._fields.index("kv"), Tensors._fields.index("kv_scale")


def formats_that_fit(kv: Tensor, widths: Widths) -> list[CacheFormat]:
    """At most one, since no two formats have rows of one size for the same widths."""
    return [
        each
        for each in CACHE_FORMATS.values()
        if kv.dtype in each.dtypes and widths in each.widths and each.row_bytes(widths) == kv.shape[-1] * kv.itemsize
    ]


def bad_cache(name: str, kv: Any, widths: Widths) -> Exception:
    kinds = (
        f"{each.name} ({' or '.join(map(str, each.dtypes))}, {each.row_bytes(widths) // each.dtypes[0].itemsize} wide)"
        for each in CACHE_FORMATS.values()
        if widths in each.widths
    )
    return bad_argument(name, f"a cache of {widths.latent} + {widths.rope} columns in {', or '.join(kinds)}", kv)


def checked_cache(
    kv: Any, kv_rope: Any, kv_scale: Any, widths: Widths, device: torch.device, name: str, *, is_ragged: bool = False
) -> Cache:
    """`kv_scale` is None, a number or a tensor."""
    if isinstance(kv, Tensor) and kv.device != device:
        raise bad_argument(name, f"on {device}, like the other tensors", kv)
    in_kv = widths if kv_rope is None else Widths(widths.latent, 0)
    if not (is_plain_tensor(kv) and kv.ndim > 1):
        raise bad_cache(name, kv, in_kv)
    if kv_rope is None:
        formats = formats_that_fit(kv, widths)
    else:
        formats = formats_that_fit(kv, widths) if not widths.rope else []
        formats = formats or [
            each
            for each in CACHE_FORMATS.values()
            if not each.is_packed and kv.dtype in each.dtypes and kv.shape[-1] == widths.latent
        ]
        if not formats:
            raise bad_argument(f"{name}[0]", f"bf16 or fp8 and {widths.latent} wide, since rope is held apart", kv)
        size = (*kv.shape[:-1], widths.rope)
        if not (is_plain_tensor(kv_rope, (kv.dtype,), device) and kv_rope.shape == size):
            raise bad_argument(f"{name}[1]", f"a {kv.dtype} tensor {size} on {device}", kv_rope)
    if not formats:
        raise bad_cache(name, kv, widths)
    [cache_format] = formats
    dtype = stored_dtype(cache_format, kv.dtype, describe_device(device).arch)
    pages = _as_pages(kv, name, is_ragged).view(dtype)
    rope = _as_pages(kv_rope, f"{name}[1]", is_ragged).view(dtype) if in_kv != widths else None
    return Cache(cache_format, pages, rope, *checked_cache_scale(cache_format, kv, kv_scale, widths))


def _as_pages(kv: Tensor, name: str, is_ragged: bool) -> Tensor:
    width = kv.shape[-1]
    pages = kv.unsqueeze(1) if kv.ndim == 2 else kv.squeeze(2) if kv.ndim == 4 else kv
    if is_ragged and (pages.ndim != 3 or pages.shape[1] != 1):
        raise bad_argument(name, f"(total_kv, {width}) or (total_kv, 1, {width}), with one KV head and no pages", kv)
    if pages.ndim != 3 or pages.shape[1] == 0:
        wanted = f"(pages, page_size, {width}) or (pages, page_size, 1, {width}), with one KV head after the tokens"
        raise bad_argument(name, wanted, kv)
    pages = with_plain_strides(pages)
    if pages.shape[0] * pages.shape[1] > MAX_ROWS or pages.stride(0 if is_ragged else 1) * kv.itemsize >= 2**31:
        raise bad_argument(name, f"of at most {MAX_ROWS} tokens, under 2 GiB apart", kv)
    if kv.data_ptr() % 16:
        raise ValueError(f"{name} must be 16-byte aligned (it is never copied), got the address {kv.data_ptr():#x}")
    if not has_aligned_rows(pages):
        raise bad_argument(name, "of dense rows that are a multiple of 16 bytes apart (it is never copied)", kv)
    return pages


def checked_cache_scale(
    cache_format: CacheFormat, kv: Tensor, scale: Any, widths: Widths
) -> tuple[Tensor | None, float]:
    """The scale as a tensor, if it is one, and as a number."""
    if cache_format.scale_block:
        return _checked_block_scales(cache_format, kv, scale, widths), 1.0
    if not cache_format.has_tensor_scale:
        if scale is not None:
            raise bad_argument("kv_scale", f"None for a cache in the {cache_format.name} format", scale)
        return None, 1.0
    if scale is None:
        raise TypeError("kv_scale must be given for an FP8 cache, as a number or a tensor of one float, got None")
    if isinstance(scale, Tensor):
        return checked_scalar(scale, "kv_scale", kv.device), 1.0
    return None, checked_number(scale, "kv_scale")


def _checked_block_scales(cache_format: CacheFormat, kv: Tensor, scales: Any, widths: Widths) -> Tensor:
    exact = slots, blocks = kv.shape[:-1].numel(), cache_format.scale_bytes(widths)
    padded = cache_format.padded_scale_shape(slots, widths)
    if is_plain_tensor(scales, (torch.float8_e8m0fnu, torch.uint8), kv.device) and scales.ndim > 1:
        rows, columns = scales.shape[:-1].numel(), scales.shape[-1]
        if columns == 2 * blocks:
            raise ValueError(
                f"kv_scale must have one scale for each {cache_format.scale_block} columns, as MXFP4 does, got "
                f"{tuple(scales.shape)}: one for each {cache_format.scale_block // 2} is another FP4 format"
            )
        if rows >= slots and columns in (blocks, padded[1]) and scales.stride(-1) == 1:
            flat = scales.view(torch.uint8).flatten(0, -2)
            if flat.data_ptr() == scales.data_ptr():
                check_scales_line_up(kv, scales)
                return with_plain_strides(flat)
    wanted = f"float8_e8m0fnu or uint8 with dense, evenly spaced rows on {kv.device}: {exact}, or padded to {padded}"
    raise bad_argument("kv_scale", wanted, scales)


def recheck_for(cache_format: CacheFormat) -> Callable[[Inputs], None] | None:
    """What a warm decode call must still check of such a cache."""
    return (lambda inputs: check_scales_line_up(inputs[_KV], inputs[_KV_SCALE])) if cache_format.scale_block else None


def check_scales_line_up(kv: Tensor, scales: Tensor) -> None:
    """Spare rows of scales are padding, or belong to tokens that were sliced off, which is right only at the end."""
    slots, rows = kv.shape[:-1].numel(), scales.shape[:-1].numel()
    if rows == slots or slots == 0:
        return
    page_size, page_stride = slots // len(kv), max(kv.stride(0), 1)
    first_slot = kv.storage_offset() // page_stride * page_size
    first_row = scales.storage_offset() // max(scales.stride(0), 1) * (rows // len(scales))
    slots_in_storage = -(-kv.untyped_storage().nbytes() // page_stride) * page_size
    is_same_layer = first_slot * rows == first_row * slots
    if not (first_slot == first_row or is_same_layer) or rows >= slots_in_storage + 256:
        raise ValueError(
            f"kv_scale must be sliced as the cache is, got {rows} rows from row {first_row} for {slots} slots from "
            f"slot {first_slot}. If they do belong together, pass exactly {slots} rows"
        )
