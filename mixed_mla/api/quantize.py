"""Whole caches, to and from floats."""

from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.cache_checks import bad_cache, checked_cache_scale, formats_that_fit
from mixed_mla.api.checks import FLOAT_DTYPES, bad_argument, is_plain_tensor, widths_with
from mixed_mla.device import describe_device
from mixed_mla.formats.chunked import dequantize_in_torch, peak_in_torch, quantize_in_torch
from mixed_mla.formats.descriptor import CacheFormat
from mixed_mla.formats.fp8 import FP8_DTYPES, FP8_FORMAT
from mixed_mla.formats.fp8_ds_mla import DS_FORMAT
from mixed_mla.formats.mxfp4 import MXFP4_FORMAT
from mixed_mla.formats.registry import stored_dtype
from mixed_mla.problem import MODEL_WIDTHS, Widths


@torch.no_grad()
def quantize_fp8(
    x: Tensor, dtype: torch.dtype | None = None, *, scale: float | Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Quantise (..., columns) floats to FP8 values of the same shape and a float32 scale of shape (1,).

    Without `scale`, the largest finite magnitude becomes the largest FP8 value; with it, larger values saturate.
    `dtype` defaults to float8_e4m3fnuz on an MI300 and to float8_e4m3fn elsewhere. NaN and infinity are stored as NaN.
    """
    widths = _checked_floats(x, FP8_FORMAT)
    if dtype is not None and dtype not in FP8_DTYPES:
        raise ValueError(f"dtype must be one of {FP8_DTYPES}, got {dtype}")
    dtype = stored_dtype(FP8_FORMAT, dtype, describe_device(x.device).arch)
    if scale is None:
        # The competition divides in bf16, which decides the last bit. float16 lacks the range for small scales.
        peak = peak_in_torch(x).to(torch.float32 if x.dtype is torch.float16 else x.dtype)
        scale = (peak.clamp(min=1e-12) / torch.finfo(dtype).max).float()
    elif not isinstance(scale, Tensor):
        scale = x.new_full((1,), scale, dtype=torch.float32)
    return _quantized(x, FP8_FORMAT, widths, dtype, scale), scale.reshape(1)


@torch.no_grad()
def quantize_fp8_ds_mla(x: Tensor) -> Tensor:
    """Quantise (..., 576) floats to uint8 (..., 656): rows that hold their own scales, and keep rope in bf16."""
    return _quantized(x, DS_FORMAT, _checked_floats(x, DS_FORMAT), torch.uint8, None)


@torch.no_grad()
def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise (..., columns) floats to float4_e2m1fn_x2 values (..., columns / 2) and float8_e8m0fnu scales.

    The scales are padded as the competition's are, to a multiple of 256 rows and of 8 columns. Ties round away from
    zero. A block that holds a NaN or an infinity gets the NaN scale.
    """
    widths = _checked_floats(x, MXFP4_FORMAT)
    scales = x.new_zeros(MXFP4_FORMAT.padded_scale_shape(x.shape[:-1].numel(), widths), dtype=torch.uint8)
    values = _quantized(x, MXFP4_FORMAT, widths, torch.uint8, scales)
    return values.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)


@torch.no_grad()
def dequantize(kv: Tensor, kv_scale: float | Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values that a cache of any format stands for, as a new (..., columns) tensor of `dtype`."""
    cache_format, widths = _recognized(kv, kv_scale)
    scale, number = checked_cache_scale(cache_format, kv, kv_scale, widths)
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {FLOAT_DTYPES}, got {dtype}")
    if cache_format.has_tensor_scale and scale is None:
        scale = kv.new_full((1,), number, dtype=torch.float32)
    rows = kv.view(stored_dtype(cache_format, kv.dtype, describe_device(kv.device).arch))
    values = kv.new_empty((*kv.shape[:-1], widths.columns), dtype=dtype)
    dequantize_in_torch(cache_format, rows, _scale_by_slot(cache_format, scale, rows, widths), values)
    return values


def _checked_floats(x: Any, cache_format: CacheFormat) -> Widths:
    widths = widths_with(x.shape[-1]) if is_plain_tensor(x, FLOAT_DTYPES[:3]) and x.ndim > 1 else None
    if widths is None or widths not in cache_format.widths:
        columns = " or ".join(str(each.columns) for each in cache_format.widths)
        raise bad_argument("x", f"a bfloat16, float16 or float32 tensor (..., {columns})", x)
    return widths


def _recognized(kv: Any, kv_scale: Any) -> tuple[CacheFormat, Widths]:
    """With no query to give the widths, 288 bytes may be FP8 or MXFP4, and the scale tells which."""
    is_cache = is_plain_tensor(kv) and kv.ndim > 1
    found = [(each, widths) for widths in MODEL_WIDTHS if is_cache for each in formats_that_fit(kv, widths)]
    if not found:
        raise bad_cache("kv", kv, Widths())
    has_blocks = isinstance(kv_scale, Tensor) and kv_scale.itemsize == 1
    return max(found, key=lambda pair: bool(pair[0].scale_block) == has_blocks)


def _quantized(
    x: Tensor, cache_format: CacheFormat, widths: Widths, dtype: torch.dtype, scale: Tensor | None
) -> Tensor:
    rows = x.new_empty((*x.shape[:-1], cache_format.row_bytes(widths)), dtype=dtype)
    quantize_in_torch(cache_format, x, rows, _scale_by_slot(cache_format, scale, rows, widths))
    return rows


def _scale_by_slot(cache_format: CacheFormat, scale: Tensor | None, rows: Tensor, widths: Widths) -> Tensor | None:
    """Block scales as a view without their padding, with the cache's leading axes."""
    if scale is None or not cache_format.scale_block:
        return scale
    slots, blocks = rows.shape[:-1], cache_format.scale_bytes(widths)
    return scale[: slots.numel(), :blocks].view(*slots, blocks)
