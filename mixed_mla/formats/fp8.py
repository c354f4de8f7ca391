"""fp8: one E4M3 byte a column, and one float32 scale for the whole cache. Real value = stored x scale."""

import math

import torch
from torch import Tensor

from mixed_mla.formats.descriptor import CacheFormat

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def native_fp8_dtype(arch: str) -> torch.dtype:
    return torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn


def finite_magnitudes(x: Tensor) -> Tensor:
    """NaN and infinity count as zero, so that they never spoil a scale that other values share."""
    return x.abs().nan_to_num_(0.0, 0.0)


def saturate_to_fp8(scaled: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`scaled` in FP8, with NaN where `x`, which it was scaled from, is not finite."""
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).where(x.isfinite() & ~scaled.isnan(), math.nan).to(dtype)


def _quantize_fp8_rows(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, None]:
    assert scale is not None
    scaled = x.float() / scale.reshape(())
    # The competition divides in bf16, which decides the last bit.
    return saturate_to_fp8(scaled.bfloat16() if x.dtype is torch.bfloat16 else scaled, x, dtype), None


def _dequantize_fp8_rows(rows: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return rows.to(dtype) if scale is None else rows.to(dtype).mul_(scale.reshape(()))


FP8_FORMAT = CacheFormat(
    name="fp8",
    dtypes=(*FP8_DTYPES, torch.uint8),
    row_bytes=lambda widths: widths.columns,
    quantize=_quantize_fp8_rows,
    dequantize=_dequantize_fp8_rows,
    has_tensor_scale=True,
)
