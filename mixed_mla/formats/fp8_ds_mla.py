"""fp8_ds_mla: DeepSeek's 656-byte rows, which hold their own scales.

bytes   0-511    the latent columns, in e4m3fn
bytes 512-527    four float32 scales, one for each 128 of those columns. Real value = stored x scale
bytes 528-655    the 64 rope columns, in bf16
"""

import torch
from torch import Tensor

from mixed_mla.formats.descriptor import CacheFormat
from mixed_mla.formats.fp8 import finite_magnitudes, saturate_to_fp8
from mixed_mla.problem import Widths

DS_GROUP = 128  # latent columns that share a scale
DS_SCALES_AT, DS_ROPE_AT, DS_ROW_BYTES = 512, 528, 656
DS_MIN_SCALE = 2.0**-126  # for a group of zeros


def _quantize_ds_rows(x: Tensor, _scale: Tensor | None, _dtype: torch.dtype) -> tuple[Tensor, None]:
    groups = x[..., :DS_SCALES_AT].float().unflatten(-1, (-1, DS_GROUP))
    scales = (finite_magnitudes(groups).amax(-1) * (1 / 448)).clamp_(min=DS_MIN_SCALE)
    latent = saturate_to_fp8(groups / scales.unsqueeze(-1), groups, torch.float8_e4m3fn).flatten(-2)
    parts = latent, scales, x[..., DS_SCALES_AT:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1), None


def _dequantize_ds_rows(rows: Tensor, _scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    groups = rows[..., :DS_SCALES_AT].view(torch.float8_e4m3fn).to(dtype).unflatten(-1, (-1, DS_GROUP))
    groups *= rows[..., DS_SCALES_AT:DS_ROPE_AT].contiguous().view(torch.float32).unsqueeze(-1)
    return torch.cat([groups.flatten(-2), rows[..., DS_ROPE_AT:].contiguous().view(torch.bfloat16).to(dtype)], -1)


DS_FORMAT = CacheFormat(
    name="fp8_ds_mla",
    dtypes=(torch.uint8, torch.float8_e4m3fn),
    row_bytes=lambda _: DS_ROW_BYTES,
    quantize=_quantize_ds_rows,
    dequantize=_dequantize_ds_rows,
    widths=(Widths(512, 64),),
    is_packed=True,
)
