"""bf16: one bfloat16 or float16 a column, and no scale."""

import torch

from mixed_mla.formats.descriptor import CacheFormat

BF16_FORMAT = CacheFormat(
    name="bf16",
    dtypes=(torch.bfloat16, torch.float16),
    row_bytes=lambda widths: 2 * widths.columns,
    quantize=lambda x, _, dtype: (x.to(dtype), None),
    dequantize=lambda rows, _, dtype: rows.to(dtype),
)
