"""Whole caches, to and from floats. A GPU runs kernels, which give the same bytes as the torch code on a CPU."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mixed_mla.api.cache_checks import bad_cache, checked_cache_scale, formats_that_fit
from mixed_mla.api.checks import (
    FLOAT_DTYPES,
    bad_argument,
    checked_number,
    checked_scalar,
    has_aligned_rows,
    is_plain_tensor,
    is_wrapper,
    widths_with,
    with_plain_strides,
)
from mixed_mla.api.tracing import traceable_scale
from mixed_mla.device import describe_device
from mixed_mla.formats.chunked import dequantize_in_torch, peak_in_torch, quantize_in_torch
from mixed_mla.formats.descriptor import Cache, CacheFormat
from mixed_mla.formats.fp8 import FP8_DTYPES
from mixed_mla.formats.registry import CACHE_FORMATS, stored_dtype
from mixed_mla.problem import MODEL_WIDTHS, Widths


def quantize_fp8(
    x: Tensor, dtype: torch.dtype | None = None, *, scale: float | Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Quantise (..., columns) floats to FP8 values of the same shape and a float32 scale of shape (1,).

    Without `scale`, the largest finite magnitude becomes the largest FP8 value; with it, larger values saturate.
    `dtype` defaults to float8_e4m3fnuz on an MI300 and to float8_e4m3fn elsewhere. NaN and infinity are stored as NaN.
    """
    if dtype is not None and dtype not in FP8_DTYPES:
        raise ValueError(f"dtype must be one of {FP8_DTYPES}, got {dtype}")
    values, scale = _quantize_traceably(x, "fp8", dtype, scale)
    return values, scale


def quantize_fp8_ds_mla(x: Tensor) -> Tensor:
    """Quantise (..., 576) floats to uint8 (..., 656): rows that hold their own scales, and keep rope in bf16."""
    return _quantize_traceably(x, "fp8_ds_mla")[0]


def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise (..., columns) floats to float4_e2m1fn_x2 values (..., columns / 2) and float8_e8m0fnu scales.

    The scales are padded as the competition's are, to a multiple of 256 rows and of 8 columns. Ties round away from
    zero. A block that holds a NaN or an infinity gets the NaN scale.
    """
    values, scales = _quantize_traceably(x, "mxfp4")
    return values, scales


def dequantize(kv: Tensor, kv_scale: float | Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values that a cache of any format stands for, as a new (..., columns) tensor of `dtype`."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {FLOAT_DTYPES}, got {dtype}")
    if torch.compiler.is_compiling():
        return _dequantize_op(kv.detach(), *_tensor_and_number(traceable_scale(kv_scale, kv.device)), dtype)
    with torch.no_grad():
        return _dequantize(kv, *_tensor_and_number(kv_scale), dtype)


@torch.no_grad()
def quantize_without_kernels(x: Tensor, kv_format: str, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The rows and any scale, by torch alone on any device: for references, which must not rest on our kernels."""
    return _filled_cache(x, kv_format, dtype, None, None)


def cache_kernels(device: torch.device, kv_format: str = "bf16") -> ModuleType | None:
    """The kernels' launchers, or None where torch does the work: on a CPU, without Triton, or for other formats."""
    if not _runs_kernels(device):
        return None
    try:
        from mixed_mla.kernels.cache import launch
    except ImportError:
        return None
    return launch if kv_format in launch.KERNEL_FORMATS else None


def _runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def checked_positive(scale: Any, name: str) -> float:
    """A scale that values will be divided by, in float32."""
    if (number := checked_number(scale, name)) < 2**-126:
        raise ValueError(f"{name} must be positive, and at least 2 ** -126, got {scale}")
    return number


def _tensor_and_number(scale: Any) -> tuple[Tensor | None, Any]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def _quantize_traceably(x: Any, kv_format: str, dtype: torch.dtype | None = None, scale: Any = None) -> list[Tensor]:
    is_traced = torch.compiler.is_compiling()
    if is_traced or is_wrapper(x):
        scale = traceable_scale(scale, x.device) if is_traced else scale
        return _quantize_op(x.detach(), kv_format, dtype, *_tensor_and_number(scale))
    with torch.no_grad():
        return _quantize(x, kv_format, dtype, *_tensor_and_number(scale))


