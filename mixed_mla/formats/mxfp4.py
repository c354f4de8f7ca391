"""mxfp4: two E2M1 values a byte, with the even column in the low four bits, and an E8M0 scale for each 32 columns.

The scales are a second tensor with a row for each slot. Byte b stands for 2 ** (b - 127), and 255 for NaN.
"""

import functools
import math

import torch
from torch import Tensor

from mixed_mla.formats.descriptor import CacheFormat

MX_BLOCK = 32
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _quantize_mxfp4_rows(x: Tensor, _scale: Tensor | None, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Ties round away from zero. A block that holds a NaN or an infinity gets zeros and the NaN scale."""
    blocks = x.unflatten(-1, (-1, MX_BLOCK))
    magnitudes = blocks.float().abs().contiguous()
    peak = magnitudes.amax(-1, keepdim=True)
    # The scale puts the peak in [3.5, 7): a quarter added to its mantissa carries from 1.75 up.
    exponent = (((peak.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp_(0, 253)
    magnitudes *= ((254 - exponent) << 23).view(torch.float32)
    e2m1 = x.new_tensor(_E2M1_VALUES, dtype=torch.float32)
    codes = torch.bucketize(magnitudes, (e2m1[1:] + e2m1[:-1]) / 2, right=True, out_int32=True).to(torch.uint8)
    codes = codes.add_(blocks.signbit(), alpha=8).mul_(peak.isfinite()).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, exponent.where(peak.isfinite(), 255).squeeze(-1).to(torch.uint8)


def _dequantize_mxfp4_rows(rows: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert scales is not None
    pair_of_byte, scale_of_byte = _mxfp4_tables(rows.device)
    values = pair_of_byte.index_select(0, rows.int().flatten()).view(torch.float32).to(dtype)
    return values.view(*scales.shape, MX_BLOCK).mul_(scale_of_byte[scales.int()].unsqueeze(-1)).flatten(-2)


@functools.cache
def _mxfp4_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """What each byte means as a pair of values (two float32 in an int64, for a single look-up) and as a scale."""
    signed = [*_E2M1_VALUES, *(-value for value in _E2M1_VALUES)]
    pairs = torch.tensor([(low, high) for high in signed for low in signed], dtype=torch.float32, device=device)
    scales = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float32, device=device)
    return pairs.view(torch.int64).flatten(), scales


MXFP4_FORMAT = CacheFormat(
    name="mxfp4",
    dtypes=(torch.float4_e2m1fn_x2, torch.uint8),
    row_bytes=lambda widths: widths.columns // 2,
    quantize=_quantize_mxfp4_rows,
    dequantize=_dequantize_mxfp4_rows,
    is_packed=True,
    scale_block=MX_BLOCK,
)
