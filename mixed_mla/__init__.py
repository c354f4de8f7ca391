"""MLA decode for bf16, FP8 and MXFP4 caches."""

from mixed_mla.api.decode import decode, decode_paged
from mixed_mla.formats.codecs import dequantize, quantize_fp8, quantize_mxfp4
from mixed_mla.rows import AiterPersistentRow, AiterSplitRow, HopperRow, Row, TorchRow, TritonRow

__all__ = [
    "AiterPersistentRow",
    "AiterSplitRow",
    "HopperRow",
    "Row",
    "TorchRow",
    "TritonRow",
    "decode",
    "decode_paged",
    "dequantize",
    "quantize_fp8",
    "quantize_mxfp4",
]