def _empty_cache(x: Tensor, kv_format: str, dtype: torch.dtype | None, *_scale: Any) -> list[Tensor]:
    """The rows for `x`, and the format's scale tensor if it has one."""
    cache_format, widths = CACHE_FORMATS[kv_format], widths_with(int(x.shape[-1])) if x.ndim > 1 else None
    if widths is None or widths not in cache_format.widths or x.dtype not in FLOAT_DTYPES[:3]:
        raise _bad_floats(x, cache_format)
    dtype = stored_dtype(cache_format, dtype, describe_device(x.device).arch)
    rows = x.new_empty((*x.shape[:-1], cache_format.row_bytes(widths)), dtype=dtype)
    if cache_format.scale_block:
        size = cache_format.padded_scale_shape(x.numel() // widths.columns, widths)
        return [rows.view(cache_format.dtypes[0]), x.new_zeros(size, dtype=torch.uint8).view(torch.float8_e8m0fnu)]
    return [rows, x.new_empty(1, dtype=torch.float32)] if cache_format.has_tensor_scale else [rows]


def _bad_floats(x: Any, cache_format: CacheFormat) -> Exception:
    columns = " or ".join(str(each.columns) for each in cache_format.widths)
    return bad_argument("x", f"a bfloat16, float16 or float32 tensor (..., {columns})", x)


def _quantize(
    x: Tensor, kv_format: str, dtype: torch.dtype | None, scale: Tensor | None, number: float | None
) -> list[Tensor]:
    if not is_plain_tensor(x):
        raise _bad_floats(x, CACHE_FORMATS[kv_format])
    return _filled_cache(x, kv_format, dtype, number if scale is None else scale, cache_kernels(x.device, kv_format))


def _filled_cache(
    x: Tensor, kv_format: str, dtype: torch.dtype | None, fixed_scale: Any, kernels: ModuleType | None
) -> list[Tensor]:
    cache_format, results = CACHE_FORMATS[kv_format], _empty_cache(x, kv_format, dtype)
    widths, tokens = _widths_of(x), _as_kernel_view(x, 2)
    kernels = None if tokens is None else kernels
    rows = results[0].view(torch.uint8) if cache_format.is_packed else results[0]
    scale = results[1].view(torch.uint8) if cache_format.scale_block else None
    if cache_format.has_tensor_scale:
        scale = results[1]
        if isinstance(fixed_scale, Tensor):
            scale.copy_(checked_scalar(fixed_scale, "scale", x.device).reshape(1))
        elif fixed_scale is not None:
            scale.fill_(checked_positive(fixed_scale, "scale"))
        else:
            peak = kernels.launch_peak(tokens, widths) if kernels else peak_in_torch(x)
            # The competition divides in bf16, which decides the last bit. float16 lacks the range for small scales.
            peak = peak.to(torch.float32 if x.dtype is torch.float16 else x.dtype)
            scale.copy_(peak.clamp(min=1e-12) / torch.finfo(rows.dtype).max)
    if kernels:
        cache = Cache(cache_format, rows.view(-1, 1, rows.shape[-1]), None, scale, 1.0)
        kernels.bind_store(tokens, None, cache, widths)(tokens, None, cache.kv, None, scale, None)
    else:
        quantize_in_torch(cache_format, x, rows, _scale_by_slot(cache_format, scale, rows, widths))
    return results


def _widths_of(x: Tensor) -> Widths:
    return next(widths for widths in MODEL_WIDTHS if widths.columns == x.shape[-1])


def _as_kernel_view(tensor: Tensor, axes: int) -> Tensor | None:
    """With only this many axes, if its layout allows that. Other layouts are left to torch, which needs no copy."""
    if tensor.numel() == 0:
        return None
    try:
        view = with_plain_strides(tensor.view(-1, *tensor.shape[1 - axes :]))
    except RuntimeError:
        return None
    return view if has_aligned_rows(view) else None


def recognize_cache(kv: Any, scales: Tensor | None, name: str = "kv") -> tuple[CacheFormat, Widths]:
    """With no query to give the widths, 288 bytes may be FP8 or MXFP4, and the scale tells which."""
    is_cache = isinstance(kv, Tensor) and kv.ndim > 1
    found = [(each, widths) for widths in MODEL_WIDTHS if is_cache for each in formats_that_fit(kv, widths)]
    if not found:
        raise bad_cache(name, kv, Widths())
    has_blocks = scales is not None and scales.itemsize == 1
    return max(found, key=lambda pair: bool(pair[0].scale_block) == has_blocks)


def _empty_values(kv: Tensor, scales: Tensor | None, _number: float | None, dtype: torch.dtype) -> Tensor:
    return kv.new_empty((*kv.shape[:-1], recognize_cache(kv, scales)[1].columns), dtype=dtype)


def _dequantize(kv: Tensor, scales: Tensor | None, number: float | None, dtype: torch.dtype) -> Tensor:
    cache_format, widths = recognize_cache(kv, scales)
    if not is_plain_tensor(kv):
        raise bad_cache("kv", kv, widths)
    scale, number = checked_cache_scale(cache_format, kv, number if scales is None else scales, widths)
    rows = kv.view(stored_dtype(cache_format, kv.dtype, describe_device(kv.device).arch))
    values = _empty_values(kv, scales, number, dtype)
    pages = _as_kernel_view(rows.squeeze(2) if rows.ndim == 4 else rows.unsqueeze(1) if rows.ndim == 2 else rows, 3)
    if pages is not None and dtype is not torch.float64 and (kernels := cache_kernels(kv.device, cache_format.name)):
        kernels.launch_load(Cache(cache_format, pages, None, scale, number), widths, values.view(-1, widths.columns))
        return values
    if cache_format.has_tensor_scale and scale is None:
        scale = kv.new_full((1,), number, dtype=torch.float32)
    dequantize_in_torch(cache_format, rows, _scale_by_slot(cache_format, scale, rows, widths), values)
    return values


def _scale_by_slot(cache_format: CacheFormat, scale: Tensor | None, rows: Tensor, widths: Widths) -> Tensor | None:
    """Block scales as a view without their padding, with the cache's leading axes."""
    if scale is None or not cache_format.scale_block:
        return scale
    slots, blocks = rows.shape[:-1], cache_format.scale_bytes(widths)
    return scale[: slots.numel(), :blocks].view(*slots, blocks)


_quantize_op = torch.library.custom_op("mixed_mla::quantize", _quantize, mutates_args=())
_quantize_op.register_fake(_empty_cache)
_dequantize_op = torch.library.custom_op("mixed_mla::dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(_empty_values)
